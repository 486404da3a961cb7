/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the modules ooh and epml share. */
#ifndef OOH_COMMON_H
#define OOH_COMMON_H

#define pr_fmt(format) KBUILD_MODNAME ": " format

#include <linux/mm.h>
#include <linux/mmu_notifier.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>
#include <linux/version.h>

#include "uapi.h"

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 1, 0)
#error "this module needs Linux 6.1 or later"
#endif

#define MOST_TRACKERS_OF_A_USER 64

/* spans.c: a list that grows. */
struct ooh_spans {
	struct ooh_span *items;
	size_t count, room;
};

int ooh_spans_reserve(struct ooh_spans *spans, size_t more);

/* There must be room. Frames are handed out in rising or in falling order, so both are joined. */
static inline void ooh_spans_add(struct ooh_spans *spans, u64 start, u64 end)
{
	struct ooh_span *last = spans->count ? &spans->items[spans->count - 1] : NULL;

	if (last && start <= last->end && end >= last->start)
		*last = (struct ooh_span){ min(start, last->start), max(end, last->end) };
	else
		spans->items[spans->count++] = (struct ooh_span){ start, end };
}

/* moves.c: the addresses that have lost their frame. */
struct ooh_moves {
	struct mmu_notifier notifier;
	raw_spinlock_t lock;
	struct ooh_spans spans;
	unsigned long under_way;
	bool has_overflowed;
	/* If set, it is called when the memory ends or this is closed, and perhaps for both at once. */
	void (*on_exit)(struct ooh_moves *moves);
};

int ooh_moves_init(struct ooh_moves *moves);
int ooh_moves_open(struct ooh_moves *moves, struct mm_struct *mm);
void ooh_moves_close(struct ooh_moves *moves);
void ooh_moves_add(struct ooh_moves *moves, u64 start, u64 end);
int ooh_moves_take(struct ooh_moves *moves, struct ooh_spans *into);

/* memory.c: which process a caller may track. */
int ooh_memory_init(void);
struct mm_struct *ooh_memory_of(int descriptor);

#endif
