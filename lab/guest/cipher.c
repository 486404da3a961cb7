/*
 * Makes /dev/dm-0, through which dm-crypt encrypts a device with a key that is no secret.
 *
 *   cipher DEVICE SECTORS
 */
#include "fixture.h"
#include <linux/dm-ioctl.h>
#include <sys/ioctl.h>

struct order {
	struct dm_ioctl head;
	struct dm_target_spec target;
	char table[200];
};

static void give(int command, struct order order)
{
	order.head = (struct dm_ioctl){
		.version = { DM_VERSION_MAJOR },
		.data_size = sizeof(order),
		.data_start = sizeof(order.head),
		.target_count = command == (int)DM_TABLE_LOAD,
		.name = "vault",
	};
	MUST(ioctl(MUST(open("/dev/mapper/control", O_RDWR)), command, &order));
}

int main(int count, char **words)
{
	struct order order = { .target.target_type = "crypt" };

	if (count != 3)
		errx(2, "usage: cipher DEVICE SECTORS");
	order.target.length = atol(words[2]);
	snprintf(order.table, sizeof(order.table), "aes-cbc-plain64 %032d 0 %s 0", 1, words[1]);
	give(DM_DEV_CREATE, order);
	give(DM_TABLE_LOAD, order);
	/* With no flag, this resumes it. */
	give(DM_DEV_SUSPEND, order);
}
