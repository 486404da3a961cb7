// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Takes a vector from Linux's allocator, as a device's driver would, so the kernel needs no patch. Its
 * flow sends no end of interrupt: no APIC has delivered it, and that write would be an exit.
 */
#include "epml.h"

#include <asm/irqdomain.h>
#include <linux/irq.h>

int epml_vector_open(struct epml_vector *vector, unsigned int cpu, irq_handler_t handler)
{
	struct irq_alloc_info place = { .mask = cpumask_of(cpu) };
	struct irq_affinity_desc *affinity = kzalloc(sizeof(*affinity), GFP_KERNEL);
	int error;

	if (!affinity)
		return -ENOMEM;
	cpumask_set_cpu(cpu, &affinity->mask);
	vector->irq = __irq_domain_alloc_irqs(x86_vector_domain, -1, 1, cpu_to_node(cpu), &place, false, affinity);
	kfree(affinity);
	if (vector->irq < 0)
		return vector->irq;
	irq_set_handler(vector->irq, handle_simple_irq);
	/* The interrupt is a level, so it must never be off, late or elsewhere. */
	error = request_irq(vector->irq, handler, IRQF_NOBALANCING | IRQF_NO_THREAD | IRQF_NO_SUSPEND | IRQF_NO_DEBUG,
			    KBUILD_MODNAME, vector);
	if (error)
		irq_dispose_mapping(vector->irq);
	else
		vector->number = irqd_cfg(irq_get_irq_data(vector->irq))->vector;
	return error;
}

void epml_vector_close(struct epml_vector *vector)
{
	free_irq(vector->irq, vector);
	irq_dispose_mapping(vector->irq);
}
