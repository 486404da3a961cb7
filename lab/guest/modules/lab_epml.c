/*
 * Tries what EPML must refuse, as it loads, and says in the kernel's log how each try ended. It aims only
 * at this guest's own pages and at holes among them.
 */
#define pr_fmt(format) KBUILD_MODNAME ": " format

#include <linux/mman.h>
#include <linux/module.h>
#include <linux/uaccess.h>
#include <xen/grant_table.h>
#include <xen/interface/memory.h>

#include "epml/extension.h"

#define ENTRIES (PAGE_SIZE / sizeof(u64))
#define HOLE (1UL << 36)

static unsigned long user_pages;

static void try_fields(void)
{
	unsigned long value;

	for (unsigned long field = 0; field < 0x8000; field++) {
		if (epml_read(field, &value))
			pr_info("read %#lx\n", field);
		if (epml_write(field, 0))
			pr_info("wrote %#lx\n", field);
		cond_resched();
	}
	if (epml_read(LOG_SIZE | 0x8000, &value) || epml_write(LOG_SIZE | 1UL << 32, 0))
		pr_info("reached a field by an alias\n");
}

/* Writes to the next user page while the log is on, and says what came of it. */
static void try_write(const char *what, unsigned long index, unsigned long size, const u64 *slot)
{
	unsigned long address = user_pages, after = 0;
	bool is_done = false;

	user_pages += PAGE_SIZE;
	local_irq_disable();
	epml_write(LOG_INDEX, index);
	epml_write(LOG_SIZE, size);
	stac();
	asm volatile("1: movb $1, (%1); movb $1, %0; 2:" _ASM_EXTABLE(1b, 2b) : "+q"(is_done) : "r"(address) : "memory");
	clac();
	epml_read(LOG_INDEX, &after);
	epml_write(LOG_SIZE, 0);
	local_irq_enable();
	pr_info("%s: %s, index %lx, %s\n", what, is_done ? "written" : "refused", after,
		slot && *slot == address ? "logged" : "not logged");
}

static void try_address(const char *what, unsigned long address)
{
	pr_info("the address of %s: %s\n", what, epml_write(LOG_ADDRESS, address) ? "taken" : "refused");
}

static int give_back(void *page)
{
	xen_pfn_t frame = virt_to_pfn(page);
	struct xen_memory_reservation one = { .nr_extents = 1, .domid = DOMID_SELF };

	set_xen_guest_handle(one.extent_start, &frame);
	return HYPERVISOR_memory_op(XENMEM_decrease_reservation, &one) == 1 ? 0 : -EIO;
}

/* Puts a view of `shown` that can only be read where `place` was. Xen takes it from its first place. */
static int try_read_only(u64 *log, void *place, u64 *shown)
{
	domid_t own = cpuid_ecx(0x40000004);
	int grant = gnttab_grant_foreign_access(own, virt_to_pfn(shown), true);
	struct gnttab_map_grant_ref view = { .host_addr = __pa(place), .flags = GNTMAP_host_map | GNTMAP_readonly,
					     .ref = grant, .dom = own };
	struct gnttab_unmap_grant_ref end = { .host_addr = __pa(place) };

	shown[1] = 0x5eed;
	if (grant < 0 || HYPERVISOR_grant_table_op(GNTTABOP_map_grant_ref, &view, 1) || view.status)
		return -EIO;
	pr_info("the read-only page shows %llx\n", READ_ONCE(((u64 *)place)[1]));
	try_address("a read-only page", __pa(place));
	epml_write(LOG_ADDRESS, __pa(log));
	try_write("a log that runs into a read-only page", ENTRIES, 2 * ENTRIES, place);
	end.handle = view.handle;
	HYPERVISOR_grant_table_op(GNTTABOP_unmap_grant_ref, &end, 1);
	gnttab_end_foreign_access(grant, NULL);
	return 0;
}

static int try_memory(u64 *log)
{
	u64 *second = log + ENTRIES;
	unsigned long shown;
	int error;

	try_address("a hole", HOLE);
	try_address("no page at all", -PAGE_SIZE);
	try_address("the APIC", 0xfee00000);
	try_address("its own page", __pa(second));
	pr_info("it reads back as %s\n", epml_read(LOG_ADDRESS, &shown) && shown == __pa(second) ? "given" : "another");
	try_write("its own page", 0, ENTRIES, second);
	try_write("the last entry", ENTRIES - 1, ENTRIES, second + ENTRIES - 1);
	try_write("no room", ENTRIES, ENTRIES, second + ENTRIES);
	try_write("an index far past its memory", 1UL << 31, U32_MAX, NULL);
	error = give_back(second);
	if (error)
		return error;
	try_write("a page that it has given back", 0, ENTRIES, NULL);
	return try_read_only(log, second, log + 3 * ENTRIES);
}

static int __init lab_epml_init(void)
{
	int error = epml_open_vcpu();
	unsigned long log;

	pr_info("the hypercall gives %d\n", error);
	try_fields();
	if (error)
		return 0;
	user_pages = vm_mmap(NULL, 0, 16 * PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, 0);
	log = __get_free_pages(GFP_KERNEL | __GFP_ZERO, 2);
	if (IS_ERR_VALUE(user_pages) || !log)
		return -ENOMEM;
	/* Two of these pages become holes, so they are never freed. */
	return try_memory((u64 *)log);
}

static void __exit lab_epml_exit(void)
{
}

module_init(lab_epml_init);
module_exit(lab_epml_exit);
