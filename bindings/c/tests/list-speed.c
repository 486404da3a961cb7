/* For each line of its input, lists a guest's processes that many times, and prints how many there are. */
#include "harness.h"

int main(int argc, char **argv)
{
	vmi_instance_t vmi = attach(argv[argc - 1], 0);
	addr_t idle, link, pid_offset, name_offset, node;

	OK(vmi_translate_ksym2v(vmi, "init_task", &idle) | vmi_get_offset(vmi, "linux_tasks", &link));
	OK(vmi_get_offset(vmi, "linux_pid", &pid_offset) | vmi_get_offset(vmi, "linux_name", &name_offset));
	for (int lists, count = 0; scanf("%d", &lists) == 1; say("%d", count))
		while (lists--)
			for (count = 0, node = idle + link;; count++) {
				uint32_t pid;

				OK(vmi_read_addr_va(vmi, node, 0, &node));
				if (node == idle + link)
					break;
				OK(vmi_read_32_va(vmi, node - link + pid_offset, 0, &pid));
				free(vmi_read_str_va(vmi, node - link + name_offset, 0));
			}
	return vmi_destroy(vmi);
}
