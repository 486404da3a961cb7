/*
 * Times the cost of a breakpoint on the last byte of a page of NOPs, which is a RET. The workloads
 * are those of Beierlieb and others' bpbench. It prints its pid and that byte's address, then
 * answers each line of input with one line.
 *
 *   WORKLOAD REPEATS   its name, what it read, and each repeat's TSC ticks
 *   rate               TSC ticks in a second
 *   frame              the page's frame, in hex, which only root can see
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096
#define NOP 0x90
#define RET 0xc3

static unsigned char *page;

/* Nothing may start before it, nor it before all that went earlier has ended. */
static inline uint64_t ticks(void)
{
	uint32_t low, high;

	asm volatile("lfence; rdtsc; lfence" : "=a"(low), "=d"(high) : : "memory");
	return (uint64_t)high << 32 | low;
}

static inline unsigned execute(unsigned char *code)
{
	((void (*)(void))code)();
	return 0;
}

static inline unsigned sum(volatile unsigned char *bytes, int count)
{
	unsigned total = 0;

	for (int i = 0; i < count; i++)
		total += bytes[i];
	return total;
}

/* Each has its own loop, so that no dispatch is timed. */
#define WORKLOAD(name, work)                                     \
	static unsigned name(uint64_t *samples, long repeats)    \
	{                                                        \
		unsigned char *const first = page;               \
		unsigned value = 0;                              \
		(void)first;                                     \
		for (long i = 0; i < repeats; i++) {             \
			uint64_t start = ticks();                \
			value = (work);                          \
			samples[i] = ticks() - start;            \
		}                                                \
		return value;                                    \
	}

WORKLOAD(timer, 0)
WORKLOAD(execute_breakpoint, execute(first + PAGE - 1))
WORKLOAD(execute_page, execute(first))
WORKLOAD(read_breakpoint, sum(first + PAGE - 1, 1))
WORKLOAD(read_page, sum(first, PAGE))

static const struct {
	const char *name;
	unsigned (*run)(uint64_t *, long);
} workloads[] = {
	{ "timer", timer },
	{ "execute-breakpoint", execute_breakpoint },
	{ "execute-page", execute_page },
	{ "read-breakpoint", read_breakpoint },
	{ "read-page", read_page },
};

static void measure(const char *name, long repeats)
{
	size_t which = 0;
	uint64_t *samples;

	while (strcmp(name, workloads[which].name))
		if (++which == sizeof(workloads) / sizeof(*workloads))
			errx(2, "no workload is called %s", name);
	if (repeats < 1 || !(samples = calloc(repeats, sizeof(*samples))))
		errx(2, "cannot repeat %s %ld times", name, repeats);
	printf("%s %u", name, workloads[which].run(samples, repeats));
	for (long i = 0; i < repeats; i++)
		printf(" %lu", samples[i]);
	printf("\n");
	free(samples);
}

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static double rate(void)
{
	/* The first call is slow, since it faults the clock's pages in. */
	double start = (seconds(), seconds());
	uint64_t first = ticks();

	usleep(500000);
	double end = seconds();
	return (ticks() - first) / (end - start);
}

static uint64_t frame(void)
{
	int file = open("/proc/self/pagemap", O_RDONLY);
	uint64_t entry;

	if (pread(file, &entry, 8, (uintptr_t)page / PAGE * 8) != 8)
		err(1, "pagemap");
	close(file);
	return entry & ((1UL << 55) - 1);
}

int main(void)
{
	char line[80], name[32];
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(sched_getcpu(), &cpus);
	if (sched_setaffinity(0, sizeof(cpus), &cpus))
		err(1, "sched_setaffinity");
	page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON, -1, 0);
	if (page == MAP_FAILED || mlock(page, PAGE))
		err(1, "cannot map and lock a page");
	memset(page, NOP, PAGE - 1);
	page[PAGE - 1] = RET;
	printf("%d %p\n", getpid(), page + PAGE - 1);
	while (!fflush(stdout) && fgets(line, sizeof(line), stdin)) {
		long repeats = 0;

		if (sscanf(line, "%31s %ld", name, &repeats) < 1)
			continue;
		if (!strcmp(name, "rate"))
			printf("%.0f\n", rate());
		else if (!strcmp(name, "frame"))
			printf("%#lx\n", frame());
		else
			measure(name, repeats);
	}
}
