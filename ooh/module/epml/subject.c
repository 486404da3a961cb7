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

/* Frees all that grows with the process, which may end long before its trackers. */
static void stop(struct ooh_moves *moves)
{
	struct epml_subject *subject = container_of(moves, struct epml_subject, moves);

	if (atomic_xchg(&subject->has_stopped, true))
		return;
	epml_cpus_leave(&subject->log);
	epml_log_free(&subject->log);
	kvfree(subject->areas.items);
	kvfree(subject->next_areas.items);
	kvfree(subject->pinned.items);
	kvfree(subject->found.items);
}

/* With room for each page that it has, and a spare for a collection, the process allocates nothing. */
static void provide(struct epml_subject *subject)
{
	struct mm_struct *mm = memory_of(subject);
	unsigned long pages = get_mm_rss(mm);

	while ((READ_ONCE(subject->log.room) <= pages || READ_ONCE(subject->log.segments) < 2) &&
	       epml_log_grow(&subject->log, GFP_KERNEL_ACCOUNT))
		;
}

/*
 * Finds the subject for this memory, or makes it. The caller holds a reference to the memory's users, and
 * keeps others from opening, joining and parting until it has joined.
 */
struct epml_subject *epml_subject_open(struct mm_struct *mm)
{
	struct epml_subject *subject;
	struct epml_log *log;
	int error;

	local_irq_disable();
	log = epml_log_at(__pa(mm->pgd));
	local_irq_enable();
	if (log)
		return container_of(log, struct epml_subject, log);
	subject = kzalloc(sizeof(*subject), GFP_KERNEL_ACCOUNT);
	if (!subject)
		return ERR_PTR(-ENOMEM);
	error = ooh_moves_open(&subject->moves, mm);
	if (error) {
		kfree(subject);
		return ERR_PTR(error);
	}
	subject->moves.on_exit = stop;
	subject->missed_pins = epml_pins_missed();
	mutex_init(&subject->lock);
	INIT_LIST_HEAD(&subject->rings);
	epml_log_init(&subject->log, mm);
	provide(subject);
	epml_cpus_follow(&subject->log);
	return subject;
}

void epml_subject_join(struct epml_subject *subject, struct epml_ring *ring)
{
	mutex_lock(&subject->lock);
	list_add(&ring->link, &subject->rings);
	mutex_unlock(&subject->lock);
}

/* The last to part frees the subject. */
void epml_subject_part(struct epml_subject *subject, struct epml_ring *ring)
{
	mutex_lock(&subject->lock);
	list_del(&ring->link);
	mutex_unlock(&subject->lock);
	if (list_empty(&subject->rings)) {
		ooh_moves_close(&subject->moves);
		kfree(subject);
	}
}

static int add(struct ooh_spans *spans, u64 start, u64 end)
{
	int error = ooh_spans_reserve(spans, 1);

	if (!error)
		ooh_spans_add(spans, start, end);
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

static void merge(struct ooh_spans *spans)
{
	size_t count = spans->count;

	sort(spans->items, count, sizeof(*spans->items), by_start, NULL);
	spans->count = 0;
	for (size_t index = 0; index < count; index++)
		ooh_spans_add(spans, spans->items[index].start, spans->items[index].end);
}

/* Fills `found` with the pages that were pinned, have moved or are new, and arms them. */
static int gather_unlogged(struct epml_subject *subject, enum ooh_lapse *lapse)
{
	unsigned long missed_pins = epml_pins_missed();
	int error = 0;

	subject->found.count = 0;
	for (size_t index = 0; index < subject->pinned.count; index++)
		error = error ?: add(&subject->found, subject->pinned.items[index].start, subject->pinned.items[index].end);
	subject->pinned.count = 0;
	if (ooh_moves_take(&subject->moves, &subject->found) || missed_pins != subject->missed_pins)
		*lapse = OOH_OVERFLOW;
	subject->missed_pins = missed_pins;
	if (*lapse)
		subject->areas.count = 0;
	error = error ?: add_new_areas(subject);
	merge(&subject->found);
	return error ?: epml_arm(memory_of(subject), &subject->found, 0, &subject->pinned);
}

/* Fills `found`, with the memory's lock held for reading. After a lapse, every area counts as new. */
static enum ooh_lapse gather(struct epml_subject *subject)
{
	LIST_HEAD(filled);
	enum ooh_lapse lapse;
	size_t unlogged;
	int error;

	epml_cpus_hand_in(&subject->log);
	lapse = epml_log_take_filled(&subject->log, &filled);
	error = gather_unlogged(subject, &lapse);
	unlogged = subject->found.count;
	if (!error && !lapse)
		error = epml_log_read(&filled, &subject->found) ?:
				epml_arm(memory_of(subject), &subject->found, unlogged, NULL);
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
	int error;

	if (!mmget_not_zero(mm))
		return -ESRCH;
	error = mutex_lock_killable(&subject->lock);
	if (error)
		goto put;
	error = mmap_read_lock_killable(mm);
	if (error)
		goto unlock;
	lapse = gather(subject);
	harvest->revision = revision_of(mm);
	mmap_read_unlock(mm);
	epml_ring_forget_told(ring);
	list_for_each_entry(other, &subject->rings, link)
		epml_ring_push(other, &subject->found, lapse);
	epml_ring_tell(ring, harvest);
	provide(subject);
unlock:
	mutex_unlock(&subject->lock);
put:
	mmput(mm);
	return error;
}
