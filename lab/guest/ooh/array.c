/*
 * array MIB METHOD EVERY PASSES [METHOD EVERY PASSES]...
 *
 * The array benchmark: writes one word to every EVERYth page, and collects after each pass. The method
 * "none" tracks nothing.
 *
 * Prints a line for each method, with the least nanoseconds of a pass and of a collection. For SPML, those
 * of its reverse mapping alone and of reading the array's pagemap once follow, and otherwise two zeros.
 */
#include "fixture.h"

#include <ooh.h>
#include <stdbool.h>
#include <sys/ioctl.h>

#include "stopwatch.h"
#include "uapi.h"

static struct ooh_range range;
static long pages, every;
static char *buffer;

static void pass(void)
{
	for (long page = 0; page < pages; page += every)
		*(volatile long *)(range.start + page * PAGE) = page;
}

static void check(const struct ooh_range *ranges, size_t count)
{
	long bytes = 0;

	while (count--)
		bytes += ranges[count].end - ranges[count].start;
	if (bytes < (pages + every - 1) / every * PAGE)
		errx(1, "too few pages were named");
}

static long collect(struct ooh_tracker *tracker)
{
	struct ooh_changes *changes;
	long time = TIMED(changes = ooh_collect(tracker));

	if (!changes || changes->lapse)
		errx(1, "%s", changes ? changes->lapse : ooh_error());
	check(changes->ranges, changes->count);
	ooh_free_changes(changes);
	return time;
}

/* A second tracker of the module's, which gets the frames that the first has fetched. */
static int open_module(void)
{
	int device = MUST(open("/dev/ooh", O_RDWR)), memory = MUST(open("/proc/self/mem", O_RDONLY));

	MUST(ioctl(device, OOH_TRACK, &memory) | close(memory));
	return device;
}

static long reverse(int device)
{
	struct ooh_resolution found = { .within = { range.start, range.end } };
	long time = TIMED(MUST(ioctl(device, OOH_RESOLVE, &found) ?: ioctl(device, OOH_TAKE, &buffer)));

	check((void *)buffer, found.count);
	return time;
}

/* The first read pays for what Xen's emptying of the log has undone, so it is not counted. */
static long read_pagemap(void)
{
	int pagemap = MUST(open("/proc/self/pagemap", O_RDONLY));
	long time = 0;

	for (int round = 0; round < 2; round++)
		time = TIMED(MUST(pread(pagemap, buffer, pages * 8, range.start / PAGE * 8)));
	close(pagemap);
	return time;
}

static void measure(const char *method, int passes)
{
	static bool is_split;
	bool is_spml = !strcmp(method, "spml");
	struct ooh_tracker *tracker = NULL;
	long least[4] = { 0 };
	int device;

	if (strcmp(method, "none") && !(tracker = ooh_start(0, method, &range, 1, 0)))
		errx(1, "%s", ooh_error());
	/* The first writes under the log split Xen's large pages. */
	if (is_spml && !is_split) {
		for (long page = 0; page < pages; page += 256)
			*(volatile long *)(range.start + page * PAGE) = page;
		ooh_free_changes(ooh_collect(tracker));
		is_split = true;
	}
	device = is_spml ? open_module() : -1;
	for (int round = 0; round < passes; round++) {
		long times[4] = { TIMED(pass()) };

		times[1] = tracker ? collect(tracker) : 0;
		times[2] = is_spml ? reverse(device) : 0;
		times[3] = is_spml && round == passes - 1 ? read_pagemap() : 0;
		for (int index = 0; index < 4; index++)
			if (!least[index] || times[index] < least[index])
				least[index] = times[index];
	}
	close(device);
	ooh_stop(tracker);
	printf("%ld %ld %ld %ld\n", least[0], least[1], least[2], least[3]);
}

int main(int count, char **words)
{
	char *area;

	if (count < 5 || count % 3 != 2)
		errx(2, "usage: array MIB METHOD EVERY PASSES [METHOD EVERY PASSES]...");
	pages = atol(words[1]) * 256;
	area = map(pages, PROT_READ | PROT_WRITE, MAP_PRIVATE, -1);
	range = (struct ooh_range){ (uint64_t)area, (uint64_t)area + pages * PAGE };
	MUST(madvise(area, pages * PAGE, MADV_NOHUGEPAGE) | madvise(area, pages * PAGE, MADV_POPULATE_WRITE));
	buffer = map(pages / 256 + 128, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_POPULATE, -1);
	for (int index = 2; index < count; index += 3) {
		every = atol(words[index + 1]);
		measure(words[index], atoi(words[index + 2]));
	}
}
