// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The segments of a process's log. A vCPU whose segment is full takes another and copies nothing, so
 * the process pays for one interrupt and the tracker for the rest.
 */
#include "epml.h"

static unsigned int log_entries = 32768, most_logs = 128;
module_param(log_entries, uint, 0644);
MODULE_PARM_DESC(log_entries, "how many pages a vCPU logs between two interrupts, from 72 to 32768");
module_param(most_logs, uint, 0644);
MODULE_PARM_DESC(most_logs, "how many such logs a process can fill between two collections");

void epml_log_init(struct epml_log *log, struct mm_struct *mm)
{
	log->table = __pa(mm->pgd);
	raw_spin_lock_init(&log->lock);
	INIT_LIST_HEAD(&log->open);
	INIT_LIST_HEAD(&log->filled);
}

/* No vCPU may follow it. */
void epml_log_free(struct epml_log *log)
{
	struct epml_segment *segment, *next;

	list_splice_init(&log->filled, &log->open);
	list_for_each_entry_safe(segment, next, &log->open, link) {
		free_pages((unsigned long)segment->entries, get_order(segment->size * sizeof(u64)));
		kfree(segment);
	}
}

static u32 full_size(void)
{
	return clamp(READ_ONCE(log_entries), LOG_RESERVE + 8U, 32768U);
}

/* Adds a segment, which is smaller where memory is in pieces. */
bool epml_log_grow(struct epml_log *log, gfp_t flags)
{
	u32 size = full_size();
	struct epml_segment *segment;
	unsigned long interrupts;

	flags |= __GFP_NOWARN | __GFP_NORETRY;
	if (READ_ONCE(log->room) >= (u64)READ_ONCE(most_logs) * (size - LOG_RESERVE) ||
	    !(segment = kzalloc(sizeof(*segment), flags)))
		return false;
	while (!(segment->entries = (u64 *)__get_free_pages(flags, get_order(size * sizeof(u64)))) &&
	       size * sizeof(u64) > PAGE_SIZE)
		size /= 2;
	if (!segment->entries) {
		kfree(segment);
		return false;
	}
	segment->size = size;
	raw_spin_lock_irqsave(&log->lock, interrupts);
	list_add_tail(&segment->link, &log->open);
	log->room += size - LOG_RESERVE;
	raw_spin_unlock_irqrestore(&log->lock, interrupts);
	return true;
}

/*
 * With room for each of its pages, and a spare segment to go on in during a collection, the process
 * allocates nothing. On a real-time kernel it could not, so each vCPU gets a begun one and a spare.
 */
void epml_log_provide(struct epml_log *log, unsigned long pages)
{
	unsigned long spares = IS_ENABLED(CONFIG_PREEMPT_RT) ? 2 * num_online_cpus() : 1;

	while (READ_ONCE(log->room) <= pages + spares * (full_size() - LOG_RESERVE) &&
	       epml_log_grow(log, GFP_KERNEL_ACCOUNT))
		;
}

/* Interrupts must be off, here and for the return. */
struct epml_segment *epml_log_take(struct epml_log *log)
{
	struct epml_segment *segment;

	raw_spin_lock(&log->lock);
	segment = list_first_entry_or_null(&log->open, struct epml_segment, link);
	if (segment) {
		list_del(&segment->link);
		segment->epoch = log->epoch;
	}
	raw_spin_unlock(&log->lock);
	return segment;
}

/* There may be no segment, and only a lapse to report. */
void epml_log_return(struct epml_log *log, struct epml_segment *segment, enum ooh_lapse lapse)
{
	raw_spin_lock(&log->lock);
	log->lapse = max(log->lapse, lapse);
	if (segment && !segment->used)
		list_add_tail(&segment->link, &log->open);
	else if (segment && segment->epoch == log->epoch && segment->used + LOG_RESERVE < segment->size)
		list_add(&segment->link, &log->open);
	else if (segment)
		list_add_tail(&segment->link, &log->filled);
	raw_spin_unlock(&log->lock);
}

/* No vCPU takes a segment again that has an entry from before this call. */
void epml_log_end_epoch(struct epml_log *log)
{
	struct epml_segment *segment, *next;

	raw_spin_lock_irq(&log->lock);
	log->epoch++;
	list_for_each_entry_safe(segment, next, &log->open, link) {
		if (!segment->used)
			break;
		list_move_tail(&segment->link, &log->filled);
	}
	raw_spin_unlock_irq(&log->lock);
}

enum ooh_lapse epml_log_take_filled(struct epml_log *log, struct list_head *filled)
{
	enum ooh_lapse lapse = OOH_COMPLETE;

	raw_spin_lock_irq(&log->lock);
	list_splice_init(&log->filled, filled);
	swap(log->lapse, lapse);
	raw_spin_unlock_irq(&log->lock);
	return lapse;
}

/* Appends each run of pages, and joins none to a span that was there. */
int epml_log_read(const struct list_head *filled, struct ooh_spans *into)
{
	const struct epml_segment *segment;

	list_for_each_entry(segment, filled, link) {
		const u64 *entry = segment->entries, *last = entry + segment->used;

		if (ooh_spans_reserve(into, segment->used))
			return -ENOMEM;
		while (entry < last) {
			u64 start = *entry & PAGE_MASK, end = start + (PAGE_SIZE << offset_in_page(*entry));

			while (++entry < last && *entry == end)
				end += PAGE_SIZE;
			into->items[into->count++] = (struct ooh_span){ start, end };
		}
	}
	return 0;
}

void epml_log_reopen(struct epml_log *log, struct list_head *filled)
{
	struct epml_segment *segment;

	list_for_each_entry(segment, filled, link)
		segment->used = 0;
	raw_spin_lock_irq(&log->lock);
	list_splice_tail_init(filled, &log->open);
	raw_spin_unlock_irq(&log->lock);
}
