/* Registers one hook of each kind. None does anything, and the guest calls no hooked function. */
#include "fixture.h"

#include <linux/binfmts.h>
#include <linux/ftrace.h>
#include <linux/keyboard.h>
#include <linux/kprobes.h>
#include <linux/netfilter.h>
#include <linux/netfilter_ipv4.h>
#include <linux/tracepoint.h>
#include <net/net_namespace.h>
#ifdef CONFIG_FPROBE
#include <linux/fprobe.h>
#endif

#if LINUX_VERSION_CODE < KERNEL_VERSION(5, 11, 0)
#define ftrace_regs pt_regs
#endif

extern struct tracepoint __tracepoint_suspend_resume;

static char *function = "__x64_sys_sysfs";
module_param(function, charp, 0);
/* Tells ftrace that the hook may redirect that function. It never does. */
static bool redirects;
module_param(redirects, bool, 0);

static void on_entry(unsigned long ip, unsigned long caller, struct ftrace_ops *ops,
		     struct ftrace_regs *regs)
{
}

static int on_probe(struct kprobe *probe, struct pt_regs *regs)
{
	return 0;
}

static int on_return(struct kretprobe_instance *instance, struct pt_regs *regs)
{
	return 0;
}

static void on_suspend(void *data, const char *action, int value, bool start)
{
}

static unsigned int on_packet(void *data, struct sk_buff *packet, const struct nf_hook_state *state)
{
	return NF_ACCEPT;
}

static int on_key(struct notifier_block *block, unsigned long action, void *data)
{
	return NOTIFY_DONE;
}

static int on_exec(struct linux_binprm *program)
{
	return -ENOEXEC;
}

static struct ftrace_ops lab_entry_hook = { .func = on_entry };
static struct kprobe probe = { .symbol_name = "__x64_sys_ustat", .pre_handler = on_probe };
static struct kretprobe exit_probe = { .kp.symbol_name = "__x64_sys_mincore", .handler = on_return };
static struct nf_hook_ops filter = { .hook = on_packet, .pf = NFPROTO_IPV4, .hooknum = NF_INET_FORWARD };
static struct nf_hook_ops ingress = { .hook = on_packet, .pf = NFPROTO_NETDEV, .hooknum = NF_NETDEV_INGRESS };
static struct notifier_block keyboard = { .notifier_call = on_key };
static struct linux_binfmt format = { .module = THIS_MODULE, .load_binary = on_exec };

#ifdef CONFIG_FPROBE
/* The handler's arguments differ from release to release, and it uses none. */
static int on_fprobe(void)
{
	return 0;
}

static struct fprobe function_probe = { .entry_handler = (void *)on_fprobe };
#endif

int init_module(void)
{
#ifdef CONFIG_FPROBE
	BUG_ON(register_fprobe(&function_probe, "__x64_sys_acct", NULL));
#endif
	if (redirects)
		lab_entry_hook.flags = FTRACE_OPS_FL_SAVE_REGS | FTRACE_OPS_FL_IPMODIFY;
	register_binfmt(&format);
	ingress.dev = init_net.loopback_dev;
	/* A failure ends the test, and the guest with it. */
	BUG_ON(ftrace_set_filter(&lab_entry_hook, function, strlen(function), 1) ||
	       register_ftrace_function(&lab_entry_hook) || register_kprobe(&probe) ||
	       register_kretprobe(&exit_probe) ||
	       tracepoint_probe_register(&__tracepoint_suspend_resume, on_suspend, NULL) ||
	       nf_register_net_hook(&init_net, &filter) || nf_register_net_hook(&init_net, &ingress) ||
	       register_keyboard_notifier(&keyboard));
	return 0;
}

void cleanup_module(void)
{
	unregister_keyboard_notifier(&keyboard);
	nf_unregister_net_hook(&init_net, &ingress);
	nf_unregister_net_hook(&init_net, &filter);
	tracepoint_probe_unregister(&__tracepoint_suspend_resume, on_suspend, NULL);
	unregister_kretprobe(&exit_probe);
	unregister_kprobe(&probe);
	unregister_ftrace_function(&lab_entry_hook);
	unregister_binfmt(&format);
#ifdef CONFIG_FPROBE
	unregister_fprobe(&function_probe);
#endif
}
