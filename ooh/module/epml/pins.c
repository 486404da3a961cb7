// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * A debugger, `process_vm_writev`, direct I/O and io_uring write to a process's pages at other addresses,
 * or from a device. They all get the pages from one of these functions first, so each call that asks to
 * write is noted like a move. A collection then names the pages for as long as they stay pinned.
 */
#include "epml.h"

#include <linux/kprobes.h>

/* So many calls can sleep in one function at once. */
#define MOST_CALLS 1024

/* The positions of its arguments. If the address is not first, the memory is. */
struct pinner {
	const char *name;
	int address, flags;
	struct kretprobe probe;
};

struct call {
	unsigned long table, address;
};

static struct pinner pinners[] = {
	{ "get_user_pages", 0, 2 },	     { "pin_user_pages", 0, 2 },
	{ "get_user_pages_fast", 0, 2 },     { "pin_user_pages_fast", 0, 2 },
	{ "get_user_pages_remote", 1, 3 },   { "pin_user_pages_remote", 1, 3 },
	{ "get_user_pages_unlocked", 0, 3 }, { "pin_user_pages_unlocked", 0, 3 },
	{ "get_user_pages_fast_only", 0, 2 },
};

/* Returns 0 to see the return too, by when the process may have gained its first tracker. */
static int on_call(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	struct kretprobe *probe = get_kretprobe(instance);
	struct pinner *pinner = container_of(probe, struct pinner, probe);
	struct call *call = (struct call *)instance->data;
	struct mm_struct *mm;

	if (!probe || !(regs_get_kernel_argument(regs, pinner->flags) & FOLL_WRITE))
		return 1;
	mm = pinner->address ? (struct mm_struct *)regs_get_kernel_argument(regs, 0) : current->mm;
	if (!mm)
		return 1;
	*call = (struct call){ __pa(mm->pgd), regs_get_kernel_argument(regs, pinner->address) };
	return 0;
}

/* Only now are the pages pinned, so no collection can find the note and not the pin. */
static int on_return(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	const struct call *call = (struct call *)instance->data;
	/* Linear-address masking leaves a tag in the top bits. */
	u64 start = call->address & GENMASK_ULL(56, PAGE_SHIFT);
	int pages = regs_return_value(regs);
	unsigned long interrupts;
	struct epml_log *log;

	local_irq_save(interrupts);
	log = pages > 0 ? epml_log_at(call->table) : NULL;
	if (log)
		ooh_moves_add(&container_of(log, struct epml_subject, log)->pins, start, start + pages * PAGE_SIZE);
	local_irq_restore(interrupts);
	return 0;
}

unsigned long epml_pins_missed(void)
{
	unsigned long missed = 0;

	for (struct pinner *pinner = pinners; pinner < pinners + ARRAY_SIZE(pinners); pinner++)
		missed += READ_ONCE(pinner->probe.nmissed) + READ_ONCE(pinner->probe.kp.nmissed);
	return missed;
}

static struct kretprobe *probes[ARRAY_SIZE(pinners)];

int epml_pins_init(void)
{
	int error;

	for (size_t index = 0; index < ARRAY_SIZE(pinners); index++) {
		probes[index] = &pinners[index].probe;
		*probes[index] = (struct kretprobe){ .kp.symbol_name = pinners[index].name,
						     .entry_handler = on_call,
						     .handler = on_return,
						     .data_size = sizeof(struct call),
						     .maxactive = MOST_CALLS };
	}
	error = register_kretprobes(probes, ARRAY_SIZE(probes));
	if (error)
		pr_err("cannot probe get_user_pages and its kin (error %d): this needs CONFIG_KRETPROBES\n", error);
	return error;
}

void epml_pins_exit(void)
{
	unregister_kretprobes(probes, ARRAY_SIZE(probes));
}
