// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* /dev/ooh, whose requests uapi.h describes. */
#include "ooh.h"

#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/uaccess.h>
#include <xen/xen.h>

struct tracker {
	struct mutex lock;
	/* Null until it tracks. The notifier keeps the structure, but not the memory. */
	struct mm_struct *mm;
	struct ooh_account account;
	struct ooh_moves moves;
	struct ooh_spans found;
};

static int track(struct tracker *tracker, const __s32 __user *argument)
{
	struct mm_struct *mm;
	int descriptor, error;

	if (get_user(descriptor, argument))
		return -EFAULT;
	mm = ooh_memory_of(descriptor);
	if (IS_ERR(mm))
		return PTR_ERR(mm);
	error = ooh_account_open(&tracker->account);
	if (!error) {
		error = ooh_moves_open(&tracker->moves, mm);
		if (error)
			ooh_account_close(&tracker->account);
	}
	tracker->mm = error ? NULL : mm;
	mmput(mm);
	return error;
}

static int resolve(struct tracker *tracker, struct ooh_resolution __user *argument)
{
	struct ooh_resolution answer;
	int error = 0;

	if (copy_from_user(&answer, argument, sizeof(answer)))
		return -EFAULT;
	if (answer.within.start > answer.within.end || offset_in_page(answer.within.start | answer.within.end))
		return -EINVAL;
	if (!mmget_not_zero(tracker->mm))
		return -ESRCH;
	tracker->found.count = 0;
	answer.lapse = ooh_account_take(&tracker->account);
	if (answer.lapse == OOH_COMPLETE && answer.within.start < answer.within.end)
		error = ooh_reverse(tracker->mm, &tracker->account.taken, answer.within, &tracker->found);
	/* The moves come last, so that they cover a frame that left during the search. */
	if (ooh_moves_take(&tracker->moves, &tracker->found) || error)
		answer.lapse = OOH_OVERFLOW;
	mmput(tracker->mm);
	if (answer.lapse != OOH_COMPLETE)
		tracker->found.count = 0;
	answer.count = tracker->found.count;
	return copy_to_user(argument, &answer, sizeof(answer)) ? -EFAULT : 0;
}

static int take(struct tracker *tracker, const __u64 __user *argument)
{
	size_t size = tracker->found.count * sizeof(*tracker->found.items);
	u64 address;

	if (get_user(address, argument))
		return -EFAULT;
	return size && copy_to_user(u64_to_user_ptr(address), tracker->found.items, size) ? -EFAULT : 0;
}

static long obey(struct tracker *tracker, unsigned int request, void __user *argument)
{
	switch (request) {
	case OOH_TRACK:
		return tracker->mm ? -EBUSY : track(tracker, argument);
	case OOH_FETCH:
		if (!tracker->mm)
			return -EINVAL;
		ooh_log_fetch();
		return 0;
	case OOH_RESOLVE:
		return tracker->mm ? resolve(tracker, argument) : -EINVAL;
	case OOH_TAKE:
		return take(tracker, argument);
	default:
		return -ENOTTY;
	}
}

static long on_request(struct file *file, unsigned int request, unsigned long argument)
{
	struct tracker *tracker = file->private_data;
	long result;

	if (mutex_lock_killable(&tracker->lock))
		return -EINTR;
	result = obey(tracker, request, (void __user *)argument);
	mutex_unlock(&tracker->lock);
	return result;
}

static int on_open(struct inode *inode, struct file *file)
{
	struct tracker *tracker = kzalloc(sizeof(*tracker), GFP_KERNEL_ACCOUNT);

	if (!tracker)
		return -ENOMEM;
	mutex_init(&tracker->lock);
	file->private_data = tracker;
	return 0;
}

static int on_release(struct inode *inode, struct file *file)
{
	struct tracker *tracker = file->private_data;

	if (tracker->mm) {
		ooh_moves_close(&tracker->moves);
		ooh_account_close(&tracker->account);
	}
	kvfree(tracker->found.items);
	kfree(tracker);
	return 0;
}

static const struct file_operations operations = {
	.owner = THIS_MODULE,
	.open = on_open,
	.release = on_release,
	.unlocked_ioctl = on_request,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "ooh",
	.fops = &operations,
	.mode = 0666,
};

static int __init ooh_init(void)
{
	int error;

	/* A PV guest's page tables hold machine frames, and its log needs shadow paging. */
	if (!xen_hvm_domain() || xen_initial_domain()) {
		pr_err("this is no PVH or HVM guest of Xen\n");
		return -ENODEV;
	}
	error = ooh_memory_init() ?: ooh_channel_init();
	if (error)
		return error;
	error = misc_register(&device);
	if (error)
		ooh_channel_exit();
	return error;
}

static void __exit ooh_exit(void)
{
	misc_deregister(&device);
	ooh_channel_exit();
}

module_init(ooh_init);
module_exit(ooh_exit);
MODULE_DESCRIPTION("Tells a process which of its pages Xen has logged as dirty");
MODULE_LICENSE("Dual MIT/GPL");
