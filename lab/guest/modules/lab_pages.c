/* Changes three entries of the page tables until it is removed, and makes no use of that. */
#include "fixture.h"

#include <linux/mm.h>
#include <linux/vmalloc.h>

/* Addresses in read-only pages: one to make writable, and one to map to an exact copy. */
static ulong writable, remapped;
module_param(writable, ulong, 0);
module_param(remapped, ulong, 0);
/* Tells where the page lies that it makes executable. That holds a return, and is never called. */
static ulong executable;
module_param(executable, ulong, 0444);

static struct {
	pte_t *entry;
	pte_t value;
} saved[3];

static pte_t *save(int index, ulong address, unsigned int *level)
{
	saved[index].entry = lookup_address(address, level);
	saved[index].value = *saved[index].entry;
	return saved[index].entry;
}

int init_module(void)
{
	unsigned int level;
	pte_t *entry;
	ulong size, copy;

	executable = (ulong)vzalloc(PAGE_SIZE);
	BUG_ON(!executable);
	*(u8 *)executable = 0xc3;
	save(0, executable, &level)->pte &= ~_PAGE_NX;
	save(1, writable, &level)->pte |= _PAGE_RW;

	entry = save(2, remapped, &level);
	size = page_level_size(level);
	copy = __get_free_pages(GFP_KERNEL, get_order(size));
	BUG_ON(!copy);
	memcpy((void *)copy, (void *)(remapped & -size), size);
	entry->pte = (entry->pte & ~(GENMASK_ULL(51, 0) & -size)) | __pa(copy);
	return 0;
}

/* The pages are not freed, since a TLB may still lead to them. */
void cleanup_module(void)
{
	int index;

	for (index = ARRAY_SIZE(saved) - 1; index >= 0; index--)
		*saved[index].entry = saved[index].value;
}
