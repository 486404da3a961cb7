/*
 * Runs in dom0, and serves one breakpoint with as little work as Xen allows, as the baseline of a
 * benchmark. It prints `ready`, and on SIGTERM removes the breakpoint and prints how often it was
 * hit. With `repair`, another vCPU can pass unseen. No method hides the int3 from reads.
 *
 *   bare DOMID FRAME_HEX OFFSET emulation|repair|altp2m|altp2m-fast
 */
#define _GNU_SOURCE
#define __XEN_TOOLS__
#define XC_WANT_COMPAT_MAP_FOREIGN_API
#include <err.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <xenctrl.h>
#include <xendevicemodel.h>
#include <xenevtchn.h>
#include <xen/vm_event.h>

#define PAGE 4096
#define INT3 0xcc
#define BREAKPOINT_VECTOR 3

#define MUST(call)                     \
	do {                           \
		if ((call) < 0)        \
			err(1, #call); \
	} while (0)

static const char *const METHODS[] = { "emulation", "repair", "altp2m", "altp2m-fast" };
static enum { EMULATION, REPAIR, ALTP2M, ALTP2M_FAST, NO_METHOD } method;

static xc_interface *xen;
static xenevtchn_handle *channel;
static vm_event_back_ring_t ring;
static int port;
static uint32_t domain, vcpus;

static xen_pfn_t frame, shadow;
static unsigned long offset, hits;
static unsigned char *page, original[16];
static uint16_t view;
static volatile sig_atomic_t ending;

static void end(int signal)
{
	ending = signal;
}

static unsigned char *map(xen_pfn_t which)
{
	void *mapped = xc_map_foreign_range(xen, domain, PAGE, PROT_READ | PROT_WRITE, which);

	if (!mapped)
		err(1, "cannot map frame %#lx", which);
	return mapped;
}

static void open_ring(void)
{
	uint32_t remote;
	vm_event_sring_t *shared = xc_monitor_enable(xen, domain, &remote);

	if (!shared || !(channel = xenevtchn_open(NULL, 0)))
		err(1, "cannot monitor domain %u", domain);
	MUST(port = xenevtchn_bind_interdomain(channel, domain, remote));
	SHARED_RING_INIT(shared);
	BACK_RING_INIT(&ring, shared, PAGE);
	MUST(xc_monitor_software_breakpoint(xen, domain, 1));
	MUST(xc_monitor_singlestep(xen, domain, 1));
}

/* The domain may be at its limit, which is raised only while the page is added. */
static void add_shadow(uint64_t limit_kib)
{
	MUST(xc_domain_maximum_gpfn(xen, domain, &shadow));
	shadow++;
	MUST(xc_domain_setmaxmem(xen, domain, limit_kib + PAGE / 1024));
	MUST(xc_domain_populate_physmap_exact(xen, domain, 1, 0, 0, &shadow));
	MUST(xc_domain_setmaxmem(xen, domain, limit_kib));
}

static void plant(uint64_t limit_kib)
{
	unsigned char *copy;

	page = map(frame);
	memcpy(original, page + offset, PAGE - offset < 16 ? PAGE - offset : 16);
	if (method < ALTP2M) {
		page[offset] = INT3;
		return;
	}
	add_shadow(limit_kib);
	copy = memcpy(map(shadow), page, PAGE);
	copy[offset] = INT3;
	munmap(copy, PAGE);
	MUST(xc_altp2m_set_domain_state(xen, domain, 1));
	MUST(xc_altp2m_create_view(xen, domain, XENMEM_access_rwx, &view));
	MUST(xc_altp2m_change_gfn(xen, domain, view, frame, shadow));
	MUST(xc_altp2m_switch_to_view(xen, domain, view));
}

static void pass_breakpoint(vm_event_response_t *response)
{
	hits++;
	if (method == EMULATION) {
		response->flags |= VM_EVENT_FLAG_EMULATE | VM_EVENT_FLAG_SET_EMUL_INSN_DATA;
		memcpy(response->data.emul.insn.data, original, sizeof(original));
	} else if (method == REPAIR) {
		page[offset] = original[0];
		response->flags |= VM_EVENT_FLAG_TOGGLE_SINGLESTEP;
	} else if (method == ALTP2M) {
		response->flags |= VM_EVENT_FLAG_ALTERNATE_P2M | VM_EVENT_FLAG_TOGGLE_SINGLESTEP;
	} else {
		response->flags |= VM_EVENT_FLAG_ALTERNATE_P2M | VM_EVENT_FLAG_FAST_SINGLESTEP;
		response->u.fast_singlestep.p2midx = view;
	}
}

static void end_step(vm_event_response_t *response)
{
	response->flags |= VM_EVENT_FLAG_TOGGLE_SINGLESTEP;
	if (method == REPAIR) {
		page[offset] = INT3;
	} else {
		response->flags |= VM_EVENT_FLAG_ALTERNATE_P2M;
		response->altp2m_idx = view;
	}
}

static void answer(const vm_event_request_t *request, vm_event_response_t *response)
{
	const struct vm_event_debug *trap = &request->u.software_breakpoint;

	if (request->reason == VM_EVENT_REASON_SINGLESTEP)
		end_step(response);
	else if (trap->gfn == frame && request->data.regs.x86.rip % PAGE == offset)
		pass_breakpoint(response);
	else
		MUST(xendevicemodel_inject_event(xc_interface_dmod_handle(xen), domain,
						 request->vcpu_id, BREAKPOINT_VECTOR, trap->type, ~0u,
						 trap->insn_length, 0));
}

/* Answers every request that waits. */
static void serve(void)
{
	while (RING_HAS_UNCONSUMED_REQUESTS(&ring)) {
		const vm_event_request_t *request = RING_GET_REQUEST(&ring, ring.req_cons);
		vm_event_response_t response = {
			.version = VM_EVENT_INTERFACE_VERSION,
			.flags = request->flags & VM_EVENT_FLAG_VCPU_PAUSED,
			.reason = request->reason,
			.vcpu_id = request->vcpu_id,
		};

		answer(request, &response);
		ring.sring->req_event = ++ring.req_cons + 1;
		*RING_GET_RESPONSE(&ring, ring.rsp_prod_pvt++) = response;
		RING_PUSH_RESPONSES(&ring);
		MUST(xenevtchn_notify(channel, port));
	}
}

/* Leaves no vCPU in the middle of a step. The domain is paused. */
static void remove_all(void)
{
	serve();
	for (uint32_t vcpu = 0; vcpu < vcpus; vcpu++)
		MUST(xc_domain_debug_control(xen, domain, XEN_DOMCTL_DEBUG_OP_SINGLE_STEP_OFF, vcpu));
	if (method < ALTP2M) {
		page[offset] = original[0];
	} else {
		MUST(xc_altp2m_switch_to_view(xen, domain, 0));
		MUST(xc_altp2m_destroy_view(xen, domain, view));
		MUST(xc_altp2m_set_domain_state(xen, domain, 0));
		MUST(xc_domain_decrease_reservation_exact(xen, domain, 1, 0, &shadow));
	}
	MUST(xc_monitor_disable(xen, domain));
}

int main(int argc, char **argv)
{
	struct pollfd events = { .events = POLLIN };
	sigset_t blocked, open;
	xc_domaininfo_t info;

	while (argc == 5 && method < NO_METHOD && strcmp(argv[4], METHODS[method]))
		method++;
	if (argc != 5 || method == NO_METHOD || (offset = strtoul(argv[3], NULL, 0)) >= PAGE)
		errx(2, "usage: bare DOMID FRAME_HEX OFFSET emulation|repair|altp2m|altp2m-fast");
	domain = atoi(argv[1]);
	frame = strtoul(argv[2], NULL, 16);
	/* The signal gets in only during the wait, so that it cannot come just before it. */
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGTERM);
	sigprocmask(SIG_BLOCK, &blocked, &open);
	signal(SIGTERM, end);
	if (!(xen = xc_interface_open(NULL, NULL, 0)))
		err(1, "cannot reach Xen");
	if (xc_domain_getinfolist(xen, domain, 1, &info) != 1 || info.domain != domain)
		errx(1, "there is no domain %u", domain);
	vcpus = info.max_vcpu_id + 1;
	/* A wrong frame must fail before the domain is paused. */
	munmap(map(frame), PAGE);

	MUST(xc_domain_pause(xen, domain));
	open_ring();
	plant(info.max_pages * (PAGE / 1024));
	MUST(xc_domain_unpause(xen, domain));
	dprintf(1, "ready\n");

	events.fd = xenevtchn_fd(channel);
	while (!ending) {
		if (ppoll(&events, 1, NULL, &open) < 1)
			continue;
		MUST(xenevtchn_unmask(channel, xenevtchn_pending(channel)));
		serve();
	}

	MUST(xc_domain_pause(xen, domain));
	remove_all();
	MUST(xc_domain_unpause(xen, domain));
	printf("%lu\n", hits);
}
