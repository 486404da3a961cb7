/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the parts of the module share. */
#ifndef OOH_H
#define OOH_H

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

/* channel.c: a vchan to dom0. Bytes go over it only between `lock` and `unlock`. */
int ooh_channel_init(void);
void ooh_channel_exit(void);
void ooh_channel_lock(void);
void ooh_channel_unlock(void);
int ooh_channel_send(const void *bytes, size_t size);
int ooh_channel_receive(void *bytes, size_t size);
void ooh_channel_abandon(void);

/* log.c: the frames that have been written since one tracker last asked. */
struct ooh_frames {
	unsigned long *bits, count;
};

struct ooh_account {
	struct list_head link;
	kuid_t user;
	struct ooh_frames pending, taken;
	enum ooh_lapse lapse;
};

int ooh_account_open(struct ooh_account *account);
void ooh_account_close(struct ooh_account *account);
void ooh_log_fetch(void);
enum ooh_lapse ooh_account_take(struct ooh_account *account);

/* moves.c: the addresses that have lost their frame. */
struct ooh_moves {
	struct mmu_notifier notifier;
	spinlock_t lock;
	struct ooh_spans spans;
	unsigned long under_way;
	bool has_overflowed;
};

int ooh_moves_open(struct ooh_moves *moves, struct mm_struct *mm);
void ooh_moves_close(struct ooh_moves *moves);
int ooh_moves_take(struct ooh_moves *moves, struct ooh_spans *into);

/* reverse.c: from frames to addresses. */
int ooh_reverse(struct mm_struct *mm, const struct ooh_frames *dirty, struct ooh_span within,
		struct ooh_spans *into);

#endif
