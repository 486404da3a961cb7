/* Lists a guest's processes by walking the kernel's list of tasks. */
#include <inttypes.h>
#include <stdlib.h>

#include <libvmi/libvmi.h>

static status_t print_tasks(vmi_instance_t vmi)
{
	addr_t idle, link, pid_offset, name_offset, node;

	if (vmi_translate_ksym2v(vmi, "init_task", &idle) || vmi_get_offset(vmi, "linux_tasks", &link) ||
	    vmi_get_offset(vmi, "linux_pid", &pid_offset) || vmi_get_offset(vmi, "linux_name", &name_offset))
		return VMI_FAILURE;
	for (node = idle + link; !vmi_read_addr_va(vmi, node, 0, &node);) {
		uint32_t pid;
		char *name;

		if (node == idle + link)
			return VMI_SUCCESS;
		if (vmi_read_32_va(vmi, node - link + pid_offset, 0, &pid) ||
		    !(name = vmi_read_str_va(vmi, node - link + name_offset, 0)))
			break;
		/* The guest chose it. */
		for (char *letter = name; *letter; letter++)
			*letter = *letter < ' ' || *letter > '~' ? '?' : *letter;
		printf("%" PRIu32 " %s\n", pid, name);
		free(name);
	}
	return VMI_FAILURE;
}

int main(int argc, char **argv)
{
	vmi_instance_t vmi;
	int failed;

	if (argc != 2)
		return fprintf(stderr, "usage: %s GUEST\n", argv[0]), 2;
	if (vmi_init_complete(&vmi, argv[1], VMI_INIT_DOMAINNAME, NULL, VMI_CONFIG_GLOBAL_FILE_ENTRY, NULL, NULL))
		return 1;
	failed = vmi_pause_vm(vmi) || print_tasks(vmi);
	vmi_resume_vm(vmi);
	vmi_destroy(vmi);
	return failed;
}
