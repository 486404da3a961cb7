/* Lists a guest's kernel modules. */
#include <stdlib.h>

#include <libvmi/libvmi.h>

static status_t print_modules(vmi_instance_t vmi)
{
	addr_t head, link, name_offset;
	ACCESS_CONTEXT(place, .translate_mechanism = VMI_TM_PROCESS_PID, .pid = 0);

	if (vmi_translate_ksym2v(vmi, "modules", &head) || vmi_get_kernel_struct_offset(vmi, "module", "list", &link) ||
	    vmi_get_kernel_struct_offset(vmi, "module", "name", &name_offset))
		return VMI_FAILURE;
	for (addr_t node = head;;) {
		char *name;

		place.addr = node;
		if (vmi_read_addr(vmi, &place, &node))
			return VMI_FAILURE;
		if (node == head)
			return VMI_SUCCESS;
		place.addr = node - link + name_offset;
		if (!(name = vmi_read_str(vmi, &place)))
			return VMI_FAILURE;
		/* The guest chose it. */
		printf("%.*s\n", (int)strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"), name);
		free(name);
	}
}

int main(int argc, char **argv)
{
	vmi_instance_t vmi;
	int failed;

	if (argc != 2)
		return fprintf(stderr, "usage: %s GUEST\n", argv[0]), 2;
	if (vmi_init_complete(&vmi, argv[1], VMI_INIT_DOMAINNAME, NULL, VMI_CONFIG_GLOBAL_FILE_ENTRY, NULL, NULL))
		return 1;
	failed = print_modules(vmi);
	vmi_destroy(vmi);
	return failed;
}
