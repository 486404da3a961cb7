/* Stops every CPU, with interrupts off, once the host sets `lab_stall_mode`. */
#include "fixture.h"

#include <linux/delay.h>
#include <linux/kthread.h>
#include <linux/stop_machine.h>

enum { RUN, SPIN, HALT };

static volatile ulong lab_stall_mode;
static struct task_struct *thread;

static int stall(void *unused)
{
	while (lab_stall_mode == SPIN)
		barrier();
	while (lab_stall_mode == HALT)
		native_halt();
	return 0;
}

static int wait_for_host(void *unused)
{
	while (!kthread_should_stop()) {
		if (lab_stall_mode != RUN)
			stop_machine(stall, NULL, cpu_online_mask);
		msleep(20);
	}
	return 0;
}

int init_module(void)
{
	thread = kthread_run(wait_for_host, NULL, "lab_stall");
	return PTR_ERR_OR_ZERO(thread);
}

void cleanup_module(void)
{
	kthread_stop(thread);
}
