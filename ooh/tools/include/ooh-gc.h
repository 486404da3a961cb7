/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Makes an unpatched Boehm collector (8.0 or later) generational on libooh. Include this after gc.h in
 * one file of the program, and call ooh_gc_enable() once, right after GC_INIT().
 *
 * The collector is told that the program reports its own writes. It reads those reports just after its
 * start-of-mark event, with the world stopped, so they are made in that event.
 */
#ifndef OOH_GC_H
#define OOH_GC_H

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "ooh.h"

static struct {
	struct ooh_tracker *tracker;
	pid_t pid;
	GC_on_collection_event_proc earlier_handler;
} ooh_gc;

static inline void ooh_gc_report(uint64_t start, uint64_t end)
{
	for (; start < end; start += OOH_PAGE_SIZE)
		if (GC_is_heap_ptr((void *)start))
			GC_end_stubborn_change((void *)start);
}

/* Reports every writable page. Nothing here may allocate, since a stopped thread may hold malloc's lock. */
static inline void ooh_gc_report_all(void)
{
	int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
	char text[4096], line[40], *rest;
	size_t length = 0;
	ssize_t size;

	while ((size = read(maps, text, sizeof(text))) != 0) {
		/* To go on would free live objects. */
		if (size < 0 && errno != EINTR)
			abort();
		for (ssize_t at = 0; at < size; at++) {
			if (text[at] == '\n') {
				uint64_t start, end;

				line[length] = 0;
				length = 0;
				start = strtoull(line, &rest, 16);
				end = strtoull(rest + 1, &rest, 16);
				if (rest[2] == 'w')
					ooh_gc_report(start, end);
			} else if (length < sizeof(line) - 1) {
				line[length++] = text[at];
			}
		}
	}
	close(maps);
}

static inline void GC_CALLBACK ooh_gc_on_event(GC_EventType event)
{
	int saved_errno = errno;
	struct ooh_changes *changes;

	if (ooh_gc.earlier_handler)
		ooh_gc.earlier_handler(event);
	if (event != GC_EVENT_MARK_START)
		return;
	changes = ooh_gc.tracker ? ooh_collect(ooh_gc.tracker) : NULL;
	if (ooh_gc.pid != getpid()) {
		/* This is the child of a fork. */
		ooh_gc.pid = getpid();
		ooh_stop(ooh_gc.tracker);
		ooh_gc.tracker = ooh_start(0, NULL, NULL, 0, OOH_HELD);
	}
	if (changes)
		for (size_t index = 0; index < changes->count; index++)
			ooh_gc_report(changes->ranges[index].start, changes->ranges[index].end);
	else
		ooh_gc_report_all();
	ooh_free_changes(changes);
	errno = saved_errno;
}

/*
 * Returns the name of the method. On a failure it returns NULL, and the collector stays as it was: errno
 * is EALREADY if it is incremental already, ENOSYS if it cannot be, and otherwise ooh_error() says why.
 */
static inline const char *ooh_gc_enable(void)
{
	if (GC_is_incremental_mode()) {
		errno = EALREADY;
		return NULL;
	}
	ooh_gc.tracker = ooh_start(0, NULL, NULL, 0, OOH_HELD);
	if (!ooh_gc.tracker)
		return NULL;
	ooh_gc.pid = getpid();
	GC_set_manual_vdb_allowed(1);
	if (GC_get_manual_vdb_allowed())
		GC_enable_incremental();
	if (!GC_is_incremental_mode()) {
		ooh_stop(ooh_gc.tracker);
		errno = ENOSYS;
		return NULL;
	}
	GC_set_time_limit(GC_TIME_UNLIMITED);
	ooh_gc.earlier_handler = GC_get_on_collection_event();
	GC_set_on_collection_event(ooh_gc_on_event);
	return ooh_method(ooh_gc.tracker);
}

#endif
