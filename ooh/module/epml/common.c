// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Kbuild links an object into one module only. */
#include "../memory.c"
#include "../moves.c"
#include "../spans.c"
