/* Events of an instance that was opened with VMI_INIT_EVENTS: INT3, single steps, and on Xen, accesses to
 * pages. The other kinds are declared so that programs compile, and registering one fails. */
#ifndef LIBVMI_EVENTS_H
#define LIBVMI_EVENTS_H

#include <libvmi/libvmi.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VMI_EVENTS_VERSION 9
#define MAX_SINGLESTEP_VCPUS 32

typedef uint16_t vmi_event_type_t;
enum {
    VMI_EVENT_INVALID, VMI_EVENT_MEMORY, VMI_EVENT_REGISTER, VMI_EVENT_SINGLESTEP, VMI_EVENT_INTERRUPT,
    VMI_EVENT_GUEST_REQUEST, VMI_EVENT_CPUID, VMI_EVENT_DEBUG_EXCEPTION, VMI_EVENT_PRIVILEGED_CALL,
    VMI_EVENT_DESCRIPTOR_ACCESS, VMI_EVENT_FAILED_EMULATION, VMI_EVENT_DOMAIN_WATCH, VMI_EVENT_VMEXIT, VMI_EVENT_IO
};

/* ---- The kinds that are supported. `gla` is a virtual address, and `gfn` and `offset` its physical place. ---- */

/* The accesses that stop a vCPU. Reads cannot without writes. */
typedef uint8_t vmi_mem_access_t;
#define VMI_MEMACCESS_INVALID 0
#define VMI_MEMACCESS_N 0x01
#define VMI_MEMACCESS_R 0x02
#define VMI_MEMACCESS_W 0x04
#define VMI_MEMACCESS_X 0x08
#define VMI_MEMACCESS_RW 0x06
#define VMI_MEMACCESS_RX 0x0a
#define VMI_MEMACCESS_WX 0x0c
#define VMI_MEMACCESS_RWX 0x0e
#define VMI_MEMACCESS_W2X 0x10
#define VMI_MEMACCESS_RWX2N 0x20

/* A generic one serves every frame that vmi_set_mem_event names. */
typedef struct mem_access_event {
    addr_t gfn;
    uint8_t generic;
    vmi_mem_access_t in_access, out_access;
    uint8_t gptw, gla_valid, _pad[3];
    addr_t gla, offset;
} mem_access_event_t;

/* `vcpus` has a bit for each. Without `enable`, a callback starts the steps. */
typedef struct single_step_event {
    uint32_t vcpus;
    uint8_t enable, _pad[3];
    addr_t gla, gfn, offset;
} single_step_event_t;

typedef uint8_t interrupts_t;
enum { INT_INVALID, INT3, INT_NEXT };

/* A callback must set `reinject`: to 1 for a breakpoint of the guest's, and to 0 for its own. */
typedef struct interrupt_event {
    interrupts_t intr;
    uint8_t _pad1[7];
    union {
        struct { uint32_t insn_length; int8_t reinject; uint8_t _pad2[3]; addr_t gla, gfn, offset; uint16_t _pad3; };
        struct { uint32_t vector, type, error_code, _pad4; uint64_t cr2; };
    };
} interrupt_event_t;

/* What a callback gives the emulator. It is freed unless `dont_free` is set. */
typedef struct emul_read { uint32_t size; uint8_t dont_free, _pad[3], data[256]; } emul_read_t;
typedef struct emul_insn { uint8_t dont_free, _pad[7], data[16]; } emul_insn_t;

/* ---- The other kinds ---- */

typedef uint8_t vmi_reg_access_t;
#define VMI_REGACCESS_INVALID 0
#define VMI_REGACCESS_N 1
#define VMI_REGACCESS_R 2
#define VMI_REGACCESS_W 4
#define VMI_REGACCESS_RW 6
enum { VMI_DESCRIPTOR_IDTR = 1, VMI_DESCRIPTOR_GDTR, VMI_DESCRIPTOR_LDTR, VMI_DESCRIPTOR_TR };

typedef struct reg_event {
    reg_t reg, equal;
    uint8_t async, onchange;
    vmi_reg_access_t in_access, out_access;
    uint32_t _pad1;
    reg_t value, previous;
    uint32_t msr, _pad2;
} reg_event_t;
typedef struct privcall_event { addr_t gla, gfn, offset; } privcall_event_t;
typedef struct cpuid_event { uint32_t insn_length, leaf, subleaf, _pad; } cpuid_event_t;
typedef struct debug_event { addr_t gla, gfn, offset; uint32_t insn_length; uint8_t type; int8_t reinject; uint16_t _pad; } debug_event_t;
typedef struct {
    union { struct { uint32_t instr_info, _pad1; uint64_t exit_qualification; }; uint64_t exit_info; };
    uint8_t descriptor, is_write, _pad2[6];
} descriptor_event_t;
typedef struct watch_domain_event { char *uuid; uint32_t domain; bool created; } watch_domain_event_t;
typedef struct vmexit_event { uint8_t sync; uint64_t reason, qualification; } vmexit_event_t;
typedef struct { uint32_t bytes; uint16_t port; uint8_t in, str; } io_event_t;

/* ---- Events, and the answers of callbacks ---- */

typedef uint32_t event_response_t, event_response_flags_t;
#define VMI_EVENT_RESPONSE_NONE 0
#define VMI_EVENT_RESPONSE_EMULATE 0x002u
#define VMI_EVENT_RESPONSE_TOGGLE_SINGLESTEP 0x020u
/* These four change the guest, and so need the opt-in to writes. */
#define VMI_EVENT_RESPONSE_EMULATE_NOWRITE 0x004u
#define VMI_EVENT_RESPONSE_SET_EMUL_READ_DATA 0x008u
#define VMI_EVENT_RESPONSE_SET_REGISTERS 0x080u
#define VMI_EVENT_RESPONSE_SET_EMUL_INSN 0x100u
/* With any of these, vmi_events_listen fails. */
#define VMI_EVENT_RESPONSE_DENY 0x010u
#define VMI_EVENT_RESPONSE_SLAT_ID 0x040u
#define VMI_EVENT_RESPONSE_VMM_PAGETABLE_ID 0x040u
#define VMI_EVENT_RESPONSE_GET_NEXT_INTERRUPT 0x200u
#define VMI_EVENT_RESPONSE_NEXT_SLAT_ID 0x400u
#define VMI_EVENT_RESPONSE_RESET_VMTRACE 0x800u
#define VMI_EVENT_RESPONSE_RESET_FORK_STATE 0x1000u
#define VMI_EVENT_RESPONSE_RESET_FORK_MEM 0x2000u
#define __VMI_EVENT_RESPONSE_MAX 13

typedef struct vmi_event vmi_event_t;
typedef event_response_t (*event_callback_t)(vmi_instance_t, vmi_event_t *);
typedef void (*vmi_event_free_t)(vmi_event_t *, status_t);

/* The program owns it, and keeps it in place while it is registered. */
struct vmi_event {
    uint32_t version;
    vmi_event_type_t type;
    uint16_t slat_id, next_slat_id, _reserved[3];
    void *data;
    event_callback_t callback;
    uint32_t vcpu_id;
    page_mode_t page_mode;
    union {
        reg_event_t reg_event;
        mem_access_event_t mem_event;
        single_step_event_t ss_event;
        interrupt_event_t interrupt_event;
        privcall_event_t privcall_event;
        cpuid_event_t cpuid_event;
        debug_event_t debug_event;
        descriptor_event_t descriptor_event;
        watch_domain_event_t watch_event;
        vmexit_event_t vmexit_event;
        io_event_t io_event;
    };
    /* The registers last as long as the callback. */
    union {
        x86_registers_t *x86_regs;
        arm_registers_t *arm_regs;
        emul_read_t *emul_read;
        emul_insn_t *emul_insn;
    };
};

#define SET_VCPU_SINGLESTEP(step, vcpu) ((void)((step).vcpus |= 1u << (vcpu)))
#define UNSET_VCPU_SINGLESTEP(step, vcpu) ((void)((step).vcpus &= ~(1u << (vcpu))))
#define CHECK_VCPU_SINGLESTEP(step, vcpu) ((step).vcpus & 1u << (vcpu))

#define VMI_SETUP_(event, kind, function) \
    (event)->version = VMI_EVENTS_VERSION, (event)->type = VMI_EVENT_##kind, (event)->callback = (function)
#define SETUP_INTERRUPT_EVENT(event, function) \
    ((void)(VMI_SETUP_(event, INTERRUPT, function), (event)->interrupt_event.intr = INT3, (event)->interrupt_event.reinject = -1))
#define SETUP_SINGLESTEP_EVENT(event, mask, function, is_on) \
    ((void)(VMI_SETUP_(event, SINGLESTEP, function), (event)->ss_event.vcpus = (mask), (event)->ss_event.enable = (is_on)))
#define SETUP_MEM_EVENT(event, frame, access, function, is_generic)                            \
    ((void)(VMI_SETUP_(event, MEMORY, function), (event)->mem_event.gfn = (is_generic) ? ~0ULL : (addr_t)(frame), \
            (event)->mem_event.in_access = (access), (event)->mem_event.generic = (is_generic)))
#define SETUP_REG_EVENT(event, which, access, value, function)                                                      \
    ((void)(VMI_SETUP_(event, REGISTER, function), (event)->reg_event.reg = (which), (event)->reg_event.in_access = (access), \
            (event)->reg_event.equal = (value)))
#define SETUP_PRIVCALL_EVENT(event, function) ((void)(VMI_SETUP_(event, PRIVILEGED_CALL, function)))
#define SETUP_IO_EVENT(event, function) ((void)(VMI_SETUP_(event, IO, function)))

uint32_t vmi_events_version(void);
status_t vmi_register_event(vmi_instance_t, vmi_event_t *);
/* Within a callback, the routine that frees it runs after that callback. */
status_t vmi_clear_event(vmi_instance_t, vmi_event_t *, vmi_event_free_t);
status_t vmi_swap_events(vmi_instance_t, vmi_event_t *from, vmi_event_t *to, vmi_event_free_t);
/* Waits for events, and runs their callbacks. The end of the time, or a signal, is no failure. */
status_t vmi_events_listen(vmi_instance_t, uint32_t milliseconds);
/* How many wait, or -1. */
int vmi_are_events_pending(vmi_instance_t);

vmi_event_t *vmi_get_mem_event(vmi_instance_t, addr_t gfn, vmi_mem_access_t);
status_t vmi_set_mem_event(vmi_instance_t, addr_t gfn, vmi_mem_access_t, uint16_t slat_id);
/* `end` is the frame after the last. */
status_t vmi_set_mem_event_range(vmi_instance_t, addr_t first, addr_t end, vmi_mem_access_t, uint16_t slat_id);
/* After that many steps, registers the event again, or else runs `instead`. */
status_t vmi_step_event(vmi_instance_t, vmi_event_t *, uint32_t vcpu, uint64_t steps, event_callback_t instead);

vmi_event_t *vmi_get_singlestep_event(vmi_instance_t, uint32_t vcpu);
status_t vmi_toggle_single_step_vcpu(vmi_instance_t, vmi_event_t *, uint32_t vcpu, bool is_on);
status_t vmi_stop_single_step_vcpu(vmi_instance_t, vmi_event_t *, uint32_t vcpu);
status_t vmi_shutdown_single_step(vmi_instance_t);

/* Not supported. */
vmi_event_t *vmi_get_reg_event(vmi_instance_t, reg_t);
status_t vmi_event_listener_required(vmi_instance_t, bool);

#ifdef __cplusplus
}
#endif

#endif
