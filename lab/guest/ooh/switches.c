/*
 * switches METHOD
 *
 * Writes pages, switches to another process and back, and collects, many times. It then spins until a
 * fixed time is up, so that the clock causes as many exits under each method. The method "none" tracks
 * nothing.
 *
 * Prints the address of the CPUID that marks the start and the end in a trace of exits, and the least
 * nanoseconds of one switch away and back.
 */
#include "fixture.h"

#include <limits.h>
#include <ooh.h>
#include <sys/param.h>

#include "stopwatch.h"

#define PAGES 256
#define ROUNDS 20
#define SWITCHES 50
#define DURATION 2000000000L

static __attribute__((noipa)) long mark(void)
{
	long address, leaf = 0;

	asm volatile("lea 1f(%%rip), %0; 1: cpuid" : "=&r"(address), "+a"(leaf) : : "rbx", "rcx", "rdx", "memory");
	return address;
}

static void collect(struct ooh_tracker *tracker, const char *area)
{
	struct ooh_changes *changes = ooh_collect(tracker);

	if (!changes || changes->lapse || !ooh_changed(changes, (uint64_t)area))
		errx(1, "%s", !changes ? ooh_error() : changes->lapse ?: "a page was missed");
	ooh_free_changes(changes);
}

int main(int count, char **words)
{
	char *area = map(PAGES, PROT_READ | PROT_WRITE, MAP_PRIVATE, -1), byte = 0;
	struct ooh_tracker *tracker = NULL;
	long least = LONG_MAX, end = 0;
	int there[2], back[2];

	if (count != 2)
		errx(2, "usage: switches METHOD");
	MUST(pipe(there) | pipe(back));
	if (!MUST(fork())) {
		for (close(there[1]); read(there[0], &byte, 1) == 1;)
			MUST(write(back[1], &byte, 1));
		return 0;
	}
	if (strcmp(words[1], "none") && !(tracker = ooh_start(0, words[1], NULL, 0, OOH_HELD)))
		errx(1, "%s", ooh_error());
	/* The first round is part of the set-up. */
	for (int round = 0; round <= ROUNDS; round++) {
		if (round == 1)
			mark(), end = nanoseconds(CLOCK_MONOTONIC) + DURATION;
		for (long page = 0; page < PAGES; page++)
			++*(volatile char *)(area + page * PAGE);
		for (int turn = 0; turn < SWITCHES; turn++) {
			long time = TIMED(MUST(write(there[1], &byte, 1)); MUST(read(back[0], &byte, 1)));

			least = MIN(least, time);
		}
		if (tracker)
			collect(tracker, area);
	}
	if (nanoseconds(CLOCK_MONOTONIC) > end)
		errx(1, "the work took too long");
	while (nanoseconds(CLOCK_MONOTONIC) < end)
		for (volatile int idle = 0; idle < 2000; idle++)
			;
	printf("%ld %ld\n", mark(), least);
}
