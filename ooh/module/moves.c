// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Notes each address that loses its frame: by an unmap, a discard, a swap-out, a migration, a copy on
 * write, or the making or splitting of a huge page. A dirty frame can no longer be traced to it then,
 * so the address itself is reported.
 */
#include "common.h"

#define MOST_MOVES 16384
#define RECENT_MOVES 16

static bool keeps_frames(const struct mmu_notifier_range *range)
{
	return range->event == MMU_NOTIFY_PROTECTION_VMA ||
	       range->event == MMU_NOTIFY_PROTECTION_PAGE || range->event == MMU_NOTIFY_SOFT_DIRTY;
}

static void add_locked(struct ooh_moves *moves, u64 start, u64 end)
{
	if (moves->spans.count < moves->spans.room)
		ooh_spans_add(&moves->spans, start, end);
	else
		moves->has_overflowed = true;
}

/* A program that takes turns among a few buffers does not fill the list. */
void ooh_moves_add(struct ooh_moves *moves, u64 start, u64 end)
{
	bool is_known = false;

	raw_spin_lock(&moves->lock);
	for (size_t back = 1; back <= min_t(size_t, moves->spans.count, RECENT_MOVES) && !is_known; back++) {
		const struct ooh_span *span = &moves->spans.items[moves->spans.count - back];

		is_known = span->start <= start && end <= span->end;
	}
	if (!is_known)
		add_locked(moves, start, end);
	raw_spin_unlock(&moves->lock);
}

/* This may not sleep or allocate, since it is also called to free memory. */
static int on_start(struct mmu_notifier *notifier, const struct mmu_notifier_range *range)
{
	struct ooh_moves *moves = container_of(notifier, struct ooh_moves, notifier);

	if (keeps_frames(range))
		return 0;
	raw_spin_lock(&moves->lock);
	moves->under_way++;
	add_locked(moves, range->start, range->end);
	raw_spin_unlock(&moves->lock);
	return 0;
}

static void on_end(struct mmu_notifier *notifier, const struct mmu_notifier_range *range)
{
	struct ooh_moves *moves = container_of(notifier, struct ooh_moves, notifier);

	if (keeps_frames(range))
		return;
	raw_spin_lock(&moves->lock);
	moves->under_way -= moves->under_way > 0;
	raw_spin_unlock(&moves->lock);
}

static void on_memory_exit(struct mmu_notifier *notifier, struct mm_struct *mm)
{
	struct ooh_moves *moves = container_of(notifier, struct ooh_moves, notifier);

	if (moves->on_exit)
		moves->on_exit(moves);
}

static const struct mmu_notifier_ops move_ops = {
	.release = on_memory_exit,
	.invalidate_range_start = on_start,
	.invalidate_range_end = on_end,
};

/* Makes a list to which only the caller adds. It frees the spans itself. */
int ooh_moves_init(struct ooh_moves *moves)
{
	*moves = (struct ooh_moves){ .notifier.ops = &move_ops };
	raw_spin_lock_init(&moves->lock);
	return ooh_spans_reserve(&moves->spans, MOST_MOVES);
}

/* The caller must hold a reference to the memory's users. */
int ooh_moves_open(struct ooh_moves *moves, struct mm_struct *mm)
{
	int error = ooh_moves_init(moves) ?: mmu_notifier_register(&moves->notifier, mm);

	if (error)
		kvfree(moves->spans.items);
	return error;
}

void ooh_moves_close(struct ooh_moves *moves)
{
	mmu_notifier_unregister(&moves->notifier, moves->notifier.mm);
	kvfree(moves->spans.items);
}

/* Fails with -EOVERFLOW if there were too many. */
int ooh_moves_take(struct ooh_moves *moves, struct ooh_spans *into)
{
	int error = ooh_spans_reserve(into, MOST_MOVES);

	if (error)
		return error;
	raw_spin_lock(&moves->lock);
	memcpy(into->items + into->count, moves->spans.items, moves->spans.count * sizeof(*into->items));
	into->count += moves->spans.count;
	error = moves->has_overflowed ? -EOVERFLOW : 0;
	/* A move that has begun may take effect after this collection, so the next must name it too. */
	if (!moves->under_way) {
		moves->spans.count = 0;
		moves->has_overflowed = false;
	}
	raw_spin_unlock(&moves->lock);
	return error;
}
