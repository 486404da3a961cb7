/* Writes a guest's memory as a raw image, with holes where it has none. */
#include <unistd.h>

#include <libvmi/libvmi.h>

static int copy(vmi_instance_t vmi, FILE *image)
{
	addr_t end = vmi_get_max_physical_address(vmi);
	char page[VMI_PS_4KB];

	for (addr_t at = 0; at < end; at += sizeof(page))
		if (!vmi_read_pa(vmi, at, sizeof(page), page, NULL) &&
		    pwrite(fileno(image), page, sizeof(page), at) != sizeof(page))
			return perror("write"), 1;
	return 0;
}

int main(int argc, char **argv)
{
	vmi_instance_t vmi;
	vmi_mode_t mode;
	FILE *image;
	int failed;

	if (argc != 3)
		return fprintf(stderr, "usage: %s GUEST FILE\n", argv[0]), 2;
	if (vmi_get_access_mode(NULL, argv[1], VMI_INIT_DOMAINNAME, NULL, &mode) ||
	    vmi_init(&vmi, mode, argv[1], VMI_INIT_DOMAINNAME, NULL, NULL))
		return 1;
	if (!(image = fopen(argv[2], "wx")))
		perror(argv[2]);
	failed = !image || vmi_pause_vm(vmi) || copy(vmi, image) || fclose(image);
	vmi_destroy(vmi);
	return failed;
}
