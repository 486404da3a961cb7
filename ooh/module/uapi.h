/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The requests of /dev/ooh and /dev/epml. Each open file is one tracker. Programs use the library,
 * which adds what the modules leave out: areas that are new or shared.
 */
#ifndef OOH_UAPI_H
#define OOH_UAPI_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* Why the ranges are not the whole story. A tracker is told the highest since it last asked. */
enum ooh_lapse {
	OOH_COMPLETE,
	OOH_LOG_RESTARTED,
	OOH_LOG_TAKEN,
	OOH_NO_SERVICE,
	OOH_OVERFLOW,
};

struct ooh_span {
	__u64 start, end;
};

struct ooh_resolution {
	/* In: no other addresses are of interest. */
	struct ooh_span within;
	/* Out: how many spans there are to take, and an `enum ooh_lapse`. */
	__u64 count, lapse;
};

/* Takes a descriptor of /proc/PID/mem, which shows that the caller may read that process. */
#define OOH_TRACK _IOW(0xb9, 0x40, __s32)
/* Empties the host's log into the account of every tracker. */
#define OOH_FETCH _IO(0xb9, 0x41)
/* Turns this tracker's account into spans, in no order, and empties it. */
#define OOH_RESOLVE _IOWR(0xb9, 0x42, struct ooh_resolution)
/* Takes an address, and copies those spans there. */
#define OOH_TAKE _IOW(0xb9, 0x43, __u64)

struct epml_start {
	/* In: a descriptor of /proc/PID/mem. */
	__s32 memory;
	/* Out: how many spans the ring has, a power of two. `mmap` of the device gives it. */
	__u32 ring_spans;
};

/* So many spans, in no order, lie in the ring from `first` and around its end. */
struct epml_harvest {
	__u64 first, count, lapse;
	/* While this stays the same and is not 0, no area of the process has changed. */
	__u64 revision;
};

#define EPML_TRACK _IOWR(0xb9, 0x48, struct epml_start)
/* Frees the spans of the last answer, fills the ring of each tracker of the process, and re-arms. */
#define EPML_COLLECT _IOR(0xb9, 0x49, struct epml_harvest)

#endif
