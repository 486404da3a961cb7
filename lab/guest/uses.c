/*
 * Uses a file in one of the ways that a guard must see, and prints `ok` or the error.
 *
 *   uses WAY PATH...              one line for each path; see `ways`
 *   uses repeat COUNT WAY PATH
 *   uses crowd COUNT WAY FOLDER   a thread for each of FOLDER/0 and on, all at once: . or x for each
 *   uses swap COUNT PATH OTHER    opens PATH while the two trade names: how many opens gave which
 *   uses poke PATH OFFSET TEXT    changes it through a shared mapping, and with no write fault
 *   uses pin PATH TEXT            maps it as code before and after a change through a pinned page
 *   uses pace COUNT FOLDER        opens them in turn beside a busy thread: its turns in a ms, and the ms
 *   uses time COMMAND...          the microseconds that it took
 */
#include "fixture.h"
#include <errno.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <sys/personality.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>

#define MAX_THREADS 1000

/* Each returns 0, or -1 and sets errno. */
typedef int way(const char *path);

static int done(int file)
{
	return file < 0 ? -1 : close(file);
}

static int run(int folder, const char *path, int flags)
{
	char *arguments[] = { "true", NULL };
	int status;

	if (!MUST(fork())) {
		syscall(SYS_execveat, folder, path, arguments, arguments + 1, flags);
		_exit(errno);
	}
	MUST(wait(&status));
	errno = WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
	return errno ? -1 : 0;
}

static int copy_to_memory(const char *path)
{
	int from = MUST(open(path, O_RDONLY)), to = MUST(memfd_create("copy", 0));

	while (MUST(sendfile(to, from, NULL, 1 << 20)))
		;
	return to;
}

static int map_code(int file, int first_rights)
{
	void *at = file < 0 ? MAP_FAILED : mmap(NULL, PAGE, first_rights, MAP_PRIVATE, file, 0);

	if (at == MAP_FAILED || mprotect(at, PAGE, PROT_READ | PROT_EXEC))
		return -1;
	return munmap(at, PAGE) | close(file);
}

static int by_exec(const char *path)
{
	return run(AT_FDCWD, path, 0);
}

static int by_memfd(const char *path)
{
	return run(copy_to_memory(path), "", AT_EMPTY_PATH);
}

static int by_map(const char *path)
{
	return map_code(open(path, O_RDONLY), PROT_READ | PROT_EXEC);
}

static int by_protect(const char *path)
{
	return map_code(open(path, O_RDONLY), PROT_READ);
}

static int by_personality(const char *path)
{
	int file = MUST(open(path, O_RDONLY));

	MUST(personality(READ_IMPLIES_EXEC));
	return mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, file, 0) == MAP_FAILED ? -1 : close(file);
}

static int by_mapped_memfd(const char *path)
{
	return map_code(copy_to_memory(path), PROT_READ | PROT_EXEC);
}

static int by_finit(const char *path)
{
	const int COMPRESSED = 4;

	return syscall(SYS_finit_module, MUST(open(path, O_RDONLY)), "", strstr(path, ".xz") ? COMPRESSED : 0);
}

static int by_init(const char *path)
{
	int file = MUST(open(path, O_RDONLY));
	long size = MUST(lseek(file, 0, SEEK_END));

	return syscall(SYS_init_module, MUST(mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0)), size, "");
}

static int by_open(const char *path)
{
	return done(open(path, O_RDONLY));
}

static int by_update(const char *path)
{
	return done(open(path, O_RDWR));
}

static int by_direct(const char *path)
{
	return done(open(path, O_RDONLY | O_DIRECT));
}

static int by_openat(const char *path)
{
	return done(openat(MUST(open("/", O_PATH)), path + 1, O_RDONLY));
}

static int by_proc(const char *path)
{
	char link[32];

	snprintf(link, sizeof(link), "/proc/self/fd/%d", MUST(open(path, O_PATH)));
	return by_open(link);
}

static int by_handle(const char *path)
{
	struct file_handle *handle = calloc(1, sizeof(*handle) + MAX_HANDLE_SZ);
	char *folder = strdup(path);
	int mount;

	handle->handle_bytes = MAX_HANDLE_SZ;
	MUST(name_to_handle_at(AT_FDCWD, path, handle, &mount, 0));
	*strrchr(folder, '/') = 0;
	return done(open_by_handle_at(MUST(open(folder, O_RDONLY)), handle, O_RDONLY));
}

static struct io_uring_params layout;

static int new_ring(void)
{
	layout = (struct io_uring_params){ 0 };
	return MUST(syscall(SYS_io_uring_setup, 1, &layout));
}

/* Gives the newest ring its first order. */
static int submit(int ring, struct io_uring_sqe order)
{
	int rights = PROT_READ | PROT_WRITE;
	char *queues = MUST(mmap(NULL, PAGE, rights, MAP_SHARED, ring, IORING_OFF_SQ_RING));
	struct io_uring_sqe *orders = MUST(mmap(NULL, PAGE, rights, MAP_SHARED, ring, IORING_OFF_SQES));

	*orders = order;
	*(volatile unsigned *)(queues + layout.sq_off.tail) = 1;
	MUST(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0));
	errno = -((volatile struct io_uring_cqe *)(queues + layout.cq_off.cqes))->res;
	return errno > 0 ? -1 : 0;
}

static int by_ring(const char *path)
{
	return submit(new_ring(), (struct io_uring_sqe){ .opcode = IORING_OP_OPENAT, .fd = AT_FDCWD, .addr = (long)path });
}

static const struct {
	const char *name;
	way *use;
} ways[] = {
	{ "exec", by_exec },	   { "memfd", by_memfd },
	{ "map", by_map },	   { "protect", by_protect },
	{ "finit", by_finit },	   { "mapped-memfd", by_mapped_memfd },
	{ "init", by_init },	   { "open", by_open },
	{ "update", by_update },   { "direct", by_direct },
	{ "openat", by_openat },   { "proc", by_proc },
	{ "handle", by_handle },   { "ring", by_ring },
	{ "personality", by_personality },
};

static way *way_of(const char *name)
{
	for (size_t i = 0; i < sizeof(ways) / sizeof(*ways); i++)
		if (!strcmp(name, ways[i].name))
			return ways[i].use;
	errx(2, "no way is called %s", name);
}

static void say(int outcome)
{
	dprintf(1, "%s\n", outcome ? strerrorname_np(errno) : "ok");
}

static long microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static char **words;
static pthread_barrier_t start;
static volatile long turns;

static int use_numbered(way *use, const char *folder, long number)
{
	char path[200];

	snprintf(path, sizeof(path), "%s/%ld", folder, number);
	return use(path);
}

static void *one_of_crowd(void *number)
{
	pthread_barrier_wait(&start);
	return !use_numbered(way_of(words[3]), words[4], (long)number) ? "." : errno == EACCES ? "x" : "?";
}

static void crowd(long count)
{
	pthread_t threads[MAX_THREADS];
	pthread_attr_t small;
	void *mark;

	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 1 << 16);
	pthread_barrier_init(&start, NULL, count);
	for (long i = 0; i < count; i++)
		if (i == MAX_THREADS || pthread_create(&threads[i], &small, one_of_crowd, (void *)i))
			errx(1, "too many threads");
	for (long i = 0; i < count; i++) {
		pthread_join(threads[i], &mark);
		fputs(mark, stdout);
	}
	puts("");
}

static void *trade_names(void *unused)
{
	for (;; usleep(100))
		MUST(renameat2(AT_FDCWD, words[3], AT_FDCWD, words[4], RENAME_EXCHANGE));
	return unused;
}

static void swap(long count)
{
	struct stat first, opened;
	int same = 0, other = 0, refused = 0;
	pthread_t thread;

	MUST(stat(words[3], &first));
	pthread_create(&thread, NULL, trade_names, NULL);
	while (count-- > 0 || !same || !(other + refused)) {
		int file = open(words[3], O_RDONLY);

		if (file < 0)
			refused++;
		else if (MUST(fstat(file, &opened)), close(file), opened.st_ino == first.st_ino)
			same++;
		else
			other++;
	}
	printf("%d %d %d\n", same, other, refused);
}

static void poke(const char *path, long offset, const char *text)
{
	int file = MUST(open(path, O_RDWR));
	volatile char *bytes = MUST(mmap(NULL, offset + PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));

	for (bytes += offset; *text; bytes++, text++)
		if (*bytes != *text)
			*bytes = *text;
}

static void pin(const char *path, const char *text)
{
	int file = MUST(open(path, O_RDWR)), from = MUST(memfd_create("text", 0)), ring = new_ring();
	struct iovec page = { MUST(mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)), PAGE };
	struct io_uring_sqe order = { .opcode = IORING_OP_READ_FIXED, .fd = from, .addr = (long)page.iov_base };

	order.len = MUST(write(from, text, strlen(text)));
	MUST(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &page, 1));
	MUST(munmap(page.iov_base, PAGE) | close(file));
	usleep(60000);
	say(by_map(path));
	MUST(submit(ring, order));
	say(by_map(path));
}

static void *keep_busy(void *unused)
{
	for (;;)
		turns++;
	return unused;
}

static void pace(long count, const char *folder)
{
	long begin = microseconds(), took;
	pthread_t thread;

	pthread_create(&thread, NULL, keep_busy, NULL);
	if (!count)
		usleep(100000);
	for (long i = 0; i < count; i++)
		MUST(use_numbered(by_open, folder, i));
	took = microseconds() - begin;
	printf("%ld %ld\n", turns * 1000 / took, took / 1000);
}

static int time_command(char **command)
{
	long begin = microseconds();
	int status;

	if (!MUST(fork())) {
		MUST(dup2(MUST(open("/dev/null", O_WRONLY)), 1));
		MUST(execvp(command[0], command));
	}
	MUST(wait(&status));
	printf("%ld\n", microseconds() - begin);
	return status != 0;
}

int main(int count, char **arguments)
{
	const char *order = count > 2 ? arguments[1] : "";

	words = arguments;
	if (!strcmp(order, "time"))
		return time_command(words + 2);
	if (!strcmp(order, "repeat") && count == 5)
		for (long i = atol(words[2]); i > 0; i--)
			MUST(way_of(words[3])(words[4]));
	else if (!strcmp(order, "crowd") && count == 5)
		crowd(atol(words[2]));
	else if (!strcmp(order, "swap") && count == 5)
		swap(atol(words[2]));
	else if (!strcmp(order, "poke") && count == 5)
		poke(words[2], atol(words[3]), words[4]);
	else if (!strcmp(order, "pin") && count == 4)
		pin(words[2], words[3]);
	else if (!strcmp(order, "pace") && count == 4)
		pace(atol(words[2]), words[3]);
	else
		for (way *use = way_of(order); *(words + 2); words++)
			say(use(words[2]));
}
