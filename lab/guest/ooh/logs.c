/*
 * logs SCENE [NUMBER]
 *
 * Takes EPML's logs and rings to their ends, and prints what libooh answers.
 */
#include "fixture.h"

#include <linux/userfaultfd.h>
#include <ooh.h>
#include <sched.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define CHILDREN 40

static long number;

static struct ooh_tracker *start(pid_t pid)
{
	struct ooh_tracker *tracker = ooh_start(pid, "epml", NULL, 0, 0);

	if (!tracker)
		errx(1, "%s", ooh_error());
	return tracker;
}

static char *filled(long pages)
{
	char *area = map(pages, READ_WRITE, MAP_PRIVATE, -1);

	MUST(madvise(area, pages * PAGE, MADV_NOHUGEPAGE) | madvise(area, pages * PAGE, MADV_POPULATE_WRITE));
	return area;
}

/* Of the first so many pages, every second one should be named, from `first` on. */
static void judge(struct ooh_tracker *tracker, const char *area, long first, long pages)
{
	struct ooh_changes *changes = ooh_collect(tracker);
	long missed = 0, excess = 0;

	if (!changes)
		errx(1, "%s", ooh_error());
	for (long page = 0; page < pages; page++) {
		int is_named = ooh_changed(changes, (uint64_t)area + page * PAGE);

		missed += page % 2 == first && !is_named;
		excess += page % 2 != first && is_named;
	}
	printf("%ld missed, %ld in excess, %s\n", missed, excess, changes->lapse ?: "complete");
	ooh_free_changes(changes);
}

static void write_half(char *area, long first, long pages)
{
	for (long page = first; page < pages; page += 2)
		++*(volatile char *)(area + page * PAGE);
}

/* Writes to so many pages, and then to two of the others. It does all that twice. */
static void fills(void)
{
	char *area = filled(2 * number);
	struct ooh_tracker *tracker = start(0);

	for (int round = 0; round < 4; round++) {
		write_half(area, round % 2, round % 2 ? 4 : 2 * number);
		judge(tracker, area, round % 2, round % 2 ? 4 : 2 * number);
	}
}

/* A second tracker collects while this one holds spans, so this one's ring never starts afresh. */
static void wraps(void)
{
	char *area = filled(2 * number);
	struct ooh_tracker *tracker = start(0);
	int orders[2], answers[2];
	char byte;

	MUST(pipe(orders) | pipe(answers));
	if (!MUST(fork())) {
		close(orders[1]);
		tracker = start(getppid());
		for (; write(answers[1], "", 1) == 1 && read(orders[0], &byte, 1) == 1;)
			ooh_free_changes(ooh_collect(tracker));
		_exit(0);
	}
	MUST(read(answers[0], &byte, 1));
	/* After the fork, each first write is a fault and a move. */
	write_half(area, 0, 2 * number);
	write_half(area, 1, 2 * number);
	ooh_free_changes(ooh_collect(tracker));
	for (int round = 0; round < 12; round++) {
		write_half(area, round % 2, 2 * number);
		MUST(write(orders[1], "", 1) | read(answers[0], &byte, 1));
		judge(tracker, area, round % 2, 2 * number);
	}
}

/* Writes the same pages on each vCPU in turn, and collects on the next one. */
static void wanders(void)
{
	char *area = filled(128);
	struct ooh_tracker *tracker = start(0);

	for (int round = 0; round < 4; round++) {
		cpu_set_t one = { { 1UL << round % number } };

		write_half(area, 0, 128);
		MUST(sched_setaffinity(0, sizeof(one), &one));
		judge(tracker, area, 0, 128);
	}
}

/* Linux fills a page for a handler of userfaultfd, which then lets go of the area. */
static void is_filled(void)
{
	char *area = map(2, READ_WRITE, MAP_PRIVATE, -1), *source = filled(1);
	int handler = MUST(syscall(SYS_userfaultfd, 0));
	struct uffdio_api api = { .api = UFFD_API };
	struct uffdio_register missing = { { (uint64_t)area, PAGE }, UFFDIO_REGISTER_MODE_MISSING, 0 };
	struct uffdio_copy copy = { (uint64_t)area, (uint64_t)source, PAGE, 0, 0 };
	struct ooh_tracker *tracker;

	*source = 1;
	MUST(ioctl(handler, UFFDIO_API, &api) | ioctl(handler, UFFDIO_REGISTER, &missing));
	tracker = start(0);
	MUST(ioctl(handler, UFFDIO_COPY, &copy) | close(handler));
	judge(tracker, area, 0, 2);
}

/* The kernel writes for another process, by turns to two places, more often than a list could hold. */
static void takes_turns(void)
{
	char *area = filled(4);
	struct ooh_tracker *tracker = start(0);

	for (long turn = 0; turn < 17000; turn++) {
		struct iovec from = { &turn, sizeof(turn) }, to = { area + turn % 2 * 2 * PAGE, sizeof(turn) };

		MUST(process_vm_writev(getpid(), &from, 1, &to, 1, 0));
	}
	judge(tracker, area, 0, 4);
}

/* With the pages that each vCPU keeps at hand, and after the caches have given back what they can. */
static long free_kib(void)
{
	long kib = 0, pages;
	char line[200];
	FILE *zones;

	MUST(system("echo 3 >/proc/sys/vm/drop_caches; echo 1 >/proc/sys/vm/stat_refresh"));
	zones = fopen("/proc/zoneinfo", "r");
	while (fgets(line, sizeof(line), zones))
		if (sscanf(line, " pages free %ld", &pages) == 1 || sscanf(line, " count: %ld", &pages) == 1)
			kib += pages * PAGE / 1024;
	fclose(zones);
	return kib;
}

static void end_all(const pid_t *children)
{
	for (int index = 0; index < CHILDREN; index++)
		MUST(kill(children[index], SIGKILL) | waitpid(children[index], NULL, 0));
}

/* Prints the KiB that are in use for each of many processes: while they run, and after each way to end. */
static void is_killed(void)
{
	struct ooh_tracker *trackers[CHILDREN];
	pid_t children[CHILDREN];
	long before = free_kib();
	int ready[2];
	char byte;

	MUST(pipe(ready));
	for (int index = 0; index < CHILDREN; index++) {
		if (!(children[index] = MUST(fork())))
			rest();
		trackers[index] = start(children[index]);
	}
	printf("%ld ", (before - free_kib()) / CHILDREN);
	end_all(children);
	printf("%ld ", (before - free_kib()) / CHILDREN);
	for (int index = 0; index < CHILDREN; index++)
		ooh_stop(trackers[index]);
	printf("%ld ", (before - free_kib()) / CHILDREN);
	fflush(stdout);
	/* Half track themselves, and the others this process. */
	for (int index = 0; index < CHILDREN; index++) {
		if (!(children[index] = MUST(fork()))) {
			start(index % 2 ? getppid() : 0);
			MUST(write(ready[1], "", 1));
			rest();
		}
		MUST(read(ready[0], &byte, 1));
	}
	end_all(children);
	printf("%ld\n", (before - free_kib()) / CHILDREN);
}

#define SCENE(name) { #name, name }

int main(int count, char **words)
{
	static const struct {
		const char *name;
		void (*play)(void);
	} scenes[] = { SCENE(fills), SCENE(wraps), SCENE(wanders), SCENE(is_filled), SCENE(is_killed),
		       SCENE(takes_turns) };

	number = count > 2 ? atol(words[2]) : 0;
	for (size_t index = 0; count > 1 && index < sizeof(scenes) / sizeof(*scenes); index++)
		if (!strcmp(words[1], scenes[index].name))
			return scenes[index].play(), 0;
	errx(2, "no such scene");
}
