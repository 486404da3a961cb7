/* A test asks the program that runs it for the guest's own answers. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <poll.h>
#include <stdarg.h>
#include <stdlib.h>

#include <libvmi/events.h>
#include <libvmi/libvmi.h>

#define CHECK(condition)                                                                                      \
	((condition) ? (void)0 :                                                                              \
		       (printf("%s:%d: %s; last error: %s\n", __FILE__, __LINE__, #condition, vmi_exoscope_last_error()), exit(1)))
#define OK(call) CHECK((call) == VMI_SUCCESS)
#define FAILS(call, cause) CHECK((call) == VMI_FAILURE && strstr(vmi_exoscope_last_error(), cause))

/* The reply to the last line, which lasts until the next. */
static inline char *hear(void)
{
	static char line[1 << 16];

	CHECK(fgets(line, sizeof(line), stdin));
	line[strcspn(line, "\n")] = 0;
	return line;
}

/* A line that starts with ? is run in the guest, and one with ! is an order for its host. */
#define say(format, ...) (printf(format "\n", ##__VA_ARGS__), fflush(stdout))
#define ask(format, ...) (say("? " format, ##__VA_ARGS__), hear())
#define order(format, ...) (say("! " format, ##__VA_ARGS__), hear())

static inline addr_t symbol(const char *name)
{
	return strtoull(ask("grep -m1 ' %s$' /proc/kallsyms", name), NULL, 16);
}

static inline vmi_instance_t attach(const char *target, uint64_t flags)
{
	vmi_instance_t vmi;

	OK(vmi_init_complete(&vmi, target, VMI_INIT_DOMAINNAME | flags, NULL, VMI_CONFIG_GLOBAL_FILE_ENTRY, NULL, NULL));
	return vmi;
}

/* Whether a string that must be freed is this one. */
static inline bool is(char *string, const char *expected)
{
	bool is_equal = string && !strcmp(string, expected);

	free(string);
	return is_equal;
}
