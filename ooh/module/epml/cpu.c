// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * A vCPU logs while a tracked process's page tables are loaded. The tracepoint `tlb_flush` fires at each
 * change of those. Unlike `sched_switch`, it also sees an exec and a kernel thread that borrows them.
 *
 * All that touches a vCPU's state runs on it with interrupts off. So do all searches of the logs, and a
 * call to every vCPU therefore waits for them.
 */
#include "epml.h"

#include <linux/cpuhotplug.h>
#include <linux/hashtable.h>
#include <linux/tracepoint.h>

struct vcpu {
	struct epml_vector vector;
	/* No process runs on a vCPU that is coming or going. */
	bool is_ready;
	struct epml_log *log;
	struct epml_segment *segment;
	/* Why it follows that log and does not fill it. */
	enum ooh_lapse lapse;
};

static DEFINE_PER_CPU(struct vcpu, vcpus);
static DEFINE_HASHTABLE(logs, 8);
static DEFINE_SPINLOCK(logs_lock);
static struct tracepoint *table_change;
static int hotplug_state;

struct epml_log *epml_log_at(unsigned long table)
{
	struct epml_log *log;

	hash_for_each_possible_rcu_notrace(logs, log, link, table)
		if (log->table == table)
			return log;
	return NULL;
}

static int open_fields(const struct vcpu *vcpu)
{
	return epml_open_vcpu() ?: epml_write(LOG_VECTOR, vcpu->vector.number) ? 0 : -EIO;
}

/* With no segment the log is full from the start, and the interrupt comes before any write. */
static bool start_logging(const struct epml_segment *segment)
{
	if (!segment)
		return epml_write(LOG_INDEX, 1) && epml_write(LOG_SIZE, 1);
	return epml_write(LOG_ADDRESS, __pa(segment->entries)) && epml_write(LOG_INDEX, segment->used) &&
	       epml_write(LOG_SIZE, segment->size);
}

/* A change of tables holds the scheduler's locks, so only the interrupt may allocate. */
static void load(struct vcpu *vcpu, struct epml_log *log, bool is_interrupt)
{
	WRITE_ONCE(vcpu->log, log);
	vcpu->segment = epml_log_take(log);
	vcpu->lapse = OOH_COMPLETE;
	while (!vcpu->segment && is_interrupt) {
		if (IS_ENABLED(CONFIG_PREEMPT_RT) || !epml_log_grow(log, GFP_NOWAIT)) {
			vcpu->lapse = OOH_OVERFLOW;
			return;
		}
		vcpu->segment = epml_log_take(log);
	}
	if (!start_logging(vcpu->segment) && (open_fields(vcpu) || !start_logging(vcpu->segment)))
		vcpu->lapse = OOH_LOG_RESTARTED;
}

static void unload(struct vcpu *vcpu)
{
	unsigned long index;

	if (!vcpu->log)
		return;
	if (vcpu->lapse)
		;
	else if (!epml_read(LOG_INDEX, &index) || !epml_write(LOG_SIZE, 0))
		vcpu->lapse = OOH_LOG_RESTARTED;
	else if (index == U32_MAX)
		vcpu->lapse = OOH_OVERFLOW;
	else if (vcpu->segment)
		vcpu->segment->used = index;
	epml_log_return(vcpu->log, vcpu->segment, vcpu->lapse);
	smp_store_release(&vcpu->log, NULL);
}

static void follow_tables(void *unused)
{
	struct vcpu *vcpu = this_cpu_ptr(&vcpus);
	struct epml_log *log = vcpu->is_ready ? epml_log_at(native_read_cr3_pa()) : NULL;

	if (log == vcpu->log)
		return;
	unload(vcpu);
	if (log)
		load(vcpu, log, false);
}

static void on_flush(void *unused, int reason, unsigned long pages)
{
	if (reason == TLB_FLUSH_ON_TASK_SWITCH)
		follow_tables(NULL);
}

static irqreturn_t on_full_log(int irq, void *unused)
{
	struct vcpu *vcpu = this_cpu_ptr(&vcpus);
	struct epml_log *log = vcpu->log;

	if (log) {
		unload(vcpu);
		load(vcpu, log, true);
	}
	return IRQ_HANDLED;
}

void epml_cpus_follow(struct epml_log *log)
{
	spin_lock(&logs_lock);
	hash_add_rcu(logs, &log->link, log->table);
	spin_unlock(&logs_lock);
	on_each_cpu(follow_tables, NULL, true);
}

void epml_cpus_leave(struct epml_log *log)
{
	spin_lock(&logs_lock);
	hash_del_rcu(&log->link);
	spin_unlock(&logs_lock);
	on_each_cpu(follow_tables, NULL, true);
}

static bool is_following(int cpu, void *log)
{
	return smp_load_acquire(&per_cpu(vcpus, cpu).log) == log;
}

static void change_segment(void *unused)
{
	unload(this_cpu_ptr(&vcpus));
	follow_tables(NULL);
}

/* Makes all that has been logged so far part of the filled segments. */
void epml_cpus_hand_in(struct epml_log *log)
{
	epml_log_end_epoch(log);
	on_each_cpu_cond(is_following, change_segment, log, true);
}

static void set_ready(struct vcpu *vcpu, bool is_ready)
{
	local_irq_disable();
	vcpu->is_ready = is_ready;
	follow_tables(NULL);
	local_irq_enable();
}

static int on_online(unsigned int cpu)
{
	struct vcpu *vcpu = per_cpu_ptr(&vcpus, cpu);
	int error = epml_vector_open(&vcpu->vector, cpu, on_full_log);

	if (error) {
		pr_err("vCPU %u has no free interrupt vector\n", cpu);
		return error;
	}
	/* If this fails, as on a new host, each load tries again and lapses. */
	open_fields(vcpu);
	set_ready(vcpu, true);
	return 0;
}

static int on_offline(unsigned int cpu)
{
	struct vcpu *vcpu = per_cpu_ptr(&vcpus, cpu);

	set_ready(vcpu, false);
	epml_vector_close(&vcpu->vector);
	return 0;
}

static void find_table_change(struct tracepoint *tracepoint, void *unused)
{
	if (!strcmp(tracepoint->name, "tlb_flush"))
		table_change = tracepoint;
}

int epml_cpus_init(void)
{
	int error;

	for_each_kernel_tracepoint(find_table_change, NULL);
	if (!table_change) {
		pr_err("this kernel lacks the tracepoint tlb_flush\n");
		return -ENODEV;
	}
	hotplug_state = cpuhp_setup_state(CPUHP_AP_ONLINE_DYN, "epml:online", on_online, on_offline);
	if (hotplug_state < 0)
		return hotplug_state;
	error = tracepoint_probe_register(table_change, on_flush, NULL);
	if (error)
		cpuhp_remove_state(hotplug_state);
	return error;
}

void epml_cpus_exit(void)
{
	tracepoint_probe_unregister(table_change, on_flush, NULL);
	tracepoint_synchronize_unregister();
	cpuhp_remove_state(hotplug_state);
}
