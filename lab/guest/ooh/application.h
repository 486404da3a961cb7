/*
 * The frame of a measured application, which defines `run`. That takes three sizes, returns a checksum,
 * and calls `milestone` after each third of its work.
 *
 * Built with COLLECTED, it allocates from Boehm's collector, and the variable COLLECTOR says how that
 * runs: "full", "own" for its own write barrier, "ooh", or "direct" for full collections with the calls
 * that "ooh" allocates by. It prints the checksum, the nanoseconds of the whole run, of the collector and
 * of its asking libooh, and the number of collections. With START_AT, it waits for that second of the wall
 * clock and counts from there.
 *
 * Built without, it prints a line at each milestone and waits for one, so that a checkpoint can be taken.
 */
#include "fixture.h"

#include <pthread.h>
#include <stdint.h>

#include "stopwatch.h"

static uint64_t run(const char *kind, const long sizes[3]);

static inline uint64_t draw(uint64_t *seed)
{
	*seed = *seed * 6364136223846793005UL + 1442695040888963407UL;
	return *seed >> 24;
}

static inline void *granted(void *memory)
{
	if (!memory)
		errx(1, "out of memory");
	return memory;
}

#ifdef COLLECTED
#define GC_THREADS
#include <gc.h>
#include <gc/gc_inline.h>
#include <ooh-gc.h>

/* On libooh the collector keeps no free lists for each thread, and the direct call goes past them. */
static int is_direct;

#define allocate(size) granted(is_direct ? GC_malloc_kind_global(size, GC_I_NORMAL) : GC_MALLOC(size))
/* For what holds no pointer. It is not cleared. */
#define allocate_plain(size) granted(is_direct ? GC_malloc_kind_global(size, GC_I_PTRFREE) : GC_MALLOC_ATOMIC(size))
#define release(object) ((void)(object))
#define milestone()

static long collector_time, tracker_time, collections;

static void time_the_tracker(GC_EventType event)
{
	long time = TIMED(ooh_gc_on_event(event));

	tracker_time += event == GC_EVENT_MARK_START ? time : 0;
}

static void on_event(GC_EventType event)
{
	if (event == GC_EVENT_PRE_STOP_WORLD)
		collector_time -= nanoseconds(CLOCK_MONOTONIC);
	if (event == GC_EVENT_RECLAIM_END)
		collector_time += nanoseconds(CLOCK_MONOTONIC), collections++;
}

static void prepare(void)
{
	const char *collector = getenv("COLLECTOR") ?: "full";

	GC_INIT();
	GC_set_time_limit(GC_TIME_UNLIMITED);
	GC_set_on_collection_event(on_event);
	if (!strcmp(collector, "own"))
		GC_enable_incremental();
	if (!strcmp(collector, "ooh") && !ooh_gc_enable())
		errx(1, "%s", ooh_error());
	if (!strcmp(collector, "ooh"))
		GC_set_on_collection_event(time_the_tracker);
	is_direct = !strcmp(collector, "ooh") || !strcmp(collector, "direct");
	if (!GC_is_incremental_mode() != (!strcmp(collector, "full") || !strcmp(collector, "direct")))
		errx(1, "the collector does not run as %s", collector);
	collector_time = collections = 0;
}
#else
#define allocate(size) granted(calloc(1, size))
#define allocate_plain(size) granted(malloc(size))
#define release(object) free(object)
#define prepare()

static const long collector_time, tracker_time, collections;

static void milestone(void)
{
	char byte;

	MUST(write(1, "\n", 1));
	MUST(read(0, &byte, 1));
}
#endif

/* Runs a job on so many threads, each of which gets its number. */
static inline void in_parallel(long count, void *(*job)(void *))
{
	pthread_t threads[count];

	for (long number = 0; number < count; number++)
		if (pthread_create(&threads[number], NULL, job, (void *)number))
			errx(1, "cannot start a thread");
	for (long number = 0; number < count; number++)
		pthread_join(threads[number], NULL);
}

int main(int count, char **words)
{
	struct timespec start = { atol(getenv("START_AT") ?: "0"), 0 };
	long sizes[3] = { 0, 0, 0 }, began;
	uint64_t checksum;

	if (count < 3 || count > 5)
		errx(2, "give a kind, and one to three sizes");
	for (int index = 2; index < count; index++)
		sizes[index - 2] = atol(words[index]);
	prepare();
	began = start.tv_sec ? start.tv_sec * 1000000000L : nanoseconds(CLOCK_REALTIME);
	if (start.tv_sec && nanoseconds(CLOCK_REALTIME) > began)
		errx(1, "START_AT has passed");
	clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &start, NULL);
	checksum = run(words[1], sizes);
	printf("%lu %ld %ld %ld %ld\n", checksum, nanoseconds(CLOCK_REALTIME) - began, collector_time, tracker_time,
	       collections);
}
