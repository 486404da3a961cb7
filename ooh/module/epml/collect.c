// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * A collection names the pages that the processor has logged, and those that it cannot vouch for: new
 * areas, moved pages and pinned ones. It arms them all again and flushes before it returns. So a write
 * before the flush is to a page that is named now, and one after it is logged.
 */
#include "epml.h"

#include <linux/sort.h>

static struct mm_struct *memory_of(const struct epml_subject *subject)
{
	return subject->moves.notifier.mm;
}

static int add(struct ooh_spans *spans, u64 start, u64 end)
{
	int error = ooh_spans_reserve(spans, 1);

	if (!error)
		spans->items[spans->count++] = (struct ooh_span){ start, end };
	return error;
}

/* Adds what no armed area covered last time. `mremap` may have brought entries there that are not armed. */
static int add_new_areas(struct epml_subject *subject)
{
	const struct ooh_span *old = subject->areas.items, *last = old + subject->areas.count;
	VMA_ITERATOR(iterator, memory_of(subject), 0);
	struct vm_area_struct *vma;
	int error = 0;

	subject->next_areas.count = 0;
	for_each_vma(iterator, vma) {
		u64 at = vma->vm_start;

		if (vma->vm_flags & VM_MAYSHARE)
			continue;
		/* A handler of userfaultfd fills pages with no write to them, so its area is always new. */
		if (!(vma->vm_flags & VM_UFFD_MISSING)) {
			error = error ?: add(&subject->next_areas, at, vma->vm_end);
			for (; old < last && old->start < vma->vm_end; old++) {
				if (old->start > at)
					error = error ?: add(&subject->found, at, old->start);
				at = max(at, old->end);
				if (at >= vma->vm_end)
					break;
			}
		}
		if (at < vma->vm_end)
			error = error ?: add(&subject->found, at, vma->vm_end);
	}
	swap(subject->areas, subject->next_areas);
	return error;
}

static int by_start(const void *first, const void *second)
{
	u64 a = ((const struct ooh_span *)first)->start, b = ((const struct ooh_span *)second)->start;

	return (a > b) - (a < b);
}

/* So that no table is visited twice. */
static void merge_from(struct ooh_spans *spans, size_t first)
{
	struct ooh_spans merged = { .items = spans->items + first };

	sort(merged.items, spans->count - first, sizeof(*spans->items), by_start, NULL);
	for (size_t index = first; index < spans->count; index++)
		ooh_spans_add(&merged, spans->items[index].start, spans->items[index].end);
	spans->count = first + merged.count;
}

/* Adds the pages that were pinned at the last collection or since, and keeps those that may still be. */
static int gather_pinned(struct epml_subject *subject, enum ooh_lapse *lapse)
{
	struct epml_pin_search search = { &subject->pinned, .were_pinned = true };
	unsigned long missed = epml_pins_missed();
	int error = 0;

	for (size_t index = 0; index < subject->pinned.count; index++)
		error = error ?: add(&subject->found, subject->pinned.items[index].start, subject->pinned.items[index].end);
	subject->pinned.count = 0;
	/* A probe is missed at its call, and the pin may come after this collection. */
	if (ooh_moves_take(&subject->pins, &subject->found) || missed != subject->missed_pins[0])
		*lapse = OOH_OVERFLOW;
	subject->missed_pins[0] = subject->missed_pins[1];
	subject->missed_pins[1] = missed;
	merge_from(&subject->found, 0);
	return error ?: epml_arm(memory_of(subject), &subject->found, 0, &search);
}

/* Adds the pages that have moved or are new. After a lapse, every area counts as new. */
static int gather_moved(struct epml_subject *subject, enum ooh_lapse *lapse)
{
	struct epml_pin_search search = { &subject->pinned };
	size_t first = subject->found.count;
	int error;

	if (ooh_moves_take(&subject->moves, &subject->found))
		*lapse = OOH_OVERFLOW;
	if (*lapse)
		subject->areas.count = 0;
	error = add_new_areas(subject);
	merge_from(&subject->found, first);
	return error ?: epml_arm(memory_of(subject), &subject->found, first, &search);
}

static int gather_logged(struct epml_subject *subject, const struct list_head *filled)
{
	size_t first = subject->found.count;

	return epml_log_read(filled, &subject->found) ?: epml_arm(memory_of(subject), &subject->found, first, NULL);
}

/* Fills `found`, with the memory's lock held for reading. */
static enum ooh_lapse gather(struct epml_subject *subject)
{
	LIST_HEAD(filled);
	enum ooh_lapse lapse;
	int error;

	epml_cpus_hand_in(&subject->log);
	lapse = epml_log_take_filled(&subject->log, &filled);
	/* A vCPU may have found no room again. It must be logging before the pages are armed. */
	if (lapse) {
		epml_log_reopen(&subject->log, &filled);
		epml_cpus_hand_in(&subject->log);
		epml_log_take_filled(&subject->log, &filled);
	}
	subject->found.count = 0;
	error = gather_pinned(subject, &lapse) ?: gather_moved(subject, &lapse);
	if (!error && !lapse)
		error = gather_logged(subject, &filled);
	epml_log_reopen(&subject->log, &filled);
	epml_flush(memory_of(subject));
	if (!error)
		return lapse;
	subject->areas.count = 0;
	return OOH_OVERFLOW;
}

/* Linux counts each time that the areas were locked for a change. From 6.14 that is a seqcount. */
static u64 revision_of(const struct mm_struct *mm)
{
#ifdef CONFIG_PER_VMA_LOCK
	return 1ULL + *(const u32 *)&mm->mm_lock_seq;
#else
	return 0;
#endif
}

int epml_subject_collect(struct epml_subject *subject, struct epml_ring *ring, struct epml_harvest *harvest)
{
	struct mm_struct *mm = memory_of(subject);
	struct epml_ring *other;
	enum ooh_lapse lapse;

	if (!mmget_not_zero(mm))
		return -ESRCH;
	/* This comes first, so that no tracker that ends has to wait for a process that is stuck. */
	if (mmap_read_lock_killable(mm)) {
		mmput(mm);
		return -EINTR;
	}
	mutex_lock(&subject->lock);
	lapse = gather(subject);
	harvest->revision = revision_of(mm);
	mmap_read_unlock(mm);
	epml_ring_forget_told(ring);
	list_for_each_entry(other, &subject->rings, link)
		epml_ring_push(other, &subject->found, lapse);
	epml_ring_tell(ring, harvest);
	epml_log_provide(&subject->log, get_mm_rss(mm));
	mutex_unlock(&subject->lock);
	mmput(mm);
	return 0;
}
