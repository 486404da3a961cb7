/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the parts of the module ooh share. */
#ifndef OOH_H
#define OOH_H

#include "common.h"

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

/* reverse.c: from frames to addresses. */
int ooh_reverse(struct mm_struct *mm, const struct ooh_frames *dirty, struct ooh_span within,
		struct ooh_spans *into);

#endif
