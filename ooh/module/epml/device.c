// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* /dev/epml, whose requests uapi.h describes. */
#include "epml.h"

#include <linux/cred.h>
#include <linux/miscdevice.h>
#include <linux/uaccess.h>
#include <xen/xen.h>

struct tracker {
	struct list_head link;
	kuid_t user;
	struct epml_ring ring;
	/* Held while it starts to track. Until then there is no subject. */
	struct mutex lock;
	struct epml_subject *subject;
};

static LIST_HEAD(trackers);
static DEFINE_MUTEX(trackers_lock);

static int join(struct tracker *tracker, struct mm_struct *mm)
{
	struct epml_subject *subject;

	if (tracker->subject)
		return -EBUSY;
	subject = epml_subject_join(mm, &tracker->ring);
	if (IS_ERR(subject))
		return PTR_ERR(subject);
	smp_store_release(&tracker->subject, subject);
	return 0;
}

static int track(struct tracker *tracker, struct epml_start __user *argument)
{
	struct mm_struct *mm;
	int descriptor, error;

	if (get_user(descriptor, &argument->memory) || put_user(tracker->ring.size, &argument->ring_spans))
		return -EFAULT;
	mm = ooh_memory_of(descriptor);
	if (IS_ERR(mm))
		return PTR_ERR(mm);
	error = mutex_lock_killable(&tracker->lock);
	if (!error) {
		error = join(tracker, mm);
		mutex_unlock(&tracker->lock);
	}
	mmput(mm);
	return error;
}

static int collect(struct tracker *tracker, struct epml_harvest __user *argument)
{
	struct epml_subject *subject = smp_load_acquire(&tracker->subject);
	struct epml_harvest harvest;
	int error = subject ? epml_subject_collect(subject, &tracker->ring, &harvest) : -EINVAL;

	return error ?: copy_to_user(argument, &harvest, sizeof(harvest)) ? -EFAULT : 0;
}

static long on_request(struct file *file, unsigned int request, unsigned long argument)
{
	switch (request) {
	case EPML_TRACK:
		return track(file->private_data, (void __user *)argument);
	case EPML_COLLECT:
		return collect(file->private_data, (void __user *)argument);
	default:
		return -ENOTTY;
	}
}

static int on_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct tracker *tracker = file->private_data;

	epml_ring_map(&tracker->ring, vma);
	return 0;
}

static int on_open(struct inode *inode, struct file *file)
{
	struct tracker *tracker = kzalloc(sizeof(*tracker), GFP_KERNEL_ACCOUNT), *other;
	int of_user = 0, error;

	if (!tracker)
		return -ENOMEM;
	tracker->user = current_euid();
	mutex_init(&tracker->lock);
	mutex_lock(&trackers_lock);
	list_for_each_entry(other, &trackers, link)
		of_user += uid_eq(other->user, tracker->user);
	error = of_user < MOST_TRACKERS_OF_A_USER ? epml_ring_init(&tracker->ring) : -EUSERS;
	if (!error)
		list_add(&tracker->link, &trackers);
	mutex_unlock(&trackers_lock);
	if (error)
		kfree(tracker);
	else
		file->private_data = tracker;
	return error;
}

/* A mapping of the ring keeps the file open. */
static int on_release(struct inode *inode, struct file *file)
{
	struct tracker *tracker = file->private_data;

	mutex_lock(&trackers_lock);
	list_del(&tracker->link);
	mutex_unlock(&trackers_lock);
	if (tracker->subject)
		epml_subject_part(tracker->subject, &tracker->ring);
	epml_ring_free(&tracker->ring);
	kfree(tracker);
	return 0;
}

static const struct file_operations operations = {
	.owner = THIS_MODULE,
	.open = on_open,
	.release = on_release,
	.unlocked_ioctl = on_request,
	.mmap = on_mmap,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "epml",
	.fops = &operations,
	.mode = 0666,
};

static const char *obstacle(void)
{
	if (!xen_hvm_domain())
		return "this is no PVH or HVM guest of Xen";
	switch (epml_open_vcpu()) {
	case 0:
		return boot_cpu_has(X86_FEATURE_INVPCID) ? NULL : "this guest's processor lacks INVPCID";
	case -ENOSYS:
		return "this Xen lacks the patch for EPML";
	case -EOPNOTSUPP:
		return "this host's processor has no EPML";
	case -EPERM:
		return "this guest's configuration does not allow EPML: it needs the bit in cpuid, hap, and no nestedhvm";
	default:
		return "Xen has no memory for a shadow VMCS";
	}
}

static int __init epml_init(void)
{
	const char *cause = obstacle();
	int error;

	if (cause) {
		pr_err("%s\n", cause);
		return -ENODEV;
	}
	error = ooh_memory_init() ?: epml_pins_init();
	if (error)
		return error;
	error = epml_cpus_init();
	if (!error && (error = misc_register(&device)))
		epml_cpus_exit();
	if (error)
		epml_pins_exit();
	return error;
}

static void __exit epml_exit(void)
{
	misc_deregister(&device);
	epml_cpus_exit();
	epml_pins_exit();
}

module_init(epml_init);
module_exit(epml_exit);
MODULE_DESCRIPTION("Has the processor log the pages that a process writes");
MODULE_LICENSE("Dual MIT/GPL");
