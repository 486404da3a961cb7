/* Holds a region, a file and a socket of every sort, for the listings to find, and sleeps. */
#include "fixture.h"

#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <netinet/tcp.h>
#include <stddef.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/un.h>

static int create(const char *path)
{
	int file = MUST(open(path, O_RDWR | O_CREAT | O_APPEND, 0600));

	MUST(ftruncate(file, 3 * PAGE));
	return file;
}

static void hold_files_and_regions(long regions)
{
	int plain = create("plain"), ends[2];
	char *striped = map(regions, PROT_READ, MAP_PRIVATE, -1);

	/* Enough of them for a tree of several levels. */
	for (long page = 0; page < regions; page += 2)
		MUST(mprotect(striped + page * PAGE, PAGE, PROT_READ | PROT_WRITE));
	MUST(lseek(plain, 77, SEEK_SET));
	MUST(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, plain, 2 * PAGE));
	map(1, PROT_READ | PROT_WRITE, MAP_PRIVATE, create("a name that is too long for its dentry to hold"));
	map(1, PROT_READ, MAP_PRIVATE, create("gone"));
	MUST(unlink("gone"));
	map(1, PROT_READ | PROT_WRITE, MAP_SHARED, -1);
	map(1, PROT_READ, MAP_SHARED, MUST(memfd_create("scratch", MFD_CLOEXEC)));
	MUST(shmat(MUST(shmget(IPC_PRIVATE, PAGE, 0600)), NULL, 0));

	MUST(pipe(ends));
	MUST(eventfd(0, EFD_NONBLOCK));
	MUST(epoll_create1(EPOLL_CLOEXEC));
	MUST(syscall(SYS_pidfd_open, getpid(), 0));
	MUST(open(".", O_PATH));
	MUST(open(".", O_TMPFILE | O_WRONLY, 0600));
	MUST(open("/", O_RDONLY));
	MUST(open("/proc/self/ns/net", O_RDONLY));
	MUST(open("/sys/kernel", O_RDONLY));
	MUST(dup2(plain, 700));
}

static void hold_internet_sockets(int family)
{
	struct sockaddr_storage address;
	int listener = on_loopback(family, SOCK_STREAM, &address), client, server, seconds = 600;
	char byte;

	/* One that has closed, one that is half closed, one that is open, and one not yet accepted. */
	client = connect_to(SOCK_STREAM, &address);
	server = MUST(accept(listener, NULL, NULL));
	close(client);
	MUST(read(server, &byte, 1));
	close(server);
	client = connect_to(SOCK_STREAM, &address);
	MUST(accept(listener, NULL, NULL));
	close(client);
	connect_to(SOCK_STREAM, &address);
	MUST(accept(listener, NULL, NULL));
	connect_to(SOCK_STREAM, &address);
	/* A request stays half open until it has sent something. */
	listener = on_loopback(family, SOCK_STREAM, &address);
	MUST(setsockopt(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof(seconds)));
	connect_to(SOCK_STREAM, &address);

	on_loopback(family, SOCK_DGRAM, &address);
	connect_to(SOCK_DGRAM, &address);
	MUST(socket(family, SOCK_RAW, 253));
	/* The kernel lists neither of these. */
	MUST(socket(family, SOCK_STREAM, 0));
	MUST(socket(family, SOCK_DGRAM, 0));
}

/* As Go's servers listen. Debian's 5.10 has no MPTCP. */
static void hold_multipath_listener(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	int listener;

	if (access("/proc/sys/net/mptcp", F_OK))
		return;
	listener = MUST(socket(AF_INET, SOCK_STREAM, IPPROTO_MPTCP));
	MUST(bind(listener, (struct sockaddr *)&address, sizeof(address)));
	MUST(listen(listener, 8));
}

static void hold_other_sockets(void)
{
	struct sockaddr_un path = { AF_UNIX, "door" }, abstract = { AF_UNIX, "\0a\0b" };
	struct sockaddr_ll link = { AF_PACKET, htons(ETH_P_802_EX1), .sll_ifindex = 1 };
	int listener = MUST(socket(AF_UNIX, SOCK_STREAM, 0)), pair[2];

	MUST(bind(listener, (struct sockaddr *)&path, sizeof(path)));
	MUST(listen(listener, 8));
	for (int i = 0; i < 2; i++)
		MUST(connect(MUST(socket(AF_UNIX, SOCK_STREAM, 0)), (struct sockaddr *)&path, sizeof(path)));
	MUST(accept(listener, NULL, NULL));
	MUST(bind(MUST(socket(AF_UNIX, SOCK_DGRAM, 0)), (struct sockaddr *)&abstract,
		  offsetof(struct sockaddr_un, sun_path) + 4));
	MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
	MUST(bind(MUST(socket(AF_PACKET, SOCK_RAW, 0)), (struct sockaddr *)&link, sizeof(link)));
	MUST(socket(AF_PACKET, SOCK_DGRAM, htons(ETH_P_ARP)));
	MUST(socket(AF_NETLINK, SOCK_RAW, 0));
}

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "usage: holder FOLDER REGIONS");
	/* The end of a namespace's first process is the end of them all. */
	if (getpid() != 1)
		detach();
	MUST(chdir(argv[1]));
	hold_files_and_regions(atol(argv[2]));
	hold_internet_sockets(AF_INET);
	hold_internet_sockets(AF_INET6);
	hold_other_sockets();
	/* Volatility shows the outer socket, and /proc its flows. */
	if (!getenv("NO_MPTCP"))
		hold_multipath_listener();
	announce(NULL);
	rest();
}
