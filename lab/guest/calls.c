/*
 * Makes known calls for breakpoints to catch, and checks that none of them is disturbed.
 *
 *   calls count N         calls getpriority for 1000000 + each of 0..N, from every CPU
 *   calls forever         the same without end; prints its pid
 *   calls advance         waits until each thread of `forever` has made ten more calls
 *   calls show            prints its pid, and makes calls with arguments of each kind
 *   calls function        prints its pid and a function's address, and serves commands
 *   calls brief N         runs N processes that end at once
 *   calls kcore ADDRESS   prints the hash of a page of the kernel
 */
#include "fixture.h"
#include <elf.h>
#include <emmintrin.h>
#include <errno.h>
#include <linux/net.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/user.h>
#include <sys/wait.h>

#define FIRST_PID 1000000
/* The argument is an int, and must never wrap round to a pid that exists. */
#define MOST_CALLS 1000000000L
#define PROGRESS "/tmp/calls.progress"

struct progress {
	long threads;
	volatile long calls[CPU_SETSIZE];
};

static struct progress *progress;
static pthread_barrier_t barrier;
/* Negative for no end. */
static long total;

/* Aborts unless the call fails as it should, and keeps the registers and the stack as they were. */
static void checked_call(long pid)
{
	volatile long canary = ~pid;
	register long rbx asm("rbx") = pid + 1, r12 asm("r12") = pid + 2, r13 asm("r13") = pid + 3;
	register long r14 asm("r14") = pid + 4, r15 asm("r15") = pid + 5;
	long result = SYS_getpriority, who = pid, rbp;

	/* The compiler may need rbp for itself, so it is only borrowed. */
	asm volatile("xchg %%rbp, %%rdx; syscall; xchg %%rbp, %%rdx"
		     : "+a"(result), "+S"(who), "=d"(rbp), "+r"(rbx), "+r"(r12), "+r"(r13),
		       "+r"(r14), "+r"(r15)
		     : "D"((long)PRIO_PROCESS), "2"(pid + 6)
		     : "rcx", "r11", "memory");
	if (result != -ESRCH || who != pid || canary != ~pid || rbx != pid + 1 || r12 != pid + 2 ||
	    r13 != pid + 3 || r14 != pid + 4 || r15 != pid + 5 || rbp != pid + 6)
		abort();
}

static void *make_calls(void *number)
{
	long thread = (long)number;

	pthread_barrier_wait(&barrier);
	for (long i = thread; total < 0 || i < total; i += progress->threads) {
		checked_call(FIRST_PID + i % MOST_CALLS);
		progress->calls[thread]++;
	}
	return NULL;
}

static void call_from_every_cpu(void)
{
	static pthread_t threads[CPU_SETSIZE];
	cpu_set_t online, one;
	pthread_attr_t pinned;
	long started = 0;

	MUST(sched_getaffinity(0, sizeof(online), &online));
	progress->threads = CPU_COUNT(&online);
	pthread_barrier_init(&barrier, NULL, progress->threads);
	pthread_attr_init(&pinned);
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
		if (!CPU_ISSET(cpu, &online))
			continue;
		CPU_ZERO(&one);
		CPU_SET(cpu, &one);
		pthread_attr_setaffinity_np(&pinned, sizeof(one), &one);
		if (pthread_create(&threads[started], &pinned, make_calls, (void *)started))
			errx(1, "cannot start a thread on CPU %d", cpu);
		started++;
	}
	if (total < 0) {
		dprintf(1, "%d\n", getpid());
		MUST(dup2(0, 1));
	}
	while (started)
		pthread_join(threads[--started], NULL);
}

static void map_progress(int flags)
{
	int file = MUST(open(PROGRESS, O_RDWR | flags, 0600));

	MUST(ftruncate(file, sizeof(*progress)));
	progress = (void *)map(sizeof(*progress) / PAGE + 1, PROT_READ | PROT_WRITE, MAP_SHARED, file);
	/* The lock lasts as long as `forever`, so that `advance` can tell if it has died. */
	if (flags & O_CREAT)
		MUST(lockf(file, F_TLOCK, 0));
}

static void count(long calls)
{
	static struct progress own;

	progress = &own;
	total = calls;
	call_from_every_cpu();
}

static void forever(void)
{
	detach();
	unlink(PROGRESS);
	map_progress(O_CREAT);
	total = -1;
	call_from_every_cpu();
}

static void advance(void)
{
	int file = MUST(open(PROGRESS, O_RDWR));
	struct progress before;

	map_progress(0);
	before = *progress;
	if (!before.threads)
		errx(1, "`forever` has not started");
	for (long thread = 0; thread < before.threads; thread++)
		while (progress->calls[thread] < before.calls[thread] + 10) {
			if (!lockf(file, F_TEST, 0))
				errx(1, "`forever` has ended");
			usleep(2000);
		}
}

/* A mapping of these bytes that has no page table entry. Fault-around stays within a mapping. */
static char *untouched(const char *bytes, size_t length)
{
	int file = MUST(memfd_create("untouched", MFD_CLOEXEC));

	MUST(write(file, bytes, length));
	return map(1, PROT_READ, MAP_PRIVATE, file);
}

static void expect(long result, int error, const char *what)
{
	if (result != -1 || errno != error)
		errx(1, "%s gave %ld, with error %d", what, result, errno);
}

static void open_missing(const char *path)
{
	expect(syscall(SYS_openat, (long)AT_FDCWD, path, 0L, 0L), ENOENT, "openat");
}

/* The kernel must ignore the upper half of each register. */
static int call_32(long number, uintptr_t first, uintptr_t second)
{
	const unsigned long rubbish = 0xdeadbeefUL << 32;

	number |= rubbish;
	asm volatile("int $0x80"
		     : "+a"(number)
		     : "b"(first | rubbish), "c"(second | rubbish), "d"(rubbish), "S"(rubbish),
		       "D"(rubbish)
		     : "r8", "r9", "r10", "r11", "memory");
	return number;
}

static struct sockaddr_in loopback(int port)
{
	return (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };
}

static void show_32(void)
{
	enum { OPEN_32 = 5, SOCKETCALL_32 = 102 };
	struct {
		char path[32];
		struct sockaddr_in address;
		uint32_t arguments[3];
	} *low = MUST(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_32BIT,
			   -1, 0));
	int result;

	strcpy(low->path, "/tmp/from-32-bits");
	low->address = loopback(32);
	low->arguments[0] = MUST(socket(AF_INET, SOCK_STREAM, 0));
	low->arguments[1] = (uintptr_t)&low->address;
	low->arguments[2] = sizeof(low->address);
	if (call_32(OPEN_32, (uintptr_t)low->path, O_RDONLY) != -ENOENT)
		errx(1, "the 32-bit open went wrong");
	result = call_32(SOCKETCALL_32, SYS_CONNECT, (uintptr_t)low->arguments);
	/* Which of them depends on whether the loopback interface is up. */
	if (result != -ECONNREFUSED && result != -ENETUNREACH)
		errx(1, "the 32-bit connect gave %d", result);
}

static void show(void)
{
	static const char path[] = "/tmp/not-paged-in", words[] = "/bin/true\0true\0one\0two words";
	char *far_path = untouched(path, sizeof(path)), *far = untouched(words, sizeof(words));
	char *arguments[] = { far + 10, far + 15, far + 19, NULL }, *environment[] = { NULL };
	struct sockaddr_in discard = loopback(9);
	struct sockaddr_un local = { AF_UNIX, "/tmp/no.sock" };
	long inet = MUST(socket(AF_INET, SOCK_STREAM, 0));
	long unix_socket = MUST(socket(AF_UNIX, SOCK_STREAM, 0));

	dprintf(1, "%d\n", getpid());
	MUST(syscall(SYS_openat, (long)AT_FDCWD, "/tmp/shown", (long)O_WRONLY | O_CREAT | O_CLOEXEC,
		     0640L));
	open_missing("/no/such");
	syscall(SYS_connect, inet, &discard, sizeof(discard));
	expect(syscall(SYS_connect, unix_socket, &local, sizeof(local)), ENOENT, "connect");
	MUST(syscall(SYS_kill, (long)getpid(), 0L));
	open_missing(far_path);
	show_32();
	open_missing("/tmp/new\nline\033[31m");
	MUST(syscall(SYS_execve, far, arguments, environment));
}

/* FNV-1a, of 64 bits. */
static uint64_t hash(const volatile unsigned char *bytes)
{
	uint64_t state = 0xcbf29ce484222325;

	for (int i = 0; i < PAGE; i++)
		state = (state ^ bytes[i]) * 0x100000001b3;
	return state;
}

/* push %rbp; mov %rsp,%rbp; lea 1(%rdi),%rax; pop %rbp; ret */
static const unsigned char CODE[] = { 0x55, 0x48, 0x89, 0xe5, 0x48, 0x8d, 0x47, 1, 0x5d, 0xc3 };
/* Where each instruction but the first starts. */
static const int STEPS[] = { 1, 4, 8, 9 };
#define ADDEND 7

/* The function's page, and what it should hold. */
static unsigned char *page, pristine[PAGE];

static int calls_are_right(long calls)
{
	for (long i = 0; i < calls; i++)
		if (((long (*)(long))page)(i) != i + pristine[ADDEND])
			return 0;
	return 1;
}

/* Reads the page in five ways, and answers with a hash for each. */
static void sum(int answers)
{
	static unsigned char words[PAGE + 8], vectors[PAGE], moved[PAGE];
	const void *from = page;
	void *to = moved;
	long left = PAGE;
	char same;

	/* The first and last of these lie partly in the neighbours. */
	for (long at = -3; at < PAGE; at += 8) {
		uint64_t word;

		asm volatile("movq (%1), %0" : "=r"(word) : "r"(page + at) : "memory");
		memcpy(words + 3 + at, &word, 8);
	}
	for (long at = 0; at < PAGE; at += 16) {
		__m128i vector;

		asm volatile("movdqu (%1), %0" : "=x"(vector) : "r"(page + at) : "memory");
		memcpy(vectors + at, &vector, 16);
	}
	asm volatile("rep movsb" : "+S"(from), "+D"(to), "+c"(left) : : "memory");
	from = page, to = pristine, left = PAGE;
	asm volatile("repe cmpsb" : "+S"(from), "+D"(to), "+c"(left), "=@ccz"(same) : : "memory");
	dprintf(answers, "%016lx %016lx %016lx %016lx %016lx\n", hash(page), hash(words + 3),
		hash(vectors), hash(moved), same ? hash(pristine) : 0);
}

static void patch(void)
{
	MUST(mprotect(page, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));
	page[ADDEND] = pristine[ADDEND] = 2;
	MUST(mprotect(page, PAGE, PROT_READ | PROT_EXEC));
}

/* Lets a traced child go on, and tells whether it traps at this offset in the page. */
static int traps_at(pid_t child, int request, int offset, struct user_regs_struct *registers)
{
	int status;

	MUST(ptrace(request, child, 0, 0));
	MUST(waitpid(child, &status, 0));
	if (!WIFSTOPPED(status) || WSTOPSIG(status) != SIGTRAP)
		return 0;
	MUST(ptrace(PTRACE_GETREGS, child, 0, registers));
	return registers->rip == (uintptr_t)page + offset;
}

/* Returns what went wrong, or "ok". */
static const char *trace(pid_t child)
{
	struct user_regs_struct registers;
	long word;
	int status;

	MUST(waitpid(child, &status, 0));
	word = MUST(ptrace(PTRACE_PEEKTEXT, child, page, 0));
	if (memcmp(&word, pristine, sizeof(word)))
		return "the debugger read other code";
	MUST(ptrace(PTRACE_POKETEXT, child, page, (word & ~0xffL) | 0xcc));
	if (!traps_at(child, PTRACE_CONT, 1, &registers))
		return "the int3 went astray";
	MUST(ptrace(PTRACE_POKETEXT, child, page, word));
	registers.rip--;
	MUST(ptrace(PTRACE_SETREGS, child, 0, &registers));
	for (size_t i = 0; i < sizeof(STEPS) / sizeof(*STEPS); i++)
		if (!traps_at(child, PTRACE_SINGLESTEP, STEPS[i], &registers))
			return "a step went astray";
	MUST(ptrace(PTRACE_CONT, child, 0, 0));
	MUST(waitpid(child, &status, 0));
	return status ? "the child failed" : "ok";
}

static const char *debug(void)
{
	pid_t child = MUST(fork());
	const char *outcome;

	if (!child) {
		MUST(ptrace(PTRACE_TRACEME, 0, 0, 0));
		raise(SIGSTOP);
		_exit(!calls_are_right(1));
	}
	outcome = trace(child);
	if (!waitpid(child, NULL, WNOHANG)) {
		kill(child, SIGKILL);
		waitpid(child, NULL, 0);
	}
	return outcome;
}

/* With both ends held, it outlasts each command that uses it. */
static int open_fifo(const char *path)
{
	unlink(path);
	MUST(mkfifo(path, 0600));
	return MUST(open(path, O_RDWR));
}

static void function(void)
{
	FILE *commands = fdopen(open_fifo("/tmp/function.in"), "r");
	int answers = open_fifo("/tmp/function.out");
	char line[80];
	long calls;

	detach();
	/* No two neighbouring bytes are alike, so that a read from the wrong place shows. */
	for (int i = 0; i < PAGE; i++)
		pristine[i] = i % 199;
	memcpy(pristine, CODE, sizeof(CODE));
	page = (unsigned char *)map(3, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_POPULATE, -1) + PAGE;
	memcpy(page, pristine, PAGE);
	MUST(mprotect(page, PAGE, PROT_READ | PROT_EXEC));
	announce(page);
	while (fgets(line, sizeof(line), commands)) {
		if (sscanf(line, "call %ld", &calls) == 1)
			dprintf(answers, "%s\n", calls_are_right(calls) ? "ok" : "a wrong result");
		else if (!strcmp(line, "sum\n"))
			sum(answers);
		else if (!strcmp(line, "patch\n"))
			patch(), dprintf(answers, "ok\n");
		else if (!strcmp(line, "debug\n"))
			dprintf(answers, "%s\n", debug());
		else
			dprintf(answers, "no such command\n");
	}
}

static void brief(long processes)
{
	for (long i = 0; i < processes; i++) {
		char word[32], *arguments[] = { "true", word, NULL };
		int status;

		snprintf(word, sizeof(word), "brief-%ld", i);
		if (!MUST(fork()))
			MUST(execve("/bin/true", arguments, environ));
		MUST(wait(&status));
		if (status)
			errx(1, "%s ended with status %#x", word, status);
	}
}

static void kcore(uint64_t address)
{
	int file = MUST(open("/proc/kcore", O_RDONLY));
	unsigned char bytes[PAGE];
	Elf64_Ehdr header;
	Elf64_Phdr part;

	address &= -PAGE;
	MUST(read(file, &header, sizeof(header)));
	for (int i = 0; i < header.e_phnum; i++) {
		MUST(pread(file, &part, sizeof(part), header.e_phoff + i * sizeof(part)));
		if (part.p_type != PT_LOAD || address - part.p_vaddr >= part.p_filesz)
			continue;
		if (MUST(pread(file, bytes, PAGE, part.p_offset + address - part.p_vaddr)) != PAGE)
			break;
		printf("%016lx\n", hash(bytes));
		return;
	}
	errx(1, "/proc/kcore has no page at %#lx", address);
}

int main(int argc, char **argv)
{
	const char *command = argc > 1 ? argv[1] : "";

	if (argc == 3 && !strcmp(command, "count") && atol(argv[2]) >= 0)
		count(atol(argv[2]));
	else if (!strcmp(command, "forever"))
		forever();
	else if (!strcmp(command, "advance"))
		advance();
	else if (!strcmp(command, "show"))
		show();
	else if (!strcmp(command, "function"))
		function();
	else if (argc == 3 && !strcmp(command, "brief"))
		brief(atol(argv[2]));
	else if (argc == 3 && !strcmp(command, "kcore"))
		kcore(strtoul(argv[2], NULL, 16));
	else
		errx(2, "usage: calls count N|forever|advance|show|function|brief N|kcore ADDRESS");
}
