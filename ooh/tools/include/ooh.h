/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Tells which pages of a Linux process have changed. Link with `pkg-config --libs ooh`.
 *
 * A collection names every page whose bytes differ from what they were at the one before, and may
 * name more. A write that happens during a collection is named by that one or the next, so pages are
 * copied after the call that names them.
 *
 * A call that fails returns NULL or -1 and sets errno, and ooh_error() gives the cause in words.
 *   EINVAL   an argument makes no sense
 *   ESRCH    the process has exited or runs another program
 *   EPERM    the caller may not inspect it in this way
 *   ENOTSUP  the kernel or the host does not offer the method
 *   EBUSY    another process tracks it by a method that serves only one
 *   EIO      anything else
 *
 * For the caller's own process, ooh_collect and ooh_free_changes never call malloc, so they may run while
 * other threads are stopped outside this library.
 */
#ifndef OOH_H
#define OOH_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OOH_PAGE_SIZE 4096

/* Promises that no other thread writes to memory of interest during a collection. */
#define OOH_HELD 1u

/* The addresses from start up to, but not including, end. */
struct ooh_range {
	uint64_t start, end;
};

/* Only the library makes these. Later releases may add members at the end. */
struct ooh_changes {
	/* Whole pages, in order. No two ranges touch. */
	const struct ooh_range *ranges;
	size_t count;
	/* NULL, or why the ranges are all that is tracked. */
	const char *lapse;
	/* The name of the method. */
	const char *method;
};

/* One thread at a time may use it. The child of a fork may only stop it, and start its own. */
struct ooh_tracker;

/*
 * Tracks a process, or with pid 0 the caller. With a count of 0 it tracks all its memory.
 *
 * The method is "soft-dirty", "userfaultfd", "pagemap-scan", "spml" or "epml". With NULL it is the one in
 * the variable OOH_METHOD, or else the best at hand.
 */
struct ooh_tracker *ooh_start(pid_t pid, const char *method, const struct ooh_range *ranges,
			      size_t count, unsigned flags);

const char *ooh_method(const struct ooh_tracker *tracker);

/* Names the pages that have changed since the start or the last collection, and starts afresh. */
struct ooh_changes *ooh_collect(struct ooh_tracker *tracker);

void ooh_stop(struct ooh_tracker *tracker);

/* Whether an address lies in one of the ranges. */
int ooh_changed(const struct ooh_changes *changes, uint64_t address);

void ooh_free_changes(struct ooh_changes *changes);

/* The cause of the calling thread's last failure. */
const char *ooh_error(void);

/*
 * For a program that runs once for each checkpoint. The tracker then lives in `exoscope-ooh keep`,
 * which must be on the PATH, until the process ends.
 */

/* Starts to track a process and its descendants, unless that is done. Call it before tracing them. */
int ooh_prepare(pid_t pid);

/*
 * Names the pages that have changed since the checkpoint in the folder `parent`, and leaves a mark in
 * the folder `images` for later ones. Both are descriptors, and `parent` may be -1. The process must
 * stand still. If the parent's mark is missing or unknown, every address is named.
 */
struct ooh_changes *ooh_checkpoint(pid_t pid, int parent, int images);

#ifdef __cplusplus
}
#endif

#endif
