// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * A tracker's ring. It starts again at its first page whenever it is empty, and a page is allocated at its
 * first use, so a large ring costs nothing. The kernel never reads it.
 */
#include "epml.h"

#define SPANS_IN_PAGE (PAGE_SIZE / sizeof(struct ooh_span))

static unsigned int ring_spans = 1 << 20;
module_param(ring_spans, uint, 0644);
MODULE_PARM_DESC(ring_spans, "how many runs of pages a new tracker's ring holds, from 256 to 16777216");

int epml_ring_init(struct epml_ring *ring)
{
	ring->size = roundup_pow_of_two(clamp_t(u64, READ_ONCE(ring_spans), SPANS_IN_PAGE, 1 << 24));
	ring->pages = kvcalloc(ring->size / SPANS_IN_PAGE, sizeof(*ring->pages), GFP_KERNEL_ACCOUNT);
	return ring->pages ? 0 : -ENOMEM;
}

void epml_ring_free(struct epml_ring *ring)
{
	for (size_t index = 0; ring->pages && index < ring->size / SPANS_IN_PAGE; index++)
		if (ring->pages[index])
			put_page(ring->pages[index]);
	kvfree(ring->pages);
}

/* A fault can come during a collection, and must not wait for it. */
static struct page *page_of(struct epml_ring *ring, size_t index)
{
	struct page *page = READ_ONCE(ring->pages[index]);

	if (!page && (page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO)) && cmpxchg(&ring->pages[index], NULL, page))
		put_page(page);
	return READ_ONCE(ring->pages[index]);
}

static vm_fault_t on_fault(struct vm_fault *fault)
{
	struct epml_ring *ring = fault->vma->vm_private_data;

	if (fault->pgoff >= ring->size / SPANS_IN_PAGE)
		return VM_FAULT_SIGBUS;
	fault->page = page_of(ring, fault->pgoff);
	if (!fault->page)
		return VM_FAULT_OOM;
	get_page(fault->page);
	return 0;
}

void epml_ring_map(struct epml_ring *ring, struct vm_area_struct *vma)
{
	static const struct vm_operations_struct ring_operations = { .fault = on_fault };

	vma->vm_private_data = ring;
	vma->vm_ops = &ring_operations;
}

void epml_ring_forget_told(struct epml_ring *ring)
{
	ring->tail = ring->told;
	if (ring->tail == ring->head)
		ring->tail = ring->told = ring->head = 0;
}

void epml_ring_push(struct epml_ring *ring, const struct ooh_spans *spans, enum ooh_lapse lapse)
{
	const struct ooh_span *next = spans->items, *last = next + spans->count;

	if (!lapse && spans->count > ring->size - (ring->head - ring->tail))
		lapse = OOH_OVERFLOW;
	ring->lapse = max(ring->lapse, lapse);
	while (!ring->lapse && next < last) {
		size_t slot = ring->head % SPANS_IN_PAGE, count = min_t(size_t, last - next, SPANS_IN_PAGE - slot);
		struct page *page = page_of(ring, (ring->head & (ring->size - 1)) / SPANS_IN_PAGE);

		if (page)
			memcpy((struct ooh_span *)page_address(page) + slot, next, count * sizeof(*next));
		else
			ring->lapse = OOH_OVERFLOW;
		ring->head += count;
		next += count;
	}
}

void epml_ring_tell(struct epml_ring *ring, struct epml_harvest *harvest)
{
	harvest->first = ring->told & (ring->size - 1);
	harvest->count = ring->lapse ? 0 : ring->head - ring->told;
	harvest->lapse = ring->lapse;
	ring->told = ring->head;
	ring->lapse = OOH_COMPLETE;
}
