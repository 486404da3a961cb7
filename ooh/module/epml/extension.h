/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The processor's and Xen's side, as docs/epml-specification.md defines it. */
#ifndef EPML_EXTENSION_H
#define EPML_EXTENSION_H

#include <asm/asm.h>
#include <asm/xen/hypercall.h>

#define HVMOP_open_guest_log 0x4550

enum { LOG_VECTOR = 0x0818, LOG_ADDRESS = 0x2840, LOG_SIZE = 0x4830, LOG_INDEX = 0x4832 };

/* The bit of a page-table entry that says that its page has been logged. */
#define LOGGED_BIT 52
/* A log is full when it has no more free entries than this. */
#define LOG_RESERVE 64

/* These fail on a vCPU that has not been opened, as after a migration. */
static inline bool epml_read(unsigned long field, unsigned long *value)
{
	bool is_done = false;

	asm volatile("1: vmread %2, %0; seta %1; 2:" _ASM_EXTABLE(1b, 2b)
		     : "=r"(*value), "+q"(is_done) : "r"(field) : "cc", "memory");
	return is_done;
}

static inline bool epml_write(unsigned long field, unsigned long value)
{
	bool is_done = false;

	asm volatile("1: vmwrite %1, %2; seta %0; 2:" _ASM_EXTABLE(1b, 2b)
		     : "+q"(is_done) : "r"(value), "r"(field) : "cc", "memory");
	return is_done;
}

static inline int epml_open_vcpu(void)
{
	return HYPERVISOR_hvm_op(HVMOP_open_guest_log, NULL);
}

#endif
