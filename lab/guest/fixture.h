/* What the fixtures of user space share. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#ifdef __aarch64__
#define PAGE ((long)getpagesize())
#else
#define PAGE 4096L
#endif

#define MUST(call)                      \
	({                              \
		__auto_type result = (call); \
		if ((long)result == -1) \
			err(1, #call);  \
		result;                 \
	})

/* Goes on in a child, so that the shell gets its prompt back. */
static inline void detach(void)
{
	if (MUST(fork()))
		_exit(0);
}

/* Prints the pid and an address. The shell waits for the end of the output. */
static inline void announce(void *address)
{
	dprintf(1, "%d %#lx\n", getpid(), (unsigned long)address);
	MUST(dup2(0, 1));
}

static inline _Noreturn void rest(void)
{
	for (;;)
		pause();
}

/* Memory with a hole on each side, so that it merges with nothing. */
static inline char *map(long pages, int rights, int flags, int file)
{
	char *room = MUST(mmap(NULL, (pages + 2) * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));

	flags |= MAP_FIXED | (file < 0 ? MAP_ANON : 0);
	return MUST(mmap(room + PAGE, pages * PAGE, rights, flags, file, 0));
}

/* A socket on a free port of the loopback interface, whose address is put in `address`. */
static inline int on_loopback(int family, int type, struct sockaddr_storage *address)
{
	struct sockaddr_in v4 = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct sockaddr_in6 v6 = { .sin6_family = AF_INET6, .sin6_addr = in6addr_loopback };
	socklen_t len = family == AF_INET ? sizeof(v4) : sizeof(v6);
	int bound = MUST(socket(family, type, 0));

	MUST(bind(bound, family == AF_INET ? (struct sockaddr *)&v4 : (struct sockaddr *)&v6, len));
	MUST(getsockname(bound, (struct sockaddr *)address, &len));
	if (type == SOCK_STREAM)
		MUST(listen(bound, 8));
	return bound;
}

static inline int connect_to(int type, struct sockaddr_storage *address)
{
	int client = MUST(socket(address->ss_family, type, 0));

	MUST(connect(client, (struct sockaddr *)address, sizeof(*address)));
	return client;
}
