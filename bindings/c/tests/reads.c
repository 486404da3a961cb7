/* Reads, translations, registers, pauses and writes, against the guest's own answers. */
#include "harness.h"

#include <libvmi/x86.h>

static const char *target;
static vmi_instance_t vmi;

static void every_way_of_opening(void)
{
	uint64_t id = vmi_get_vmid(vmi);
	char *name = vmi_get_name(vmi);
	vmi_init_error_t error = VMI_INIT_ERROR_OS;
	vmi_instance_t other;
	vmi_mode_t mode, own;

	OK(vmi_get_access_mode(NULL, name, VMI_INIT_DOMAINNAME, NULL, &mode));
	OK(vmi_get_access_mode(vmi, NULL, 0, NULL, &own));
	CHECK(mode == own && mode == (strncmp(target, "xen:", 4) ? VMI_KVM : VMI_XEN));
	OK(vmi_init(&other, mode, &id, VMI_INIT_DOMAINID, NULL, &error));
	CHECK(error == VMI_INIT_ERROR_NONE && vmi_init_paging(other, 0) == VMI_PM_IA32E);
	CHECK(vmi_init_os(other, VMI_CONFIG_STRING, "{ostype = \"Linux\"; linux_tasks = 0x1;}", NULL) == VMI_OS_LINUX);
	CHECK(is(vmi_get_name(other), name) && vmi_get_address_width(other) == 8);
	OK(vmi_destroy(other));
	for (vmi_config_t config = VMI_CONFIG_GHASHTABLE; config <= VMI_CONFIG_FILE_PATH; config++) {
		OK(vmi_init_complete(&other, name, VMI_INIT_DOMAINNAME, NULL, config, "/no/such/file", NULL));
		OK(vmi_destroy(other));
	}
	free(name);
}

static void the_kernel(void)
{
	addr_t banner = symbol("linux_banner"), found, physical, table;
	char *version;
	uint64_t word, same;
	uint32_t count;

	CHECK(asprintf(&version, "%s\n", ask("cat /proc/version")) > 0);
	OK(vmi_translate_ksym2v(vmi, "linux_banner", &found));
	CHECK(found == banner && !strcmp(vmi_translate_v2ksym(vmi, NULL, banner), "linux_banner"));
	CHECK(!vmi_translate_v2ksym(vmi, NULL, banner + 1));
	OK(vmi_translate_kv2p(vmi, banner, &physical));
	OK(vmi_get_offset(vmi, "kpgd", &table));
	CHECK(is(vmi_read_str_ksym(vmi, "linux_banner"), version) && is(vmi_read_str_va(vmi, banner, 0), version));
	CHECK(is(vmi_read_str_pa(vmi, physical), version) && is(vmi_read_str_va(vmi, banner, 1), version));

	access_context_t places[] = {
		{.version = 1, .tm = VMI_TM_NONE, .addr = physical},
		{.version = 1, .tm = VMI_TM_PROCESS_DTB, .addr = banner, .dtb = table},
		{.version = 1, .tm = VMI_TM_PROCESS_PID, .addr = banner, .pid = 0},
		{.translate_mechanism = VMI_TM_KERNEL_SYMBOL, .ksym = "linux_banner"},
	};
	memcpy(&word, version, 8);
	for (int index = 0; index < 4; index++) {
		uint8_t byte;
		uint16_t half, *wide = vmi_read_wstr(vmi, &places[index]);

		CHECK(wide && wide[0] == (uint16_t)word && is(vmi_read_str(vmi, &places[index]), version));
		free(wide);
		OK(vmi_read_8(vmi, &places[index], &byte) | vmi_read_16(vmi, &places[index], &half));
		OK(vmi_read_32(vmi, &places[index], &count) | vmi_read_64(vmi, &places[index], &same));
		CHECK(byte == 'L' && half == (uint16_t)word && count == (uint32_t)word && same == word);
	}
	free(version);
	OK(vmi_read_32_ksym(vmi, "nr_cpu_ids", &count));
	CHECK(count == vmi_get_num_vcpus(vmi) && (int)count == atoi(ask("nproc")));
	OK(vmi_get_offset(vmi, "linux_kaslr", &found));
	CHECK(symbol("_text") - found == 0xffffffff81000000);

	/* A change shows with no flush, and a false entry in a cache does no harm. */
	OK(vmi_get_kernel_struct_offset(vmi, "uts_namespace", "name.nodename", &found));
	found += symbol("init_uts_ns");
	vmi_v2pcache_add(vmi, found, table, 0);
	ask("hostname one");
	CHECK(is(vmi_read_str_va(vmi, found, 0), "one"));
	vmi_v2pcache_flush(vmi, ~0ULL), vmi_pidcache_flush(vmi), vmi_symcache_flush(vmi), vmi_pagecache_flush(vmi);
	ask("hostname two");
	CHECK(is(vmi_read_str_va(vmi, found, 0), "two"));
}

static void a_process(void)
{
	vmi_pid_t pid = atoi(ask("workload idle 1 reader marked")), owner;
	addr_t arguments = strtoull(ask("awk '{print $48}' /proc/%d/stat", pid), NULL, 10), table, physical, entry;
	addr_t top = strtoull(ask("awk -F '[- ]' '/stack/ {print $2}' /proc/%d/maps", pid), NULL, 16);
	char bytes[64];
	page_info_t page;
	size_t done;

	OK(vmi_read_va(vmi, arguments, pid, 30, bytes, &done));
	CHECK(done == 30 && !memcmp(bytes, "workload\0idle\0" "1\0reader\0marked", 30));
	FAILS(vmi_read_va(vmi, top - 10, pid, sizeof(bytes), bytes, &done), "nothing is mapped");
	CHECK(done == 10);

	OK(vmi_pid_to_dtb(vmi, pid, &table) | vmi_dtb_to_pid(vmi, table | 0x5, &owner));
	OK(vmi_translate_uv2p(vmi, arguments, pid, &physical) | vmi_pagetable_lookup_extended(vmi, table, arguments, &page));
	CHECK(owner == pid && page.paddr == physical && page.size == VMI_PS_4KB && is(vmi_read_str_pa(vmi, physical), "workload"));
	CHECK(page.x86_ia32e.pml4e_location == table + 8 * (arguments >> 39) && USER_SUPERVISOR(page.x86_ia32e.pte_value));
	OK(vmi_read_addr_pa(vmi, page.x86_ia32e.pte_location, &entry));
	CHECK((entry & VMI_BIT_MASK(12, 51)) == (physical & ~0xfffULL));

	/* It rewrites its own fixture's last argument. */
	FAILS(vmi_write_va(vmi, arguments + 23, pid, 6, "edited", &done), "EXOSCOPE_ALLOW_WRITES");
	CHECK(done == 0 && strstr(ask("tr '\\0' ' ' </proc/%d/cmdline", pid), "marked"));
	vmi_instance_t writer = attach(target, VMI_INIT_EXOSCOPE_WRITES);
	OK(vmi_pause_vm(writer) | vmi_write_va(writer, arguments + 23, pid, 6, "edited", &done) | vmi_resume_vm(writer));
	CHECK(done == 6 && strstr(ask("tr '\\0' ' ' </proc/%d/cmdline", pid), "edited"));
	OK(vmi_write_8_pa(writer, physical, &(uint8_t){'W'}));
	CHECK(strstr(ask("tr '\\0' ' ' </proc/%d/cmdline", pid), "Workload"));
	OK(vmi_destroy(writer));

	ask("kill -9 %d; while [ -e /proc/%d ]; do usleep 10000; done", pid, pid);
	FAILS(vmi_read_va(vmi, arguments, pid, 1, bytes, NULL), "no process");
}

static void registers_and_pauses(void)
{
	addr_t start = symbol("_stext"), end = symbol("_etext"), value;
	domain_status_t status;
	registers_t all;
	vmi_pid_t owner;

	/* An idle guest rests in its kernel. */
	for (int tries = 0;; tries++) {
		OK(vmi_pause_vm(vmi) | vmi_get_vcpureg(vmi, &value, RIP, 0));
		if (value >= start && value < end)
			break;
		CHECK(tries < 100 && vmi_resume_vm(vmi) == VMI_SUCCESS);
	}
	OK(vmi_get_vcpuregs(vmi, &all, 0));
	CHECK(all.x86.rip == value && VMI_GET_BIT(all.x86.cr0, 31) && (int64_t)all.x86.rsp < 0);
	OK(vmi_get_vcpureg(vmi, &value, CR3, 0) | vmi_dtb_to_pid(vmi, value, &owner));
	FAILS(vmi_get_vcpureg(vmi, &value, RAX, 99), "no vCPU 99");
	FAILS(vmi_set_vcpureg(vmi, 0, RAX, 0), "opt-in");

	OK(vmi_pause_vm(vmi) | vmi_resume_vm(vmi));
	OK(vmi_get_domain_status(vmi, &status));
	CHECK(status.paused && !strcmp(order("status"), "paused"));
	OK(vmi_resume_vm(vmi));
	CHECK(!strcmp(order("status"), "running"));
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	vmi = attach(target = argv[1], 0);
	every_way_of_opening();
	the_kernel();
	a_process();
	registers_and_pauses();
	OK(vmi_destroy(vmi));
}
