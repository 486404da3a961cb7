// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Fetches the host's log of dirty frames. There is one log, and a fetch empties it, so each tracker has
 * an account that every fetch adds to. The channel's lock guards them all.
 */
#include "ooh.h"

#include <linux/bitmap.h>
#include <linux/cred.h>

/* The protocol, which the service's `protocol.rs` describes. */
#define PROTOCOL 1
enum { ORDER_FETCH = 1, ORDER_STOP };
enum { STATUS_FRAMES, STATUS_RESTARTED, STATUS_TAKEN };

struct log_request {
	u32 protocol, order;
};

struct log_answer {
	u32 protocol, status;
	u64 words;
};

struct log_word {
	u64 index, bits;
};

static LIST_HEAD(accounts);

static unsigned long frames_of_guest(void)
{
	unsigned long end = 0;
	int node;

	for_each_online_node(node)
		end = max(end, node_end_pfn(node));
	return round_up(end, BITS_PER_LONG);
}

static bool make_empty(struct ooh_frames *frames)
{
	unsigned long count = frames_of_guest();

	if (count <= frames->count) {
		bitmap_zero(frames->bits, frames->count);
		return true;
	}
	kvfree(frames->bits);
	frames->bits = kvzalloc(count / BITS_PER_BYTE, GFP_KERNEL_ACCOUNT);
	frames->count = frames->bits ? count : 0;
	return frames->bits;
}

int ooh_account_open(struct ooh_account *account)
{
	struct ooh_account *other;
	int of_user = 0;

	*account = (struct ooh_account){ .user = current_euid() };
	if (!make_empty(&account->pending))
		return -ENOMEM;
	ooh_channel_lock();
	list_for_each_entry(other, &accounts, link)
		of_user += uid_eq(other->user, account->user);
	if (of_user < MOST_TRACKERS_OF_A_USER)
		list_add(&account->link, &accounts);
	ooh_channel_unlock();
	if (of_user < MOST_TRACKERS_OF_A_USER)
		return 0;
	kvfree(account->pending.bits);
	return -EUSERS;
}

void ooh_account_close(struct ooh_account *account)
{
	const struct log_request stop = { PROTOCOL, ORDER_STOP };

	ooh_channel_lock();
	list_del(&account->link);
	/* The log slows the whole guest. If this is not sent, no service has the log on. */
	if (list_empty(&accounts))
		ooh_channel_send(&stop, sizeof(stop));
	ooh_channel_unlock();
	kvfree(account->pending.bits);
	kvfree(account->taken.bits);
}

static void credit(struct ooh_frames *frames, const struct log_word *words, size_t count)
{
	for (const struct log_word *word = words; word < words + count; word++)
		if (word->index < frames->count / BITS_PER_LONG)
			frames->bits[word->index] |= word->bits;
}

static enum ooh_lapse fetch_frames(void)
{
	static struct log_word words[PAGE_SIZE / sizeof(struct log_word)];
	const struct log_request request = { PROTOCOL, ORDER_FETCH };
	struct ooh_account *account;
	struct log_answer answer;

	if (ooh_channel_send(&request, sizeof(request)) || ooh_channel_receive(&answer, sizeof(answer)))
		return OOH_NO_SERVICE;
	if (answer.protocol != PROTOCOL) {
		pr_warn_ratelimited("the service speaks protocol %u, not %u\n", answer.protocol, PROTOCOL);
		ooh_channel_abandon();
		return OOH_NO_SERVICE;
	}
	while (answer.words) {
		size_t count = min_t(u64, answer.words, ARRAY_SIZE(words));

		if (ooh_channel_receive(words, count * sizeof(*words)))
			return OOH_NO_SERVICE;
		list_for_each_entry(account, &accounts, link)
			credit(&account->pending, words, count);
		answer.words -= count;
	}
	if (answer.status == STATUS_FRAMES)
		return OOH_COMPLETE;
	return answer.status == STATUS_RESTARTED ? OOH_LOG_RESTARTED : OOH_LOG_TAKEN;
}

void ooh_log_fetch(void)
{
	struct ooh_account *account;
	enum ooh_lapse lapse;

	ooh_channel_lock();
	lapse = fetch_frames();
	list_for_each_entry(account, &accounts, link)
		account->lapse = max(account->lapse, lapse);
	ooh_channel_unlock();
}

/* Moves the pending frames to `taken`, which only the account's owner touches. */
enum ooh_lapse ooh_account_take(struct ooh_account *account)
{
	enum ooh_lapse lapse = OOH_COMPLETE;

	if (!make_empty(&account->taken))
		return OOH_OVERFLOW;
	ooh_channel_lock();
	swap(account->pending, account->taken);
	swap(account->lapse, lapse);
	ooh_channel_unlock();
	/* Memory was plugged in, for which there were no bits. */
	return account->taken.count < frames_of_guest() ? OOH_OVERFLOW : lapse;
}
