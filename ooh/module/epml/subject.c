// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The life of a tracked process's state, from its first tracker to its last or to its own end. */
#include "epml.h"

#include <linux/hashtable.h>

/* Held while a subject is found or loses a tracker, and never while anything waits for a process. */
static DEFINE_MUTEX(subjects_lock);

/* Frees all that grows with the process, which may end long before its trackers. */
static void stop(struct ooh_moves *moves)
{
	struct epml_subject *subject = container_of(moves, struct epml_subject, moves);

	if (atomic_xchg(&subject->has_stopped, true))
		return;
	if (hash_hashed(&subject->log.link))
		epml_cpus_leave(&subject->log);
	epml_log_free(&subject->log);
	kvfree(subject->pins.spans.items);
	kvfree(subject->areas.items);
	kvfree(subject->next_areas.items);
	kvfree(subject->pinned.items);
	kvfree(subject->found.items);
}

static struct epml_subject *make(struct mm_struct *mm)
{
	struct epml_subject *subject = kzalloc(sizeof(*subject), GFP_KERNEL_ACCOUNT);
	int error;

	if (!subject)
		return ERR_PTR(-ENOMEM);
	error = ooh_moves_init(&subject->pins) ?: ooh_moves_open(&subject->moves, mm);
	if (error) {
		kvfree(subject->pins.spans.items);
		kfree(subject);
		return ERR_PTR(error);
	}
	subject->moves.on_exit = stop;
	subject->missed_pins[0] = subject->missed_pins[1] = epml_pins_missed();
	mutex_init(&subject->lock);
	INIT_LIST_HEAD(&subject->rings);
	epml_log_init(&subject->log, mm);
	epml_log_provide(&subject->log, get_mm_rss(mm));
	return subject;
}

static void discard(struct epml_subject *subject)
{
	ooh_moves_close(&subject->moves);
	kfree(subject);
}

/* Counts one more tracker of this memory's subject. If there is none, `fresh` becomes it, if given. */
static struct epml_subject *claim(struct mm_struct *mm, struct epml_subject *fresh)
{
	struct epml_subject *subject;
	struct epml_log *log;

	mutex_lock(&subjects_lock);
	local_irq_disable();
	log = epml_log_at(__pa(mm->pgd));
	local_irq_enable();
	subject = log ? container_of(log, struct epml_subject, log) : fresh;
	if (subject && !subject->trackers++)
		epml_cpus_follow(&subject->log);
	mutex_unlock(&subjects_lock);
	return subject;
}

/* The caller holds a reference to the memory's users. */
struct epml_subject *epml_subject_join(struct mm_struct *mm, struct epml_ring *ring)
{
	struct epml_subject *subject = claim(mm, NULL), *fresh;

	if (!subject) {
		fresh = make(mm);
		if (IS_ERR(fresh))
			return fresh;
		subject = claim(mm, fresh);
		if (subject != fresh)
			discard(fresh);
	}
	mutex_lock(&subject->lock);
	list_add(&ring->link, &subject->rings);
	mutex_unlock(&subject->lock);
	return subject;
}

void epml_subject_part(struct epml_subject *subject, struct epml_ring *ring)
{
	bool is_last;

	mutex_lock(&subject->lock);
	list_del(&ring->link);
	mutex_unlock(&subject->lock);
	mutex_lock(&subjects_lock);
	is_last = !--subject->trackers;
	if (is_last)
		stop(&subject->moves);
	mutex_unlock(&subjects_lock);
	if (is_last)
		discard(subject);
}
