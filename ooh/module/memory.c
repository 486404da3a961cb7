// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* To have a process's /proc/PID/mem open is the proof that one may track it. */
#include "common.h"

#include <linux/file.h>

/* Those of /proc/PID/mem, which the kernel does not export. */
static const struct file_operations *memory_operations;

int ooh_memory_init(void)
{
	struct file *memory = filp_open("/proc/self/mem", O_RDONLY, 0);

	if (IS_ERR(memory)) {
		pr_err("cannot open /proc/self/mem: is /proc mounted?\n");
		return PTR_ERR(memory);
	}
	memory_operations = memory->f_op;
	filp_close(memory, NULL);
	return 0;
}

/* The memory that the file was opened on, with a reference to its users. */
struct mm_struct *ooh_memory_of(int descriptor)
{
	struct file *file = fget(descriptor);
	struct mm_struct *mm = ERR_PTR(-EBADF);

	if (!file)
		return mm;
	if (file->f_op == memory_operations && file->f_mode & FMODE_READ) {
		mm = file->private_data;
		if (!mm || !mmget_not_zero(mm))
			mm = ERR_PTR(-ESRCH);
	}
	fput(file);
	return mm;
}
