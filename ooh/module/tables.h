/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Visits the page tables of a process, for which Linux exports nothing. The caller holds the memory's
 * lock for reading, and keeps within one area. Visitors run with the table's lock: without it, an entry
 * looks empty while its rights are being changed.
 */
#ifndef OOH_TABLES_H
#define OOH_TABLES_H

#include "common.h"

/* Part of a huge page that is present. The frame is that of `at`. */
typedef void ooh_on_huge(void *context, void *entry, unsigned long frame, unsigned long at, unsigned long end);
typedef void ooh_on_entries(void *context, pte_t *pte, unsigned long at, unsigned long end);

static __always_inline void ooh_visit_table(struct mm_struct *mm, pmd_t *pmd, unsigned long at, unsigned long end,
					    ooh_on_huge *on_huge, ooh_on_entries *on_entries, void *context)
{
	spinlock_t *outer = pmd_lock(mm, pmd), *inner;

	if (pmd_present(*pmd) && pmd_leaf(*pmd)) {
		on_huge(context, pmd, pmd_pfn(*pmd) + pte_index(at), at, end);
	} else if (pmd_present(*pmd)) {
		inner = pte_lockptr(mm, pmd);
		if (inner != outer)
			spin_lock_nested(inner, SINGLE_DEPTH_NESTING);
		on_entries(context, pte_offset_kernel(pmd, at), at, end);
		if (inner != outer)
			spin_unlock(inner);
	}
	spin_unlock(outer);
}

/* Visits at most one table's pages, or skips a hole. Returns where it stopped. */
static __always_inline unsigned long ooh_visit_some(struct mm_struct *mm, unsigned long at, unsigned long end,
						    ooh_on_huge *on_huge, ooh_on_entries *on_entries, void *context)
{
	pgd_t *pgd = pgd_offset(mm, at);
	p4d_t *p4d;
	pud_t *pud, entry;

	if (pgd_none(READ_ONCE(*pgd)))
		return pgd_addr_end(at, end);
	p4d = p4d_offset(pgd, at);
	if (p4d_none(READ_ONCE(*p4d)))
		return p4d_addr_end(at, end);
	pud = pud_offset(p4d, at);
	entry = READ_ONCE(*pud);
	if (!pud_present(entry) || pud_leaf(entry)) {
		spin_lock(pud_lockptr(mm, pud));
		entry = *pud;
		if (pud_present(entry) && pud_leaf(entry))
			on_huge(context, pud, pud_pfn(entry) + ((at & ~PUD_MASK) >> PAGE_SHIFT), at,
				pmd_addr_end(at, end));
		spin_unlock(pud_lockptr(mm, pud));
	}
	if (!pud_present(entry))
		return pud_addr_end(at, end);
	end = pmd_addr_end(at, end);
	if (!pud_leaf(entry))
		ooh_visit_table(mm, pud_pgtable(entry) + pmd_index(at), at, end, on_huge, on_entries, context);
	return end;
}

#endif
