/*
 * array METHOD MIB EVERY PASSES
 *
 * The array benchmark: writes one word to every EVERYth page, and collects after each pass. Prints the
 * least nanoseconds of a pass and of a collection, after one of each to warm up. The method "none"
 * tracks nothing.
 *
 * The method "reverse" prints the times of SPML's reverse mapping alone, and of reading the pagemap once.
 */
#include "fixture.h"

#include <ooh.h>
#include <stdbool.h>
#include <sys/ioctl.h>

#include "stopwatch.h"
#include "uapi.h"

static struct ooh_range range;
static long pages, every;

static void pass(void)
{
	for (long page = 0; page < pages; page += every)
		*(volatile long *)(range.start + page * PAGE) = page;
}

static void check(uint64_t bytes)
{
	if (bytes < (uint64_t)(pages + every - 1) / every * PAGE)
		errx(1, "too few pages were named");
}

static void collect(struct ooh_tracker *tracker, long times[2])
{
	struct ooh_changes *changes;
	uint64_t bytes = 0;

	times[0] = TIMED(pass());
	if (!tracker)
		return;
	times[1] = TIMED(changes = ooh_collect(tracker));
	if (!changes || changes->lapse)
		errx(1, "%s", changes ? changes->lapse : ooh_error());
	for (size_t index = 0; index < changes->count; index++)
		bytes += changes->ranges[index].end - changes->ranges[index].start;
	check(bytes);
	ooh_free_changes(changes);
}

static void reverse(long times[2])
{
	static int device, pagemap;
	static char *buffer;
	struct ooh_resolution found = { .within = { range.start, range.end } };
	uint64_t bytes = 0;

	if (!device) {
		int memory = MUST(open("/proc/self/mem", O_RDONLY));

		device = MUST(open("/dev/ooh", O_RDWR));
		pagemap = MUST(open("/proc/self/pagemap", O_RDONLY));
		buffer = map(pages / 256 + 128, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_POPULATE, -1);
		MUST(ioctl(device, OOH_TRACK, &memory) | ioctl(device, OOH_FETCH) | ioctl(device, OOH_RESOLVE, &found));
	}
	pass();
	MUST(ioctl(device, OOH_FETCH));
	times[0] = TIMED(MUST(ioctl(device, OOH_RESOLVE, &found) ?: ioctl(device, OOH_TAKE, &buffer)));
	for (struct ooh_span *span = (void *)buffer; found.count--; span++)
		bytes += span->end - span->start;
	check(bytes);
	times[1] = TIMED(MUST(pread(pagemap, buffer, pages * 8, range.start / PAGE * 8)));
}

int main(int count, char **words)
{
	struct ooh_tracker *tracker = NULL;
	long least[2] = { 0, 0 };
	bool is_reverse;
	char *area;

	if (count != 5)
		errx(2, "usage: array METHOD MIB EVERY PASSES");
	is_reverse = !strcmp(words[1], "reverse");
	pages = atol(words[2]) * 256;
	every = atol(words[3]);
	area = map(pages, PROT_READ | PROT_WRITE, MAP_PRIVATE, -1);
	range = (struct ooh_range){ (uint64_t)area, (uint64_t)area + pages * PAGE };
	MUST(madvise(area, pages * PAGE, MADV_NOHUGEPAGE) | madvise(area, pages * PAGE, MADV_POPULATE_WRITE));
	if (!is_reverse && strcmp(words[1], "none") && !(tracker = ooh_start(0, words[1], &range, 1, 0)))
		errx(1, "%s", ooh_error());
	for (int round = 0; round <= atoi(words[4]); round++) {
		long times[2] = { 0, 0 };

		is_reverse ? reverse(times) : collect(tracker, times);
		for (int index = 0; index < 2; index++)
			if (round < 2 || times[index] < least[index])
				least[index] = times[index];
	}
	printf("%ld %ld\n", least[0], least[1]);
}
