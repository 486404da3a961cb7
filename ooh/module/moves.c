// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Notes each address that loses its frame: by an unmap, a discard, a swap-out, a migration, a copy on
 * write, or the making or splitting of a huge page. A dirty frame can no longer be traced to it then,
 * so the address itself is reported.
 */
#include "ooh.h"

#define MOST_MOVES 16384

static bool keeps_frames(const struct mmu_notifier_range *range)
{
	return range->event == MMU_NOTIFY_PROTECTION_VMA ||
	       range->event == MMU_NOTIFY_PROTECTION_PAGE || range->event == MMU_NOTIFY_SOFT_DIRTY;
}

/* This may not sleep or allocate, since it is also called to free memory. */
static int on_start(struct mmu_notifier *notifier, const struct mmu_notifier_range *range)
{
	struct ooh_moves *moves = container_of(notifier, struct ooh_moves, notifier);

	if (keeps_frames(range))
		return 0;
	spin_lock(&moves->lock);
	moves->under_way++;
	if (moves->spans.count < moves->spans.room)
		ooh_spans_add(&moves->spans, range->start, range->end);
	else
		moves->has_overflowed = true;
	spin_unlock(&moves->lock);
	return 0;
}

static void on_end(struct mmu_notifier *notifier, const struct mmu_notifier_range *range)
{
	struct ooh_moves *moves = container_of(notifier, struct ooh_moves, notifier);

	if (keeps_frames(range))
		return;
	spin_lock(&moves->lock);
	moves->under_way -= moves->under_way > 0;
	spin_unlock(&moves->lock);
}

static const struct mmu_notifier_ops move_ops = {
	.invalidate_range_start = on_start,
	.invalidate_range_end = on_end,
};

/* The caller must hold a reference to the memory's users. */
int ooh_moves_open(struct ooh_moves *moves, struct mm_struct *mm)
{
	int error;

	*moves = (struct ooh_moves){ .notifier.ops = &move_ops };
	spin_lock_init(&moves->lock);
	error = ooh_spans_reserve(&moves->spans, MOST_MOVES) ?: mmu_notifier_register(&moves->notifier, mm);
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
	spin_lock(&moves->lock);
	memcpy(into->items + into->count, moves->spans.items, moves->spans.count * sizeof(*into->items));
	into->count += moves->spans.count;
	error = moves->has_overflowed ? -EOVERFLOW : 0;
	/* A move that has begun may take effect after this collection, so the next must name it too. */
	if (!moves->under_way) {
		moves->spans.count = 0;
		moves->has_overflowed = false;
	}
	spin_unlock(&moves->lock);
	return error;
}
