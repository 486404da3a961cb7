// Boots a kernel with no reset, or keeps it for a crash: kexec KERNEL INITRAMFS COMMAND_LINE [crash]
#include <fcntl.h>
#include <linux/kexec.h>
#include <linux/reboot.h>
#include <stdio.h>
#include <string.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc != 4 && argc != 5)
        return 2;
    int kernel = open(argv[1], O_RDONLY), initramfs = open(argv[2], O_RDONLY);
    unsigned long flags = argc == 5 ? KEXEC_FILE_ON_CRASH : 0;
    if (syscall(SYS_kexec_file_load, kernel, initramfs, strlen(argv[3]) + 1, argv[3], flags) == 0) {
        if (flags)
            return 0;
        reboot(LINUX_REBOOT_CMD_KEXEC);
    }
    perror("kexec");
    return 1;
}
