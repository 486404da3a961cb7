/* Part of libvmi.h: the registers of vCPUs. Only those of x86 can be read. */
#ifndef LIBVMI_REGISTERS_H
#define LIBVMI_REGISTERS_H

#include <stdint.h>

typedef uint64_t reg_t;

/* x86 */
enum {
    EAX = 0, EBX, ECX, EDX, EBP, ESI, EDI, ESP, EIP, EFLAGS, R8, R9, R10, R11, R12, R13, R14, R15, CR0, CR2, CR3, CR4,
    XCR0, DR0, DR1, DR2, DR3, DR6, DR7, CS_SEL, DS_SEL, ES_SEL, FS_SEL, GS_SEL, SS_SEL, TR_SEL, LDTR_SEL, CS_LIMIT,
    DS_LIMIT, ES_LIMIT, FS_LIMIT, GS_LIMIT, SS_LIMIT, TR_LIMIT, LDTR_LIMIT, IDTR_LIMIT, GDTR_LIMIT, CS_BASE, DS_BASE,
    ES_BASE, FS_BASE, GS_BASE, SS_BASE, TR_BASE, LDTR_BASE, IDTR_BASE, GDTR_BASE, CS_ARBYTES, DS_ARBYTES, ES_ARBYTES,
    FS_ARBYTES, GS_ARBYTES, SS_ARBYTES, TR_ARBYTES, LDTR_ARBYTES, SYSENTER_CS, SYSENTER_ESP, SYSENTER_EIP, SHADOW_GS,
    TSC, MSR_FLAGS, MSR_LSTAR, MSR_CSTAR, MSR_SYSCALL_MASK, MSR_EFER, MSR_TSC_AUX, MSR_ALL,
    MSR_STAR = 119, MSR_SHADOW_GS_BASE, MSR_MTRRfix64K_00000, MSR_MTRRfix16K_80000, MSR_MTRRfix16K_A0000,
    MSR_MTRRfix4K_C0000, MSR_MTRRfix4K_C8000, MSR_MTRRfix4K_D0000, MSR_MTRRfix4K_D8000, MSR_MTRRfix4K_E0000,
    MSR_MTRRfix4K_E8000, MSR_MTRRfix4K_F0000, MSR_MTRRfix4K_F8000, MSR_MTRRdefType, MSR_IA32_MC0_CTL,
    MSR_IA32_MC0_STATUS, MSR_IA32_MC0_ADDR, MSR_IA32_MC0_MISC, MSR_IA32_MC1_CTL, MSR_IA32_MC0_CTL2, MSR_AMD_PATCHLEVEL,
    MSR_AMD64_TSC_RATIO, MSR_IA32_P5_MC_ADDR, MSR_IA32_P5_MC_TYPE, MSR_IA32_TSC, MSR_IA32_PLATFORM_ID,
    MSR_IA32_EBL_CR_POWERON, MSR_IA32_EBC_FREQUENCY_ID, MSR_IA32_FEATURE_CONTROL, MSR_IA32_SYSENTER_CS,
    MSR_IA32_SYSENTER_ESP, MSR_IA32_SYSENTER_EIP, MSR_IA32_MISC_ENABLE, MSR_HYPERVISOR, MSR_ANY,
    RAX = EAX, RBX = EBX, RCX = ECX, RDX = EDX, RBP = EBP, RSI = ESI, RDI = EDI, RSP = ESP, RIP = EIP, RFLAGS = EFLAGS,
    MSR_UNDEFINED = MSR_ANY,
};

/* Arm */
enum {
    SCTLR = 77, CPSR, TTBCR, TTBR0, TTBR1, R0, R1, R2, R3, R4, R5, R6, R7, SPSR_SVC, SPSR_FIQ, SPSR_IRQ, SPSR_UND,
    SPSR_ABT, LR_IRQ, SP_IRQ, LR_SVC, SP_SVC, LR_ABT, SP_ABT, LR_UND, SP_UND, R8_FIQ, R9_FIQ, R10_FIQ, R11_FIQ, R12_FIQ,
    SP_FIQ, LR_FIQ, SP_EL0, SP_EL1, ELR_EL1,
    PC = 118, PC32 = PC, PC64 = PC, SP_USR = R13, LR_USR = R14, SPSR_EL1 = SPSR_SVC, TCR_EL1 = TTBCR,
    X0 = R0, X1 = R1, X2 = R2, X3 = R3, X4 = R4, X5 = R5, X6 = R6, X7 = R7, X8 = R8, X9 = R9, X10 = R10, X11 = R11,
    X12 = R12, X13 = R13, X14 = R14, X15 = R15, X16 = LR_IRQ, X17 = SP_IRQ, X18 = LR_SVC, X19 = SP_SVC, X20 = LR_ABT,
    X21 = SP_ABT, X22 = LR_UND, X23 = SP_UND, X24 = R8_FIQ, X25 = R9_FIQ, X26 = R10_FIQ, X27 = R11_FIQ, X28 = R12_FIQ,
    X29 = SP_FIQ, X30 = LR_FIQ,
};

typedef struct x86_segment_flags {
    uint16_t type : 4, s : 1, dpl : 2, p : 1, avl : 1, l : 1, db : 1, g : 1, pad : 4, pad2;
    uint32_t pad3;
} x86_segment_flags_t;

#define VMI_SEGMENT_(name)                        \
    uint64_t name##_base, name##_limit, name##_sel; \
    union { uint64_t name##_arbytes; x86_segment_flags_t name##_flags; }

typedef struct x86_regs {
    uint64_t rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15;
    uint64_t rflags, dr6, dr7, rip, cr0, cr2, cr3, cr4, sysenter_cs, sysenter_esp, sysenter_eip;
    uint64_t msr_efer, msr_star, msr_lstar, msr_pat, msr_cstar;
    VMI_SEGMENT_(fs); VMI_SEGMENT_(gs); VMI_SEGMENT_(cs); VMI_SEGMENT_(ss);
    VMI_SEGMENT_(ds); VMI_SEGMENT_(es); VMI_SEGMENT_(tr); VMI_SEGMENT_(ldt);
    uint64_t shadow_gs, idtr_base, idtr_limit, gdtr_base, gdtr_limit, npt_base, vmtrace_pos;
} x86_registers_t;

typedef struct arm_registers { uint64_t ttbr0, ttbr1, ttbcr, pc; uint32_t cpsr, _pad; } arm_registers_t;

typedef struct registers {
    union { x86_registers_t x86; arm_registers_t arm; };
} registers_t;

#endif
