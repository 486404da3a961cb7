/* A live patch that retires one obsolete system call. */
#include "fixture.h"

#include <linux/livepatch.h>

MODULE_INFO(livepatch, "Y");

static char *function = "__x64_sys_vhangup";
module_param(function, charp, 0);

static long retired(const struct pt_regs *regs)
{
	return -ENOSYS;
}

static struct klp_func functions[2] = { { .new_func = retired } };
static struct klp_object objects[2] = { { .funcs = functions } };
static struct klp_patch patch = { .mod = THIS_MODULE, .objs = objects };

int init_module(void)
{
	functions[0].old_name = function;
	return klp_enable_patch(&patch);
}

void cleanup_module(void)
{
}
