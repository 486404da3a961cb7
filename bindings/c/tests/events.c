/* Breakpoints, single steps and accesses to pages. Its second argument is how many calls are counted. */
#include "harness.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

/* `calls count` asks for the priorities of the processes from this one on. */
#define FIRST 1000000
/* Where `struct pt_regs` has the second argument. */
#define SECOND_ARGUMENT (13 * 8)

static vmi_instance_t vmi;
static addr_t function;
static emul_insn_t original = {.dont_free = 1};
static unsigned *seen, count, steps_made, accesses, frees;
static bool is_on_xen;

/* Serves events until the guest has run a line. */
static char *serve(const char *line)
{
	say("? %s", line);
	while (!poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 0))
		OK(vmi_events_listen(vmi, 20));
	return hear();
}

static bool is_ours(vmi_event_t *event)
{
	addr_t rip, physical;

	event->interrupt_event.reinject = event->interrupt_event.gla != function;
	if (event->interrupt_event.reinject)
		return false;
	OK(vmi_get_vcpureg(vmi, &rip, RIP, event->vcpu_id) | vmi_translate_kv2p(vmi, function, &physical));
	CHECK(rip == function && event->x86_regs->rip == function);
	CHECK((event->interrupt_event.gfn << 12 | event->interrupt_event.offset) == physical);
	FAILS(vmi_events_listen(vmi, 0), "callback");
	return true;
}

static event_response_t count_and_emulate(vmi_instance_t own, vmi_event_t *event)
{
	addr_t who;

	if (!is_ours(event))
		return VMI_EVENT_RESPONSE_NONE;
	OK(vmi_read_64_va(own, event->x86_regs->rdi + SECOND_ARGUMENT, 0, &who));
	CHECK(who - FIRST < count);
	seen[who - FIRST]++;
	event->emul_insn = &original;
	return VMI_EVENT_RESPONSE_SET_EMUL_INSN;
}

/* The function starts with a NOP of five bytes, for ftrace. */
static event_response_t skip(vmi_instance_t own, vmi_event_t *event)
{
	if (!is_ours(event))
		return VMI_EVENT_RESPONSE_NONE;
	seen[0]++;
	if (seen[0] % 2)
		return vmi_set_vcpureg(own, function + 5, RIP, event->vcpu_id);
	event->x86_regs->rip += 5;
	return VMI_EVENT_RESPONSE_SET_REGISTERS;
}

/* It lifts the breakpoint, and has the event come back two steps later. */
static event_response_t postpone(vmi_instance_t own, vmi_event_t *event)
{
	if (!is_ours(event))
		return VMI_EVENT_RESPONSE_NONE;
	OK(vmi_write_8_va(own, function, 0, original.data));
	OK(vmi_step_event(own, event, event->vcpu_id, 2, NULL));
	OK(vmi_clear_event(own, event, NULL));
	return VMI_EVENT_RESPONSE_NONE;
}

static void breakpoints(void)
{
	vmi_event_t event = {0}, second = {0};
	addr_t physical;
	char line[40];
	uint8_t byte;

	SETUP_INTERRUPT_EVENT(&event, count_and_emulate);
	SETUP_INTERRUPT_EVENT(&second, skip);
	OK(vmi_register_event(vmi, &event));
	FAILS(vmi_register_event(vmi, &second), "already");
	OK(vmi_translate_kv2p(vmi, function, &physical) | vmi_write_8_pa(vmi, physical, &(uint8_t){0xcc}));
	OK(vmi_read_8_va(vmi, function, 0, &byte));
	CHECK(byte == 0xcc);
	sprintf(line, "calls count %u", count);
	serve(line);
	for (unsigned index = 0; index < count; index++)
		CHECK(seen[index] == 1);

	OK(vmi_clear_event(vmi, &event, NULL) | vmi_register_event(vmi, &second));
	serve("calls count 10");
	CHECK(seen[0] == 11);
	OK(vmi_write_va(vmi, function, 0, 5, original.data, NULL));
	serve("calls count 10");
	CHECK(seen[0] == 11 && vmi_clear_event(vmi, &second, NULL) == VMI_SUCCESS);

	SETUP_INTERRUPT_EVENT(&event, postpone);
	OK(vmi_register_event(vmi, &event) | vmi_write_8_va(vmi, function, 0, &(uint8_t){0xcc}));
	serve("calls count 1");
	FAILS(vmi_register_event(vmi, &second), "already");
	OK(vmi_clear_event(vmi, &event, NULL));
}

static void note_free(vmi_event_t *event, status_t status)
{
	frees += status == VMI_SUCCESS;
	free(event);
}

static event_response_t step(vmi_instance_t own, vmi_event_t *event)
{
	static addr_t last, moves;

	CHECK(event->vcpu_id == 0 && event->ss_event.gla == event->x86_regs->rip);
	moves += event->ss_event.gla != last;
	last = event->ss_event.gla;
	if (++steps_made == 200) {
		OK(vmi_clear_event(own, event, note_free));
		FAILS(vmi_clear_event(own, event, note_free), "not registered");
		FAILS(vmi_destroy(own), "callbacks");
		CHECK(moves > 20 && frees == 0);
	}
	return VMI_EVENT_RESPONSE_NONE;
}

static void steps(void)
{
	vmi_event_t *event = calloc(1, sizeof(*event));

	SETUP_SINGLESTEP_EVENT(event, 1, step, true);
	OK(vmi_register_event(vmi, event));
	CHECK(vmi_get_singlestep_event(vmi, 0) == event && !vmi_get_singlestep_event(vmi, 1));
	serve("taskset 1 true");
	CHECK(steps_made == 200 && frees == 1);
}

static event_response_t written(vmi_instance_t own, vmi_event_t *event)
{
	addr_t name = *(addr_t *)event->data;

	CHECK(event->mem_event.out_access & VMI_MEMACCESS_W);
	accesses += event->mem_event.gla_valid && event->mem_event.gla - name < 65;
	if (event->mem_event.generic)
		return VMI_EVENT_RESPONSE_EMULATE;
	/* The other vCPU may have had it cleared already. */
	if (vmi_clear_event(own, event, NULL) == VMI_SUCCESS)
		OK(vmi_step_event(own, event, event->vcpu_id, 1, NULL));
	return VMI_EVENT_RESPONSE_NONE;
}

static void pages(void)
{
	addr_t name, physical;
	vmi_event_t event = {.data = &name};

	OK(vmi_get_kernel_struct_offset(vmi, "uts_namespace", "name.nodename", &name));
	name += symbol("init_uts_ns");
	OK(vmi_translate_kv2p(vmi, name, &physical));
	for (int is_generic = 0; is_generic < 2; is_generic++) {
		SETUP_MEM_EVENT(&event, physical >> 12, VMI_MEMACCESS_W, written, is_generic);
		if (!is_on_xen) {
			FAILS(vmi_register_event(vmi, &event), "Xen");
			continue;
		}
		accesses = 0;
		OK(vmi_register_event(vmi, &event));
		if (is_generic)
			OK(vmi_set_mem_event(vmi, physical >> 12, VMI_MEMACCESS_W, 0));
		CHECK(!strcmp(serve("hostname watched; hostname"), "watched") && accesses > 0);
		OK(vmi_set_mem_event(vmi, physical >> 12, VMI_MEMACCESS_N, 0) | vmi_clear_event(vmi, &event, NULL));
	}
}

static _Atomic unsigned listens, refusals;

static void read_in_handler(int number)
{
	(void)number;
	refusals += vmi_read_8_va(vmi, function, 0, &(uint8_t){0}) == VMI_FAILURE;
}

static void *disturb(void *listener)
{
	/* Each read would otherwise wait for a whole listen. */
	for (int turn = 0; turn < 40; turn++, usleep(1000))
		OK(vmi_read_8_va(vmi, function, 0, &(uint8_t){0}));
	CHECK(listens < 20);
	/* Half way through a turn of the listener's, it is asleep. */
	for (; !refusals; usleep(5000)) {
		OK(vmi_read_8_va(vmi, function, 0, &(uint8_t){0}));
		usleep(5000);
		pthread_kill(*(pthread_t *)listener, SIGUSR1);
	}
	return NULL;
}

static void threads_and_signals(void)
{
	pthread_t listener = pthread_self(), other;

	signal(SIGUSR1, read_in_handler);
	CHECK(!pthread_create(&other, NULL, disturb, &listener));
	for (; !refusals; listens++)
		OK(vmi_events_listen(vmi, 1000));
	CHECK(!pthread_join(other, NULL) && strstr(vmi_exoscope_last_error(), "handler"));
}

int main(int argc, char **argv)
{
	vmi_event_t event = {0};

	CHECK(argc == 3);
	is_on_xen = !strncmp(argv[1], "xen:", 4);
	seen = calloc(count = atoi(argv[2]), sizeof(*seen));
	function = symbol("__x64_sys_getpriority");
	vmi = attach(argv[1], VMI_INIT_EVENTS | VMI_INIT_EXOSCOPE_WRITES);
	OK(vmi_read_va(vmi, function, 0, sizeof(original.data), original.data, NULL));
	CHECK(!memcmp(original.data, "\x0f\x1f\x44\0\0", 5) && vmi_are_events_pending(vmi) == 0);
	breakpoints();
	steps();
	pages();
	threads_and_signals();

	SETUP_REG_EVENT(&event, CR3, VMI_REGACCESS_W, 0, skip);
	FAILS(vmi_register_event(vmi, &event), "are supported");
	OK(vmi_pause_vm(vmi) | vmi_events_listen(vmi, 1));
	CHECK(!strcmp(order("status"), "paused"));
	OK(vmi_resume_vm(vmi) | vmi_destroy(vmi));
	CHECK(!strcmp(order("status"), "running"));
	free(seen);
}
