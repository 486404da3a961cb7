/*
 * Runs in dom0 on Bochs, which has no virtio, and stands in for the virtio ports. Port N is two
 * FIFOs: /dev/vport0pN from the host, and /dev/vport0pN.out to it. Usage: ports COUNT
 *
 * A packet is a port's number, a length and that many bytes. Those from the host come over the
 * serial line, and an empty one discards what the port's last user left unread. Those to the host
 * go through Bochs's debug port, and an empty one asks for the next from the host.
 */
#include "fixture.h"
#include <poll.h>
#include <sys/io.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <termios.h>

#define DEBUG_PORT 0xe9
#define MAX_PORTS 32
/* Bochs prints to the same stream as it starts. */
#define GREETING "\n@@ports\n"

struct packet {
	unsigned char port, length, bytes[255];
};

static int inputs[MAX_PORTS];

static int open_serial_line(void)
{
	int line = MUST(open("/dev/ttyS0", O_RDONLY | O_NOCTTY));
	struct termios settings;

	MUST(tcgetattr(line, &settings));
	cfmakeraw(&settings);
	MUST(cfsetspeed(&settings, B115200));
	MUST(tcsetattr(line, TCSANOW, &settings));
	/* If the chip waits for more bytes, Bochs's timeout may report one that is not there. */
	MUST(write(MUST(open("/sys/class/tty/ttyS0/rx_trig_bytes", O_WRONLY)), "1", 1));
	return line;
}

/* With both ends held, a FIFO never reads as ended. */
static int open_fifo(int port, const char *suffix)
{
	char path[32];

	snprintf(path, sizeof(path), "/dev/vport0p%d%s", port, suffix);
	MUST(mkfifo(path, 0600));
	return MUST(open(path, O_RDWR));
}

static void read_exactly(int file, void *into, long length)
{
	for (long done = 0; done < length;)
		done += MUST(read(file, (char *)into + done, length - done));
}

static void ask_for_more(void)
{
	outsb(DEBUG_PORT, "\0", 2);
}

static void discard(int fifo)
{
	char bytes[PAGE];
	int left;

	while (MUST(ioctl(fifo, FIONREAD, &left)), left)
		MUST(read(fifo, bytes, sizeof(bytes)));
}

static void from_host(int line)
{
	struct packet packet;

	read_exactly(line, &packet, 2);
	read_exactly(line, packet.bytes, packet.length);
	if (packet.length)
		MUST(write(inputs[packet.port], packet.bytes, packet.length));
	else
		discard(inputs[packet.port]);
	ask_for_more();
}

static void to_host(int port, int fifo)
{
	struct packet packet = { .port = port };

	packet.length = MUST(read(fifo, packet.bytes, sizeof(packet.bytes)));
	/* The C library's `outsb` does not tell the compiler that it reads memory. */
	asm volatile("" : : "r"(&packet) : "memory");
	outsb(DEBUG_PORT, &packet, 2 + packet.length);
}

int main(int argc, char **argv)
{
	int count = argc == 2 ? atoi(argv[1]) : 0;
	struct pollfd files[MAX_PORTS];

	if (count < 1 || count >= MAX_PORTS)
		errx(2, "usage: ports COUNT");
	files[0] = (struct pollfd){ .fd = open_serial_line(), .events = POLLIN };
	for (int port = 1; port <= count; port++) {
		inputs[port] = open_fifo(port, "");
		/* A full one would hold up every port. */
		MUST(fcntl(inputs[port], F_SETPIPE_SZ, 1 << 20));
		files[port] = (struct pollfd){ .fd = open_fifo(port, ".out"), .events = POLLIN };
	}
	detach();
	MUST(ioperm(DEBUG_PORT, 1, 1));
	outsb(DEBUG_PORT, GREETING, strlen(GREETING));
	ask_for_more();
	for (;;) {
		MUST(poll(files, count + 1, -1));
		if (files[0].revents)
			from_host(files[0].fd);
		for (int port = 1; port <= count; port++)
			if (files[port].revents)
				to_host(port, files[port].fd);
	}
}
