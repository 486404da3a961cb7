// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Clears the bit by which the processor knows that it has logged a page. Linux gives that bit no meaning:
 * it is clear in each new entry, and is kept or dropped when an entry is changed or moved.
 */
#include "epml.h"

#include "../tables.h"

#include <asm/invpcid.h>
#include <linux/memory_hotplug.h>
#include <linux/sched/signal.h>

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 2, 0)
/* The sum is not exported. This is never more, so a huge page that is mapped in pieces counts as pinned. */
#define folio_mapcount(folio) page_mapcount(&(folio)->page)
#endif

/* Whether someone has a reference that no mapping, swap cache or list of the kernel's accounts for. */
static bool is_pinned(unsigned long frame)
{
	struct page *page = pfn_to_online_page(frame);
	struct folio *folio = page ? page_folio(page) : NULL;
	bool was_listed;
	long others;

	if (!folio || !folio_test_anon(folio))
		return false;
	was_listed = folio_test_lru(folio) || folio_test_hugetlb(folio);
	smp_rmb();
	others = folio_ref_count(folio);
	smp_rmb();
	others -= !was_listed && !folio_test_lru(folio);
	others -= folio_test_swapcache(folio) ? folio_nr_pages(folio) : 0;
	return others > folio_mapcount(folio);
}

static void arm_huge(void *context, void *entry, unsigned long frame, unsigned long at, unsigned long end)
{
	struct epml_pin_search *search = context;

	clear_bit(LOGGED_BIT, entry);
	if (search && is_pinned(frame))
		ooh_spans_add(search->found, at, end);
}

static void arm_entries(void *context, pte_t *first, unsigned long at, unsigned long end)
{
	struct epml_pin_search *search = context;
	pte_t *pte, *last = first + ((end - at) >> PAGE_SHIFT);

	/* An entry for swap has its own use for the bit. */
	for (pte = first; pte < last; pte++)
		if (pte_present(*pte))
			clear_bit(LOGGED_BIT, (unsigned long *)pte);
	for (pte = first; search && pte < last; pte++, at += PAGE_SIZE)
		if (pte_present(*pte) ? is_pinned(pte_pfn(*pte)) : search->were_pinned && !pte_none(*pte))
			ooh_spans_add(search->found, at, at + PAGE_SIZE);
}

/*
 * Arms the private pages of the spans from `first` on. With a search, it adds those that are pinned. The
 * caller holds the memory's lock for reading, and flushes afterwards.
 */
int epml_arm(struct mm_struct *mm, const struct ooh_spans *spans, size_t first, struct epml_pin_search *search)
{
	struct vm_area_struct *vma = NULL;

	for (const struct ooh_span *span = spans->items + first; span < spans->items + spans->count; span++) {
		unsigned long at = span->start;

		while (at < span->end) {
			/* The tables of an area that has just been unmapped may be in the middle of being freed. */
			if (!vma || at < vma->vm_start || at >= vma->vm_end)
				vma = find_vma(mm, at);
			if (!vma || vma->vm_start >= span->end)
				break;
			if (search && ooh_spans_reserve(search->found, PTRS_PER_PTE))
				return -ENOMEM;
			if (vma->vm_flags & VM_MAYSHARE)
				at = vma->vm_end;
			else
				at = ooh_visit_some(mm, max(at, vma->vm_start), min_t(u64, span->end, vma->vm_end),
						    arm_huge, arm_entries, search);
			if (need_resched() && (cond_resched(), fatal_signal_pending(current)))
				return -EINTR;
		}
	}
	return 0;
}

static void flush_here(void *unused)
{
	invpcid_flush_all_nonglobals();
}

/* Does what `flush_tlb_mm` would, which is not exported. Other vCPUs flush when they next load the tables. */
void epml_flush(struct mm_struct *mm)
{
	atomic64_inc_return(&mm->context.tlb_gen);
	on_each_cpu_mask(mm_cpumask(mm), flush_here, NULL, true);
}
