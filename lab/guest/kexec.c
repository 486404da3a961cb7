// Boots a kernel with no reset: kexec KERNEL INITRAMFS COMMAND_LINE
#include <fcntl.h>
#include <linux/reboot.h>
#include <stdio.h>
#include <string.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    int kernel = open(argv[1], O_RDONLY), initramfs = open(argv[2], O_RDONLY);
    if (syscall(SYS_kexec_file_load, kernel, initramfs, strlen(argv[3]) + 1, argv[3], 0UL) == 0)
        reboot(LINUX_REBOOT_CMD_KEXEC);
    perror("kexec");
    return 1;
}
