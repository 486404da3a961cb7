/* The bits of x86's page-table entries, and the sizes of its 32-bit tables. */
#ifndef LIBVMI_X86_H
#define LIBVMI_X86_H

#include <libvmi/libvmi.h>

enum { PTRS_PER_PDPI = 4, PTRS_PER_PAE_PGD = 512, PTRS_PER_PAE_PTE = 512, PTRS_PER_NOPAE_PGD = 1024, PTRS_PER_NOPAE_PTE = 1024 };

#define PRESENT(e) VMI_GET_BIT(e, 0)
#define READ_WRITE(e) VMI_GET_BIT(e, 1)
#define USER_SUPERVISOR(e) VMI_GET_BIT(e, 2)
#define WRITE_THROUGH(e) VMI_GET_BIT(e, 3)
#define CACHE_DISABLED(e) VMI_GET_BIT(e, 4)
#define ACCESSED(e) VMI_GET_BIT(e, 5)
#define DIRTY(e) VMI_GET_BIT(e, 6)
#define PAGE_SIZE(e) VMI_GET_BIT(e, 7)
#define GLOBAL_PAGE(e) VMI_GET_BIT(e, 8)
#define NX(e) VMI_GET_BIT(e, 63)

/* Windows gives these a meaning. */
#define PROTOTYPE(e) VMI_GET_BIT(e, 10)
#define TRANSITION(e) VMI_GET_BIT(e, 11)
#define ENTRY_PRESENT(with_transition, e) (PRESENT(e) || ((with_transition) && ((e) >> 10 & 3) == 2))

#endif
