/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the parts of the module epml share. */
#ifndef EPML_H
#define EPML_H

#include "../common.h"

#include <linux/interrupt.h>
#include <linux/module.h>

#include "extension.h"

/* log.c: the memory that the processor fills for one process. Each vCPU has one segment at a time. */
struct epml_segment {
	struct list_head link;
	u64 *entries;
	u32 size, used;
	/* The log's epoch when a vCPU last took it. */
	unsigned long epoch;
};

struct epml_log {
	/* Among those that vCPUs follow, by the physical address of the process's top page table. */
	struct hlist_node link;
	unsigned long table;
	raw_spinlock_t lock;
	/* Those with room, of which the begun ones come first, and those that await a collection. */
	struct list_head open, filled;
	unsigned long epoch, room;
	enum ooh_lapse lapse;
};

void epml_log_init(struct epml_log *log, struct mm_struct *mm);
void epml_log_free(struct epml_log *log);
void epml_log_provide(struct epml_log *log, unsigned long pages);
bool epml_log_grow(struct epml_log *log, gfp_t flags);
struct epml_segment *epml_log_take(struct epml_log *log);
void epml_log_return(struct epml_log *log, struct epml_segment *segment, enum ooh_lapse lapse);
void epml_log_end_epoch(struct epml_log *log);
enum ooh_lapse epml_log_take_filled(struct epml_log *log, struct list_head *filled);
int epml_log_read(const struct list_head *filled, struct ooh_spans *into);
void epml_log_reopen(struct epml_log *log, struct list_head *filled);

/* cpu.c: points each vCPU at the log of the memory that it runs in. */
int epml_cpus_init(void);
void epml_cpus_exit(void);
void epml_cpus_follow(struct epml_log *log);
void epml_cpus_leave(struct epml_log *log);
void epml_cpus_hand_in(struct epml_log *log);
struct epml_log *epml_log_at(unsigned long table);

/* vector.c: an interrupt of one vCPU that no APIC knows of. */
struct epml_vector {
	int irq;
	u8 number;
};

int epml_vector_open(struct epml_vector *vector, unsigned int cpu, irq_handler_t handler);
void epml_vector_close(struct epml_vector *vector);

/* arm.c: makes the processor log pages again. */
struct epml_pin_search {
	struct ooh_spans *found;
	/* Linux can unmap a page that a reader of a file still holds. With this, such an address counts too. */
	bool were_pinned;
};

int epml_arm(struct mm_struct *mm, const struct ooh_spans *spans, size_t first, struct epml_pin_search *search);
void epml_flush(struct mm_struct *mm);

/* pins.c: the writes that go past a process's page tables. */
int epml_pins_init(void);
void epml_pins_exit(void);
unsigned long epml_pins_missed(void);

/* ring.c: the spans that one tracker has yet to read. Its subject's lock guards all but the pages. */
struct epml_ring {
	struct list_head link;
	struct page **pages;
	/* The tracker has been told of the spans from the tail up to `told`. */
	u64 size, tail, told, head;
	enum ooh_lapse lapse;
};

int epml_ring_init(struct epml_ring *ring);
void epml_ring_free(struct epml_ring *ring);
void epml_ring_map(struct epml_ring *ring, struct vm_area_struct *vma);
void epml_ring_forget_told(struct epml_ring *ring);
void epml_ring_push(struct epml_ring *ring, const struct ooh_spans *spans, enum ooh_lapse lapse);
void epml_ring_tell(struct epml_ring *ring, struct epml_harvest *harvest);

/* subject.c: a tracked process. It has one bit for each page, so all its trackers share one log. */
struct epml_subject {
	struct epml_log log;
	/* The addresses that have lost their frame, and those that have been pinned. */
	struct ooh_moves moves, pins;
	unsigned int trackers;
	atomic_t has_stopped;
	struct mutex lock;
	struct list_head rings;
	/* Its armed areas, in order, and its pages that were pinned at the last collection. */
	struct ooh_spans areas, pinned;
	/* What a collection works in. */
	struct ooh_spans next_areas, found;
	/* The count of missed probes at the last two collections. */
	unsigned long missed_pins[2];
};

struct epml_subject *epml_subject_join(struct mm_struct *mm, struct epml_ring *ring);
void epml_subject_part(struct epml_subject *subject, struct epml_ring *ring);

/* collect.c: one collection. */
int epml_subject_collect(struct epml_subject *subject, struct epml_ring *ring, struct epml_harvest *harvest);

#endif
