/*
 * Leaves the marks that the checks of user space look for, or what only looks like them, and then
 * sleeps. No byte that it puts in memory is ever run, and no byte is sent to a shell.
 */
#include "fixture.h"

#include <pthread.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#define RX (PROT_READ | PROT_EXEC)
#define RW (PROT_READ | PROT_WRITE)
#define RWX (RW | PROT_EXEC)
#define BREAKPOINT 0xcc

static int own_file(void)
{
	return MUST(open("/proc/self/exe", O_RDONLY | O_CLOEXEC));
}

static int own_copy(const char *name)
{
	int copy = MUST(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING)), file = own_file();

	while (MUST(sendfile(copy, file, NULL, 1 << 20)))
		;
	return copy;
}

static _Noreturn void run_from_memory(const char *name, int seals, char *mode)
{
	char *arguments[] = { "marks", "again", mode, NULL }, path[32];
	int copy = own_copy(name);

	MUST(fcntl(copy, F_ADD_SEALS, seals));
	/* fexecve fails on Debian 11's kernel. */
	snprintf(path, sizeof(path), "/proc/self/fd/%d", copy);
	execv(path, arguments);
	err(1, "execv");
}

static void *outlive(void *first)
{
	pthread_join((pthread_t)first, NULL);
	announce(NULL);
	rest();
}

/* Leaves a process whose first thread has ended. */
static _Noreturn void behead(void)
{
	pthread_t thread;

	if (pthread_create(&thread, NULL, outlive, (void *)pthread_self()))
		errx(1, "pthread_create");
	pthread_exit(NULL);
}

/* This program's first three pages, in a region whose fourth is never touched. */
static char *image(void)
{
	char *region = map(4, RWX, MAP_PRIVATE, -1);

	MUST(read(own_file(), region, 3 * PAGE));
	return region;
}

/* The same as a loader leaves them: a header that can only be read, and then code. */
static char *segments(void)
{
	char *region = image();

	MUST(mprotect(region, PAGE, PROT_READ));
	MUST(mprotect(region + PAGE, 3 * PAGE, RX));
	return region + PAGE;
}

/* Writes to a process's memory from outside, as a debugger sets a breakpoint. */
static void force(const char *pid, const char *address)
{
	MUST(ptrace(PTRACE_ATTACH, atoi(pid), NULL, NULL));
	MUST(waitpid(atoi(pid), NULL, 0));
	MUST(ptrace(PTRACE_POKETEXT, atoi(pid), strtoul(address, NULL, 16), (long)BREAKPOINT));
	MUST(ptrace(PTRACE_DETACH, atoi(pid), NULL, NULL));
}

/* Writes a count to a process that sleeps, without waking it, until it ends. */
static void scribble(const char *pid, const char *address)
{
	long count = 0;
	struct iovec from = { &count, sizeof(count) };
	struct iovec to = { (void *)strtoul(address, NULL, 16), sizeof(count) };

	announce(NULL);
	for (; process_vm_writev(atoi(pid), &from, 1, &to, 1, 0) > 0; count++)
		usleep(300000);
}

/* Sends the anonymous pages of a process to swap, without waking it. */
static void page_out(const char *pid)
{
	int process = MUST(syscall(SYS_pidfd_open, atoi(pid), 0));
	unsigned long start, end, inode;
	char path[32];
	FILE *maps;

	snprintf(path, sizeof(path), "/proc/%s/maps", pid);
	if (!(maps = fopen(path, "r")))
		err(1, "%s", path);
	while (fscanf(maps, "%lx-%lx %*s %*s %*s %lu%*[^\n]", &start, &end, &inode) == 3) {
		struct iovec region = { (void *)start, end - start };

		/* The kernel's own regions refuse. */
		if (!inode)
			syscall(SYS_process_madvise, process, &region, 1, MADV_PAGEOUT, 0);
	}
}

/* Each way in which a compiler gets memory for its code. A busy one goes on compiling. */
static char *compile(int is_busy)
{
	int shared = MUST(memfd_create("doublemapper", 0));
	char *open = map(2, RWX, MAP_PRIVATE, -1), *flipped = map(2, RW, MAP_PRIVATE, -1);
	char *reserved = map(2, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, -1), *alias;
	volatile char *unused = map(2, RX, MAP_PRIVATE, -1);

	MUST(ftruncate(shared, PAGE));
	map(1, RX, MAP_SHARED, shared);
	alias = map(1, RW, MAP_SHARED, shared);
	for (int round = *unused; round == 0 || is_busy; round++) {
		char *both[] = { flipped, reserved };

		for (int i = 0; i < 2; i++) {
			MUST(mprotect(both[i], 2 * PAGE, RW));
			memset(both[i], BREAKPOINT, 1 + round % PAGE);
			MUST(mprotect(both[i], 2 * PAGE, RX));
		}
		memset(open, BREAKPOINT, 1 + round % PAGE);
		memset(alias, BREAKPOINT, 1 + round % PAGE);
		if (is_busy && round == 0)
			announce(open);
		/* Now and then it sleeps through several looks. */
		usleep(!is_busy ? 0 : round % 8 ? 20000 : 1500000);
	}
	return open;
}

/* Runs a program on one end of a connection. It holds the other end itself, and never writes. */
static _Noreturn void connected(int family, char **arguments)
{
	struct sockaddr_storage address;
	int listener = on_loopback(family, SOCK_STREAM, &address);
	int client = connect_to(SOCK_STREAM, &address);

	MUST(accept(listener, NULL, NULL));
	close(listener);
	announce((void *)(long)ntohs(((struct sockaddr_in *)&address)->sin_port));
	for (int stream = 0; stream < 3; stream++)
		MUST(dup2(client, stream));
	execvp(arguments[0], arguments);
	_exit(1);
}

int main(int argc, char **argv)
{
	char *address = NULL;

#define IS(mode, count) (argc == (count) + 2 && !strcmp(argv[1], mode))
	if (argc > 1 && strcmp(argv[1], "again") && !IS("force", 2) && !IS("page-out", 1))
		detach();
	if (argc == 1 || IS("rest", 0) || (IS("again", 1) && !strcmp(argv[2], "rest")))
		;
	else if (IS("again", 1))
		behead();
	else if (IS("memfd", 1) || IS("headless", 1))
		run_from_memory(argv[2], 0, IS("memfd", 1) ? "rest" : "behead");
	else if (IS("sealed", 1))
		run_from_memory(argv[2], F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE, "rest");
	else if (IS("image", 0))
		address = image();
	else if (IS("locked-image", 0))
		MUST(mprotect(address = image(), 4 * PAGE, PROT_NONE));
	else if (IS("segments", 0))
		address = segments();
	else if (IS("library", 1))
		address = map(2, RX, MAP_PRIVATE, own_copy(argv[2]));
	else if (IS("map", 1))
		address = map(1, RX, MAP_PRIVATE, MUST(open(argv[2], O_RDONLY)));
	else if (IS("empty", 0))
		address = map(2, RX, MAP_PRIVATE, -1);
	else if (IS("force", 2))
		return force(argv[2], argv[3]), 0;
	else if (IS("page-out", 1))
		return page_out(argv[2]), 0;
	else if (IS("scribble", 2))
		return scribble(argv[2], argv[3]), 0;
	else if (IS("jit", 0) || IS("busy-jit", 0))
		address = compile(IS("busy-jit", 0));
	else if (IS("title", 1))
		MUST(execl("/proc/self/exe", argv[2], NULL));
	else if (IS("name", 1))
		MUST(prctl(PR_SET_NAME, argv[2]));
	else if (argc > 2 && (!strcmp(argv[1], "tcp") || !strcmp(argv[1], "tcp6")))
		connected(argv[1][3] ? AF_INET6 : AF_INET, argv + 2);
	else
		errx(2, "unknown mode");
	announce(address);
	rest();
}
