/* Its arguments are a guest, which does not survive, and the functions that the manual calls unsupported. */
#include "harness.h"

#include <dlfcn.h>

static event_response_t ignore(vmi_instance_t vmi, vmi_event_t *event)
{
	return (void)vmi, (void)event, VMI_EVENT_RESPONSE_NONE;
}

static void no_instance(vmi_instance_t none)
{
	vmi_event_t event = {0};
	addr_t value;

	FAILS(vmi_read_addr_ksym(none, "init_task", &value), "destroyed");
	FAILS(vmi_write_64_pa(none, 0, &value) & vmi_pause_vm(none) & vmi_destroy(none), "destroyed");
	FAILS(vmi_register_event(none, &event) & vmi_events_listen(none, 0), "destroyed");
	CHECK(!vmi_get_name(none) && !vmi_read_str_pa(none, 0) && vmi_are_events_pending(none) == -1);
	CHECK(vmi_get_vmid(none) == VMI_INVALID_DOMID && vmi_get_ostype(none) == VMI_OS_UNKNOWN);
}

int main(int argc, char **argv)
{
	vmi_instance_t closed = attach(argv[1], 0), vmi = closed;
	vmi_event_t event = {0};
	vmi_init_error_t error;
	addr_t value, idle = symbol("init_task");
	ACCESS_CONTEXT(nested, .npt = 0x1000);
	ACCESS_CONTEXT(unknown, .tm = 9);

	FAILS(vmi_init_complete(&vmi, "no-such-guest", VMI_INIT_DOMAINNAME, NULL, 0, NULL, &error), "no such");
	CHECK(!vmi && error == VMI_INIT_ERROR_VM_NOT_FOUND);
	FAILS(vmi_init(&vmi, VMI_FILE, argv[0], VMI_INIT_DOMAINNAME, NULL, &error), "cannot read");
	FAILS(vmi_init(&vmi, VMI_KVM, argv[1], 0, NULL, NULL), "give one of");
	FAILS(vmi_init(&vmi, VMI_KVM, NULL, VMI_INIT_DOMAINNAME, NULL, NULL), "null");
	FAILS(vmi_init(NULL, VMI_KVM, argv[1], VMI_INIT_DOMAINNAME, NULL, NULL), "null");

	OK(vmi_destroy(closed));
	vmi = attach(argv[1], 0);
	no_instance(NULL);
	no_instance(closed);
	no_instance((vmi_instance_t)&value);

	FAILS(vmi_read_64_va(vmi, idle, 0, NULL), "null");
	FAILS(vmi_read_va(vmi, idle, 0, 8, NULL, NULL) & vmi_read_64(vmi, NULL, &value), "null");
	FAILS(vmi_translate_ksym2v(vmi, NULL, &value) & vmi_get_offset(vmi, NULL, &value), "null");
	FAILS(vmi_read_va(vmi, idle, 0, SIZE_MAX, &value, NULL), "larger than any buffer");
	FAILS(vmi_read_64_va(vmi, 0, 0, &value), "nothing is mapped at 0x0");
	FAILS(vmi_read_64_va(vmi, ~0ULL - 3, 0, &value), "nothing is mapped");
	FAILS(vmi_read_64_pa(vmi, ~0ULL - 3, &value), "no memory");
	FAILS(vmi_read_64_va(vmi, idle, -1, &value), "negative");
	FAILS(vmi_pagetable_lookup(vmi, ~0ULL, idle, &value), "no memory");
	FAILS(vmi_translate_ksym2v(vmi, "no_such\x1b", &value), "no symbol no_such\\u{1b}");
	FAILS(vmi_get_kernel_struct_offset(vmi, "task_struct", "no_such", &value), "no member no_such");
	FAILS(vmi_get_offset(vmi, "win_tasks", &value), "no offset");
	FAILS(vmi_read_64(vmi, &nested, &value), "nested");
	FAILS(vmi_read_64(vmi, &unknown, &value), "unknown mechanism");
	FAILS(vmi_get_vcpureg(vmi, &value, TTBR0, 0), "not supported");
	SETUP_INTERRUPT_EVENT(&event, ignore);
	FAILS(vmi_register_event(vmi, &event), "VMI_INIT_EVENTS");

	CHECK(argc > 20);
	for (int index = 2; index < argc; index++) {
		void (*function)(vmi_instance_t) = dlsym(RTLD_DEFAULT, argv[index]);

		CHECK(function && (function(vmi), strstr(vmi_exoscope_last_error(), argv[index])));
	}
	FAILS(vmi_mmap_guest_pa(vmi, 0, 1, PROT_READ, (void **)&value), "not supported");
	CHECK(!vmi_read_unicode_str_va(vmi, idle, 0));

	order("kill");
	/* It is asked after once in each tick of the host's clock. */
	for (time_t start = time(NULL); vmi_read_64_va(vmi, idle, 0, &value) == VMI_SUCCESS;)
		CHECK(time(NULL) - start < 30);
	FAILS(vmi_pause_vm(vmi), "exited");
	OK(vmi_destroy(vmi));
}
