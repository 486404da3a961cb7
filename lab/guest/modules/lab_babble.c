/*
 * Offers the service a channel, and breaks the protocol on it as the parameter `say` is written:
 * "version", "order", "index" for a ring that claims more than it holds, or "deaf" for many requests
 * whose answers are never read.
 */
#include "channel.c"

#include <linux/module.h>

static int say(const char *word, const struct kernel_param *parameter)
{
	u32 request[2] = { sysfs_streq(word, "version") ? 99 : 1, sysfs_streq(word, "order") ? 99 : 1 };
	int error = 0;

	ooh_channel_lock();
	if (sysfs_streq(word, "index") && is_connected()) {
		offer.shared->requests.produced += 1 << 30;
		notify_remote_via_irq(offer.irq);
	} else {
		for (int left = sysfs_streq(word, "deaf") ? 100 : 1; left && !error; left--)
			error = ooh_channel_send(request, sizeof(request));
		if (!error && sysfs_streq(word, "deaf"))
			offer.shared->answers.consumed = offer.shared->answers.produced - (1 << ANSWER_ORDER);
	}
	ooh_channel_unlock();
	return error;
}

static const struct kernel_param_ops say_ops = { .set = say };
module_param_cb(say, &say_ops, NULL, 0200);

static int __init babble_init(void)
{
	return ooh_channel_init();
}

static void __exit babble_exit(void)
{
	ooh_channel_exit();
}

module_init(babble_init);
module_exit(babble_exit);
