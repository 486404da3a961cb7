/*
 * edges SCENE METHOD
 *
 * Puts libooh in one odd situation, and prints what it answers.
 */
#include "fixture.h"

#include <errno.h>
#include <grp.h>
#include <linux/io_uring.h>
#include <ooh.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

#include "uapi.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define NOBODY 65534
#define COLLAPSE 25

static const char *method;

static void say_failure(void)
{
	printf("%s: %s\n", strerrorname_np(errno), ooh_error());
}

static struct ooh_tracker *start(pid_t pid)
{
	struct ooh_tracker *tracker = ooh_start(pid, method, NULL, 0, 0);

	if (!tracker) {
		say_failure();
		exit(0);
	}
	return tracker;
}

/* With an address, it says whether that is named. */
static void collect(struct ooh_tracker *tracker, void *address)
{
	struct ooh_changes *changes = ooh_collect(tracker);

	if (!changes)
		return say_failure();
	if (address)
		printf("%s, ", ooh_changed(changes, (uint64_t)address) ? "named" : "clean");
	puts(changes->lapse ?: "complete");
	ooh_free_changes(changes);
}

/* A child that does something at each SIGUSR1. */
static pid_t child_that(void (*act)(int))
{
	pid_t child;

	signal(SIGUSR1, act);
	if ((child = MUST(fork())))
		return child;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	rest();
}

static void exits(void)
{
	pid_t child = child_that(_exit);
	struct ooh_tracker *tracker = start(child);
	siginfo_t status;

	kill(child, SIGUSR1);
	MUST(waitid(P_PID, child, &status, WEXITED | WNOWAIT));
	collect(tracker, NULL);
	MUST(waitid(P_PID, child, &status, WEXITED));
	collect(tracker, NULL);
	printf("status %d\n", status.si_status);
}

static void run_sleep(int signal)
{
	execl("/bin/sh", "sh", "-c", "echo >&9; read -r _ <&8", NULL);
	_exit(signal);
}

static void execs(void)
{
	int ready[2], never[2];
	struct ooh_tracker *tracker;
	pid_t child;
	char byte;

	MUST(pipe(ready) | pipe2(never, O_CLOEXEC));
	MUST(dup2(ready[1], 9) | dup2(never[0], 8));
	child = child_that(run_sleep);
	tracker = start(child);
	kill(child, SIGUSR1);
	MUST(read(ready[0], &byte, 1));
	collect(tracker, NULL);
	collect(start(child), NULL);
}

static void forks(void)
{
	volatile char *page = map(8, READ_WRITE, MAP_PRIVATE, -1);
	struct ooh_tracker *tracker;

	*page = 1;
	tracker = start(0);
	if (!MUST(fork())) {
		collect(tracker, NULL);
		ooh_stop(tracker);
		tracker = start(0);
		*page = 2;
		collect(tracker, (void *)page);
		exit(0);
	}
	wait(NULL);
	*page = 3;
	collect(tracker, (void *)page);
	collect(tracker, (void *)page);
	/* A child that has yet to close the tracker's descriptors must not keep pages protected. */
	if (!MUST(syscall(SYS_fork))) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		rest();
	}
	ooh_stop(tracker);
	*page = 4;
	collect(start(0), (void *)page);
}

/* Linux ends the registration of the whole area when a piece rejoins it. */
static void rejoins(void)
{
	char *area = map(32, READ_WRITE, MAP_PRIVATE, -1), *away = map(8, PROT_NONE, MAP_PRIVATE, -1);
	struct ooh_tracker *tracker;

	memset(area, 1, 32 * PAGE);
	tracker = start(0);
	MUST(mremap(area + 8 * PAGE, 8 * PAGE, 8 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, away));
	collect(tracker, away);
	MUST(mremap(away, 8 * PAGE, 8 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, area + 8 * PAGE));
	for (int round = 0; round < 2; round++) {
		++*(volatile char *)area;
		collect(tracker, area);
	}
}

static void grows(void)
{
	char *area = map(32, READ_WRITE, MAP_PRIVATE, -1);
	struct ooh_range part = { (uint64_t)area + PAGE, (uint64_t)area + 2 * PAGE };

	puts(ooh_start(0, method, &part, 1, 0) && mremap(area, 32 * PAGE, 64 * PAGE, MREMAP_MAYMOVE) != MAP_FAILED ?
		     "grown" : strerrorname_np(errno));
}

/* The kernel reads into a buffer of io_uring's through a mapping of its own. */
static void read_through_a_pin(void *page, bool is_pinned_first)
{
	struct iovec buffer = { page, PAGE };
	struct io_uring_params ring = { 0 };
	int uring = MUST(syscall(SYS_io_uring_setup, 1, &ring));
	struct io_uring_sqe *request = MUST(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, uring, IORING_OFF_SQES));
	char *queue = MUST(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, uring, IORING_OFF_SQ_RING));
	struct ooh_tracker *tracker = is_pinned_first ? NULL : start(0);

	MUST(syscall(SYS_io_uring_register, uring, IORING_REGISTER_BUFFERS, &buffer, 1));
	tracker = tracker ?: start(0);
	ooh_free_changes(ooh_collect(tracker));
	*request = (struct io_uring_sqe){ .opcode = IORING_OP_READ_FIXED, .fd = MUST(open("/init", O_RDONLY)),
					  .addr = (uint64_t)buffer.iov_base, .len = 2 };
	++*(unsigned *)(queue + ring.sq_off.tail);
	MUST(syscall(SYS_io_uring_enter, uring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0));
	printf("%s ", (char *)buffer.iov_base);
	collect(tracker, buffer.iov_base);
}

static void pins(void)
{
	read_through_a_pin(map(8, READ_WRITE, MAP_PRIVATE, -1), false);
}

static void was_pinned(void)
{
	read_through_a_pin(map(8, READ_WRITE, MAP_PRIVATE, -1), true);
}

static void pins_a_huge_page(void)
{
	char *block = (char *)(((uintptr_t)map(1024, READ_WRITE, MAP_PRIVATE, -1) | (512 * PAGE - 1)) + 1);

	*block = 1;
	MUST(madvise(block, 512 * PAGE, COLLAPSE));
	read_through_a_pin(block, false);
}

/* A start may fail, but must not harm the child. */
static void start_often(pid_t child)
{
	int status;

	for (int round = 0; round < 60; round++)
		ooh_stop(ooh_start(child, method, NULL, 0, 0));
	kill(child, SIGTERM);
	MUST(waitpid(child, &status, 0));
	printf("status %d\n", status);
}

static void execs_for_ever(void)
{
	MUST(execl("/proc/self/exe", "edges", "execs_for_ever", NULL));
}

static void meets_execs(void)
{
	pid_t child = MUST(fork());

	if (!child)
		execs_for_ever();
	start_often(child);
}

static void *reuse_a_descriptor(void *unused)
{
	for (;; usleep(20))
		if (dup2(1, 3) < 0 || (usleep(20), close(3)))
			_exit(1);
	return unused;
}

static volatile sig_atomic_t signals;

static void count_signal(int signal)
{
	signals += signal == SIGUSR1;
}

/* Each signal must arrive, and the mask must stay. */
static void meets_threads_and_signals(void)
{
	pid_t child = MUST(fork());
	pthread_t thread;

	if (child)
		return start_often(child);
	closefrom(3);
	pthread_create(&thread, NULL, reuse_a_descriptor, NULL);
	signal(SIGUSR1, count_signal);
	for (int sent = 1; !raise(SIGUSR1) && signals == sent; sent++)
		;
	_exit(2);
}

static void has_a_foreign_proc(void)
{
	MUST(unshare(CLONE_NEWPID));
	if (!MUST(fork()))
		collect(start(0), NULL), exit(0);
	wait(NULL);
}

/* Goes past the library, to the device of the method's module. */
static int ask_to_track(int memory)
{
	bool is_epml = method && !strcmp(method, "epml");
	int device = open(is_epml ? "/dev/epml" : "/dev/ooh", O_RDWR);
	struct epml_start start = { .memory = memory };

	return device < 0 ? -1 : is_epml ? ioctl(device, EPML_TRACK, &start) : ioctl(device, OOH_TRACK, &memory);
}

static void crowds(void)
{
	int memory = MUST(open("/proc/self/mem", O_RDONLY)), count = 0;

	while (!ask_to_track(memory))
		count++;
	printf("%d, then %s\n", count, strerrorname_np(errno));
}

static int folder(int number)
{
	char path[40];

	sprintf(path, "/tmp/marks-%d-%d", getpid(), number);
	mkdir(path, 0700);
	return MUST(open(path, O_RDONLY));
}

static void checkpoint(pid_t pid, int parent, int own, bool is_told)
{
	struct ooh_changes *changes = ooh_checkpoint(pid, parent ? folder(parent) : -1, folder(own));

	if (!changes)
		say_failure();
	else if (is_told)
		printf("%s, %s\n", ooh_changed(changes, 0) ? "all" : "some", changes->lapse ?: "complete");
}

static void loses_marks(void)
{
	pid_t child = child_that(SIG_IGN);
	char forget[40];

	MUST(ooh_prepare(child));
	checkpoint(child, 0, 1, true);
	for (int own = 2; own <= 18; own++)
		checkpoint(child, 1, own, own >= 17);
	checkpoint(child, 99, 19, true);
	sprintf(forget, "exoscope-ooh forget %d", child);
	MUST(system(forget));
	checkpoint(child, 19, 20, true);
	checkpoint(child, 20, 21, true);
}

static void competes(void)
{
	pid_t child = child_that(SIG_IGN);

	start(child);
	if (!MUST(fork()))
		collect(start(child), NULL), exit(0);
	wait(NULL);
}

static void is_debugged(void)
{
	pid_t child = child_that(SIG_IGN);
	struct ooh_tracker *tracker = start(child);
	int ready[2];
	char byte;

	MUST(pipe(ready));
	if (!MUST(fork())) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		MUST(ptrace(PTRACE_SEIZE, child, 0, 0) | write(ready[1], "", 1));
		rest();
	}
	MUST(read(ready[0], &byte, 1));
	collect(tracker, NULL);
}

static void become_nobody(void)
{
	MUST(setgroups(0, NULL) | setgid(NOBODY) | setuid(NOBODY) | prctl(PR_SET_DUMPABLE, 1));
}

static void pries(void)
{
	become_nobody();
	collect(start(1), NULL);
}

/* Tries files that anybody may open. */
static void pries_at_the_device(void)
{
	static const char *const files[] = { "/proc/1/mem", "/proc/1/status", "/proc/self/maps", "/proc/self/mem" };

	become_nobody();
	for (int index = 0; index < 5; index++) {
		int file = index < 4 ? open(files[index], O_RDONLY) : MUST(open(files[0], O_PATH));

		puts(ask_to_track(file) ? strerrorname_np(errno) : "tracks");
	}
}

static void is_unprivileged(void)
{
	volatile char *page = map(8, READ_WRITE, MAP_PRIVATE, -1);
	struct ooh_tracker *own, *other;

	become_nobody();
	*page = 1;
	own = start(0);
	other = start(child_that(SIG_IGN));
	*page = 2;
	collect(own, (void *)page);
	collect(other, (void *)page);
}

static void overflows(void)
{
	const long pages = 40000;
	char *area = map(pages, READ_WRITE, MAP_PRIVATE | MAP_NORESERVE, -1);
	struct ooh_tracker *tracker;

	MUST(madvise(area, pages * PAGE, MADV_NOHUGEPAGE));
	area[(pages - 2) * PAGE] = 1;
	tracker = start(0);
	for (long page = 0; page < pages; page += 2)
		MUST(madvise(area + page * PAGE, PAGE, MADV_DONTNEED));
	collect(tracker, area + (pages - 2) * PAGE);
	collect(tracker, area + (pages - 2) * PAGE);
}

static void is_vast(void)
{
	volatile char *area = map(1L << 31, READ_WRITE, MAP_PRIVATE | MAP_NORESERVE, -1);
	struct ooh_tracker *tracker = start(0);

	area[1L << 42] = 1;
	collect(tracker, (void *)&area[1L << 42]);
}

/* Prints how many milliseconds fifty fetches take. */
static void floods(void)
{
	int device = MUST(open("/dev/ooh", O_RDWR)), memory = MUST(open("/proc/self/mem", O_RDONLY));
	struct timespec from, to;

	MUST(ioctl(device, OOH_TRACK, &memory));
	clock_gettime(CLOCK_MONOTONIC, &from);
	for (int fetch = 0; fetch < 50; fetch++)
		MUST(ioctl(device, OOH_FETCH));
	clock_gettime(CLOCK_MONOTONIC, &to);
	printf("%ld\n", (to.tv_sec - from.tv_sec) * 1000 + (to.tv_nsec - from.tv_nsec) / 1000000);
}

static void has_bad_arguments(void)
{
	const struct ooh_range backwards = { 2 * PAGE, PAGE };

	(void)(ooh_start(-1, method, NULL, 0, 0) || (say_failure(), 0));
	(void)(ooh_start(0x3fffffff, method, NULL, 0, 0) || (say_failure(), 0));
	(void)(ooh_start(0, "pml\033", NULL, 0, 0) || (say_failure(), 0));
	(void)(ooh_start(0, method, NULL, 1, 0) || (say_failure(), 0));
	(void)(ooh_start(0, method, &backwards, 1, 0) || (say_failure(), 0));
	(void)(ooh_start(0, method, NULL, 0, 6) || (say_failure(), 0));
	collect(NULL, NULL);
}

#define SCENE(name) { #name, name }

int main(int count, char **words)
{
	static const struct {
		const char *name;
		void (*play)(void);
	} scenes[] = {
		SCENE(exits), SCENE(execs), SCENE(forks), SCENE(competes), SCENE(is_debugged), SCENE(pries),
		SCENE(pries_at_the_device), SCENE(is_unprivileged), SCENE(overflows), SCENE(is_vast),
		SCENE(floods), SCENE(rejoins), SCENE(grows), SCENE(pins), SCENE(crowds), SCENE(loses_marks),
		SCENE(has_bad_arguments), SCENE(pins_a_huge_page), SCENE(execs_for_ever), SCENE(meets_execs),
		SCENE(meets_threads_and_signals), SCENE(has_a_foreign_proc), SCENE(was_pinned),
	};

	setlinebuf(stdout);
	method = count > 2 ? words[2] : NULL;
	for (size_t index = 0; count > 1 && index < sizeof(scenes) / sizeof(*scenes); index++)
		if (!strcmp(words[1], scenes[index].name))
			return scenes[index].play(), 0;
	errx(2, "no such scene");
}
