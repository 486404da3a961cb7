/* Attaches a BPF program that does nothing, prints a pid, and holds it there until that is killed. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/btf.h>
#include <linux/filter.h>
#include <linux/perf_event.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SET(to, value) { .code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = to, .imm = value }

/* From its second part on, it only returns. The first tries to write to address zero, which fails. */
static const struct bpf_insn code[] = {
	SET(BPF_REG_1, 0),
	{ .code = BPF_ST | BPF_MEM | BPF_DW, .dst_reg = BPF_REG_10, .off = -8 },
	{ .code = BPF_ALU64 | BPF_MOV | BPF_X, .dst_reg = BPF_REG_2, .src_reg = BPF_REG_10 },
	{ .code = BPF_ALU64 | BPF_ADD | BPF_K, .dst_reg = BPF_REG_2, .imm = -8 },
	SET(BPF_REG_3, 1),
	{ .code = BPF_JMP | BPF_CALL, .imm = BPF_FUNC_probe_write_user },
	SET(BPF_REG_0, 0),
	{ .code = BPF_JMP | BPF_EXIT },
};
enum { ALL = sizeof(code) / sizeof(*code), ONLY_RETURN = 2 };

static int must(long result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

static int load_code(const struct bpf_insn *first, int type, int length, int attach_type, int function)
{
	union bpf_attr attr = {
		.prog_type = type,
		.insns = (long)first,
		.insn_cnt = length,
		.license = (long)"Dual MIT/GPL",
		.prog_name = "lab_program",
		.expected_attach_type = attach_type,
		.attach_btf_id = function,
	};

	return must(syscall(SYS_bpf, BPF_PROG_LOAD, &attr, sizeof(attr)), "load");
}

static int load(int type, int length, int attach_type, int function)
{
	return load_code(code + ALL - length, type, length, attach_type, function);
}

/* A program that only hands over to this one. */
static int load_caller(int callee)
{
	union bpf_attr shape = { .map_type = BPF_MAP_TYPE_PROG_ARRAY, .key_size = 4, .value_size = 4, .max_entries = 3 };
	int table = must(syscall(SYS_bpf, BPF_MAP_CREATE, &shape, sizeof(shape)), "table"), index = 2;
	const struct bpf_insn caller[] = {
		{ .code = BPF_LD | BPF_DW | BPF_IMM, .dst_reg = BPF_REG_2, .src_reg = BPF_PSEUDO_MAP_FD, .imm = table },
		{ 0 },
		SET(BPF_REG_3, index),
		{ .code = BPF_JMP | BPF_CALL, .imm = BPF_FUNC_tail_call },
		SET(BPF_REG_0, 0),
		{ .code = BPF_JMP | BPF_EXIT },
	};
	union bpf_attr entry;

	memset(&entry, 0, sizeof(entry));
	entry.map_fd = table;
	entry.key = (long)&index;
	entry.value = (long)&callee;
	must(syscall(SYS_bpf, BPF_MAP_UPDATE_ELEM, &entry, sizeof(entry)), "entry");
	return load_code(caller, BPF_PROG_TYPE_TRACEPOINT, sizeof(caller) / sizeof(*caller), 0, 0);
}

static void attach_link(int program, const char *tracepoint)
{
	union bpf_attr attr = { .raw_tracepoint = { .name = (long)tracepoint, .prog_fd = program } };

	must(syscall(SYS_bpf, BPF_RAW_TRACEPOINT_OPEN, &attr, sizeof(attr)), "link");
}

static void attach_event(int program, int type, long config, const char *function)
{
	struct perf_event_attr attr = { .size = sizeof(attr), .type = type, .config = config, .kprobe_func = (long)function };
	int event = must(syscall(SYS_perf_event_open, &attr, -1, 0, -1, 0), "perf_event_open");

	must(ioctl(event, PERF_EVENT_IOC_SET_BPF, program), "attach");
}

/* An older host's headers lack this kind of link. */
static void attach_many(const char *function)
{
	enum { LINK_CREATE = 28, KPROBE_MULTI = 42 };
	struct {
		int program, target, attach_type, link_flags, flags, count;
		const char **functions;
	} attr = { load(BPF_PROG_TYPE_KPROBE, ONLY_RETURN, KPROBE_MULTI, 0), 0, KPROBE_MULTI, 0, 0, 1, &function };

	must(syscall(SYS_bpf, LINK_CREATE, &attr, sizeof(attr)), "link");
}

static int number_in(const char *format, const char *name)
{
	char path[256], text[32] = "";

	snprintf(path, sizeof(path), format, name);
	must(read(must(open(path, O_RDONLY), path), text, sizeof(text) - 1), path);
	return atoi(text);
}

/* The id of a function in the kernel's BTF. */
static int function_id(const char *name)
{
	/* The words that follow a type of each kind: once, and for each of its items. */
	static const char once[32] = { [1] = 1, [3] = 3, [14] = 1, [17] = 1 };
	static const char each[32] = { [4] = 3, [5] = 3, [6] = 2, [13] = 2, [15] = 3, [19] = 3 };
	static char btf[16 << 20];
	const struct btf_header *header = (void *)btf;
	FILE *file = fopen("/sys/kernel/btf/vmlinux", "r");
	const char *at, *names;

	if (!file || !fread(btf, 1, sizeof(btf), file))
		err(1, "BTF");
	at = btf + header->hdr_len + header->type_off;
	names = btf + header->hdr_len + header->str_off;
	for (int id = 1; at < btf + header->hdr_len + header->type_off + header->type_len; id++) {
		const struct btf_type *type = (const void *)at;
		int kind = BTF_INFO_KIND(type->info);

		if (kind == BTF_KIND_FUNC && !strcmp(names + type->name_off, name))
			return id;
		at += sizeof(*type) + 4 * (once[kind] + each[kind] * BTF_INFO_VLEN(type->info));
	}
	errx(1, "no function %s", name);
}

/* A classic program, which the kernel compiles but lists nowhere. */
static void allow_all_calls(void)
{
	struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
	struct sock_fprog filter = { 1, &allow };

	must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), "seccomp");
}

int main(int argc, char **argv)
{
	const char *kind = argc == 3 ? argv[1] : "", *where = argv[argc - 1];
	int writes = !strcmp(kind, "writer");
	pid_t pid;

	if (!strcmp(kind, "kprobe"))
		attach_event(load(BPF_PROG_TYPE_KPROBE, ONLY_RETURN, 0, 0), number_in("/sys/bus/event_source/devices/%s/type", kind), 0, where);
	else if (!strcmp(kind, "event") || writes)
		attach_event(load(BPF_PROG_TYPE_TRACEPOINT, writes ? ALL : ONLY_RETURN, 0, 0), PERF_TYPE_TRACEPOINT, number_in("/sys/kernel/tracing/events/%s/id", where), NULL);
	else if (!strcmp(kind, "tail"))
		attach_event(load_caller(load(BPF_PROG_TYPE_TRACEPOINT, ALL, 0, 0)), PERF_TYPE_TRACEPOINT, number_in("/sys/kernel/tracing/events/%s/id", where), NULL);
	else if (!strcmp(kind, "multi"))
		attach_many(where);
	else if (!strcmp(kind, "raw"))
		attach_link(load(BPF_PROG_TYPE_RAW_TRACEPOINT, ONLY_RETURN, 0, 0), where);
	else if (!strcmp(kind, "fentry"))
		attach_link(load(BPF_PROG_TYPE_TRACING, ONLY_RETURN, BPF_TRACE_FENTRY, function_id(where)), NULL);
	else if (!strcmp(kind, "fmod"))
		attach_link(load(BPF_PROG_TYPE_TRACING, ONLY_RETURN, BPF_MODIFY_RETURN, function_id(where)), NULL);
	else if (!strcmp(kind, "seccomp"))
		allow_all_calls();
	else
		errx(2, "usage: bpf kprobe|multi|fentry|fmod FUNCTION | event|writer|tail GROUP/EVENT | raw TRACEPOINT | seccomp all");
	if ((pid = must(fork(), "fork"))) {
		dprintf(1, "%d\n", pid);
		return 0;
	}
	/* The shell may be waiting for the end of the output. */
	close(1);
	for (;;)
		pause();
}
