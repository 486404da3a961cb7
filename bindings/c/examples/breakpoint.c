/* Counts the calls of a kernel function until it is interrupted. Each hit puts the instruction back for
 * one step. Run it with EXOSCOPE_ALLOW_WRITES=1. */
#include <signal.h>

#include <libvmi/events.h>
#include <libvmi/libvmi.h>

static volatile sig_atomic_t is_done;
static addr_t function;
static uint8_t original, trap = 0xcc;
static unsigned long calls;

static void finish(int signal)
{
	is_done = signal;
}

static event_response_t on_trap(vmi_instance_t vmi, vmi_event_t *event)
{
	event->interrupt_event.reinject = event->interrupt_event.gla != function;
	if (event->interrupt_event.reinject)
		return VMI_EVENT_RESPONSE_NONE;
	calls++;
	vmi_write_8_va(vmi, function, 0, &original);
	return VMI_EVENT_RESPONSE_TOGGLE_SINGLESTEP;
}

static event_response_t on_step(vmi_instance_t vmi, vmi_event_t *event)
{
	(void)event;
	vmi_write_8_va(vmi, function, 0, &trap);
	return VMI_EVENT_RESPONSE_TOGGLE_SINGLESTEP;
}

int main(int argc, char **argv)
{
	vmi_event_t traps = {0}, steps = {0};
	vmi_instance_t vmi;
	int failed;

	if (argc != 3)
		return fprintf(stderr, "usage: %s GUEST FUNCTION\n", argv[0]), 2;
	signal(SIGINT, finish);
	signal(SIGTERM, finish);
	if (vmi_init_complete(&vmi, argv[1], VMI_INIT_DOMAINNAME | VMI_INIT_EVENTS, NULL, VMI_CONFIG_GLOBAL_FILE_ENTRY, NULL, NULL))
		return 1;
	SETUP_INTERRUPT_EVENT(&traps, on_trap);
	SETUP_SINGLESTEP_EVENT(&steps, 0, on_step, false);
	for (unsigned vcpu = 0; vcpu < vmi_get_num_vcpus(vmi); vcpu++)
		SET_VCPU_SINGLESTEP(steps.ss_event, vcpu);

	failed = vmi_translate_ksym2v(vmi, argv[2], &function) || vmi_read_8_va(vmi, function, 0, &original) ||
		 vmi_register_event(vmi, &traps) || vmi_register_event(vmi, &steps) || vmi_write_8_va(vmi, function, 0, &trap);
	fputs(failed ? "cannot set the breakpoint\n" : "counting\n", stderr);
	while (!failed && !is_done)
		failed = vmi_events_listen(vmi, 500);
	printf("%lu calls\n", calls);
	/* This removes the breakpoint. */
	return vmi_destroy(vmi) || failed;
}
