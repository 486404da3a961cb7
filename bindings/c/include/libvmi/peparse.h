/* Windows' executables are not parsed. This is here for the Linux programs that include it all the same. */
#include <libvmi/libvmi.h>
