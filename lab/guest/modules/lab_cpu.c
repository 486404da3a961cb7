/* Changes the first CPU's registers until it is removed, and makes no use of that. */
#include "fixture.h"

#include <asm/desc.h>
#include <asm/msr.h>
#include <linux/smp.h>
#include <linux/workqueue.h>

static ulong cr0_off, cr4_off;
module_param(cr0_off, ulong, 0);
module_param(cr4_off, ulong, 0);
/* Loads an exact copy of the interrupt table. */
static bool copy_idt;
module_param(copy_idt, bool, 0);
/* Has system calls enter by a jump to where they did. */
static bool detour;
module_param(detour, bool, 0);

static struct desc_ptr table;
static u8 copy[PAGE_SIZE] __aligned(PAGE_SIZE);
static u64 entry __used;

extern const char lab_detour[];
asm(".pushsection .text; lab_detour: endbr64; jmp *entry(%rip); int3; .popsection");

static void set_entry(u64 address)
{
	asm volatile("wrmsr" : : "c"(MSR_LSTAR), "a"((u32)address), "d"(address >> 32));
}

/* The kernel puts these bits back whenever it writes a register, as it does to flush the TLB. */
static void keep_bits_off(struct work_struct *work)
{
	ulong value;

	asm volatile("mov %%cr0, %0; and %1, %0; mov %0, %%cr0" : "=&r"(value) : "r"(~cr0_off));
	asm volatile("mov %%cr4, %0; and %1, %0; mov %0, %%cr4" : "=&r"(value) : "r"(~cr4_off));
	queue_delayed_work_on(0, system_highpri_wq, to_delayed_work(work), 2);
}

static DECLARE_DELAYED_WORK(keeper, keep_bits_off);

static void mark(void *unused)
{
	u32 low, high;

	asm volatile("sidt %0" : "=m"(table));
	if (copy_idt) {
		struct desc_ptr moved = { .size = table.size, .address = (ulong)copy };

		memcpy(copy, (void *)table.address, sizeof(copy));
		native_load_idt(&moved);
	}
	asm volatile("rdmsr" : "=a"(low), "=d"(high) : "c"(MSR_LSTAR));
	entry = (u64)high << 32 | low;
	if (detour)
		set_entry((ulong)lab_detour);
}

static void restore(void *unused)
{
	ulong value;

	asm volatile("mov %%cr0, %0; or %1, %0; mov %0, %%cr0" : "=&r"(value) : "r"(cr0_off));
	asm volatile("mov %%cr4, %0; or %1, %0; mov %0, %%cr4" : "=&r"(value) : "r"(cr4_off));
	native_load_idt(&table);
	set_entry(entry);
}

int init_module(void)
{
	queue_delayed_work_on(0, system_highpri_wq, &keeper, 0);
	flush_delayed_work(&keeper);
	return smp_call_function_single(0, mark, NULL, true);
}

void cleanup_module(void)
{
	cancel_delayed_work_sync(&keeper);
	smp_call_function_single(0, restore, NULL, true);
}
