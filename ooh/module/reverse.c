// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Finds the private pages of a process whose frames are dirty, in time that grows with those frames.
 *
 * No map from frames to addresses is built, since Linux has one: an anonymous page knows its index,
 * and each area the index of its first page. That gives the few addresses at which a process can have
 * the frame, and its page tables have the last word. So a page that changes hands meanwhile can cause
 * no wrong answer, and one that leaves the process is reported by moves.c.
 *
 * Where many frames are dirty, it is quicker to go through the page tables once.
 */
#include "ooh.h"
#include "tables.h"

#include <linux/interval_tree.h>
#include <linux/memory_hotplug.h>
#include <linux/sched/signal.h>

/* How many entries of a page table are tested in the time that it takes to trace one frame. */
#define ENTRIES_PER_FRAME 16

struct search {
	struct mm_struct *mm;
	const struct ooh_frames *dirty;
	struct ooh_span within;
	struct ooh_spans *found;
};

/* The indexes of an area's pages, and the address that index 0 would have. */
struct indexed_area {
	struct interval_tree_node indexes;
	unsigned long origin;
};

static bool is_dirty(const struct search *search, unsigned long frame)
{
	return frame < search->dirty->count && test_bit(frame, search->dirty->bits);
}

/* Part of a huge page, which is reported by small ones. */
static void test_frames(void *context, void *entry, unsigned long frame, unsigned long at, unsigned long end)
{
	struct search *search = context;

	for (; at < end; at += PAGE_SIZE, frame++)
		if (is_dirty(search, frame))
			ooh_spans_add(search->found, at, at + PAGE_SIZE);
}

static void test_entries(void *context, pte_t *pte, unsigned long at, unsigned long end)
{
	struct search *search = context;
	unsigned long start = at;

	for (; at < end; at += PAGE_SIZE, pte++) {
		pte_t entry = ptep_get(pte);

		if (pte_present(entry) && is_dirty(search, pte_pfn(entry)))
			continue;
		if (start < at)
			ooh_spans_add(search->found, start, at);
		start = at + PAGE_SIZE;
	}
	if (start < end)
		ooh_spans_add(search->found, start, end);
}

static int test_range(struct search *search, unsigned long at, unsigned long end)
{
	at = max_t(u64, at, search->within.start);
	end = min_t(u64, end, search->within.end);
	while (at < end) {
		if (ooh_spans_reserve(search->found, PTRS_PER_PTE))
			return -ENOMEM;
		if (fatal_signal_pending(current))
			return -EINTR;
		at = ooh_visit_some(search->mm, at, end, test_frames, test_entries, search);
		cond_resched();
	}
	return 0;
}

/*
 * Searches the areas that cannot be found by index, or all if there is no array. Enters the others in
 * the tree.
 */
static int search_areas(struct search *search, struct indexed_area *area, struct rb_root_cached *tree)
{
	VMA_ITERATOR(iterator, search->mm, search->within.start);
	struct vm_area_struct *vma;
	int error = 0;

	while (!error && (vma = vma_find(&iterator, search->within.end))) {
		if (vma->vm_flags & VM_UFFD_MISSING) {
			/* Its handler may fill a frame before a fetch, and map it after this search. */
			error = ooh_spans_reserve(search->found, 1);
			if (!error)
				ooh_spans_add(search->found, vma->vm_start, vma->vm_end);
		} else if (vma->vm_flags & VM_MAYSHARE || !READ_ONCE(vma->anon_vma)) {
			continue;
		} else if (!area || vma->vm_file) {
			/* Linux 7.3 indexes the copies of a file's pages in another way. This takes in hugetlbfs. */
			error = test_range(search, vma->vm_start, vma->vm_end);
		} else {
			area->indexes.start = vma->vm_pgoff;
			area->indexes.last = vma->vm_pgoff + vma_pages(vma) - 1;
			area->origin = vma->vm_start - (vma->vm_pgoff << PAGE_SHIFT);
			interval_tree_insert(&area++->indexes, tree);
		}
	}
	return error;
}

/* Gives up with -E2BIG after so many tries: any number of areas may share an index. */
static int trace_frames(struct search *search, struct rb_root_cached *tree, unsigned long tries)
{
	unsigned long frame;

	for_each_set_bit(frame, search->dirty->bits, search->dirty->count) {
		struct page *page = pfn_to_online_page(frame);
		struct folio *folio = page ? page_folio(page) : NULL;
		struct interval_tree_node *node;
		unsigned long index;

		if (!folio || !folio_test_anon(folio))
			continue;
		index = READ_ONCE(folio->index) + (frame - folio_pfn(folio));
		for (node = interval_tree_iter_first(tree, index, index); node;
		     node = interval_tree_iter_next(node, index, index)) {
			unsigned long at = container_of(node, struct indexed_area, indexes)->origin +
					   (index << PAGE_SHIFT);
			int error = tries-- ? test_range(search, at, at + PAGE_SIZE) : -E2BIG;

			if (error)
				return error;
		}
	}
	return 0;
}

static int search_by_index(struct search *search, unsigned long tries)
{
	struct indexed_area *areas = kvmalloc_array(search->mm->map_count, sizeof(*areas), GFP_KERNEL);
	struct rb_root_cached tree = RB_ROOT_CACHED;
	int error = areas ? search_areas(search, areas, &tree) : -ENOMEM;

	error = error ?: trace_frames(search, &tree, tries);
	kvfree(areas);
	return error;
}

int ooh_reverse(struct mm_struct *mm, const struct ooh_frames *dirty, struct ooh_span within,
		struct ooh_spans *into)
{
	struct search search = { mm, dirty, within, into };
	unsigned long entries = min_t(u64, (within.end - within.start) >> PAGE_SHIFT,
				      mm_pgtables_bytes(mm) / sizeof(pte_t));
	unsigned long frames = 0, tries = entries / ENTRIES_PER_FRAME;
	int error = -E2BIG;

	for (unsigned long word = 0; word < dirty->count / BITS_PER_LONG && frames < tries; word++)
		frames += hweight_long(dirty->bits[word]);
	if (mmap_read_lock_killable(mm))
		return -EINTR;
	if (frames < tries)
		error = search_by_index(&search, tries);
	if (error == -E2BIG)
		error = search_areas(&search, NULL, NULL);
	mmap_read_unlock(mm);
	return error;
}
