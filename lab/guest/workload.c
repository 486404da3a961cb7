/* Gives a lab guest processes to look at. None of them does anything but exist. */
#define _GNU_SOURCE
#include <err.h>
#include <linux/capability.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static void set_name(const char *name)
{
	if (prctl(PR_SET_NAME, name))
		err(1, "prctl");
}

static pid_t must_fork(void)
{
	pid_t pid = fork();

	if (pid < 0)
		err(1, "fork");
	return pid;
}

static pthread_t start_thread(void *(*run)(void *))
{
	pthread_t thread;

	if (pthread_create(&thread, NULL, run, NULL))
		errx(1, "pthread_create");
	return thread;
}

static _Noreturn void *rest(void *unused)
{
	(void)unused;
	for (;;)
		pause();
}

/* Leaves `count` sleeping processes behind, and prints the last one's pid. */
static void idle(int count, const char *name)
{
	pid_t pid = 0;

	set_name(name);
	for (int i = 0; i < count; i++)
		if (!(pid = must_fork())) {
			/* The shell may be waiting for the end of the output. */
			close(1);
			rest(NULL);
		}
	dprintf(1, "%d\n", pid);
}

/* A child of a thread hangs on that thread's list, not on its process's. */
static void *raise_children(void *unused)
{
	siginfo_t info;
	pid_t zombie = must_fork();

	(void)unused;
	if (!zombie)
		_exit(0);
	waitid(P_PID, zombie, &info, WEXITED | WNOWAIT);
	if (!must_fork())
		rest(NULL);
	set_name("parent-thread");
	kill(getppid(), SIGUSR1);
	rest(NULL);
}

/* Leaves a process with three threads, distinct ids, a zombie and a living child. */
static void family(void)
{
	sigset_t ready;
	pid_t pid;

	sigemptyset(&ready);
	sigaddset(&ready, SIGUSR1);
	sigprocmask(SIG_BLOCK, &ready, NULL);
	set_name("family");
	if (setresgid(2000, 2000, 2000) || setresuid(1000, 1001, 1001))
		err(1, "setresuid");
	if (!(pid = must_fork())) {
		start_thread(rest);
		start_thread(raise_children);
		rest(NULL);
	}
	sigwaitinfo(&ready, NULL);
	dprintf(1, "%d\n", pid);
}

/* Starts `promote` as systemd starts a service with `User=` and `AmbientCapabilities=CAP_SETUID`. */
static _Noreturn void ambient(void)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	struct __user_cap_data_struct sets[2] = { { 1 << CAP_SETUID, 1 << CAP_SETUID, 1 << CAP_SETUID } };

	if (prctl(PR_SET_KEEPCAPS, 1) || setuid(1000) || syscall(SYS_capset, &header, sets) ||
	    prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_SETUID, 0, 0))
		err(1, "ambient");
	execl("/bin/workload", "workload", "promote", NULL);
	err(1, "exec");
}

static void promote(void)
{
	if (setuid(0))
		err(1, "setuid");
	idle(1, "promoted");
}

/* Runs `count` processes in turn, each for `ms`, and prints their pids. */
static void brief(int count, int ms, int same_pid)
{
	set_name("brief");
	for (int i = 0; i < count; i++) {
		pid_t pid = must_fork();

		if (!pid) {
			usleep(ms * 1000);
			_exit(0);
		}
		dprintf(1, "%d\n", pid);
		waitpid(pid, NULL, 0);
		if (same_pid) {
			FILE *last = fopen("/proc/sys/kernel/ns_last_pid", "w");

			if (!last || fprintf(last, "%d", pid - 1) < 0 || fclose(last))
				err(1, "ns_last_pid");
		}
	}
}

static void *exec_true(void *unused)
{
	(void)unused;
	execl("/bin/true", "true", NULL);
	err(1, "exec");
}

/* Every way in which the kernel relinks a task: fork, exit, adoption, and exec by a thread. */
static _Noreturn void storm(void)
{
	set_name("storm");
	prctl(PR_SET_CHILD_SUBREAPER, 1);
	for (;;) {
		for (int kind = 0; kind < 8; kind++) {
			if (must_fork())
				continue;
			if (kind == 0)
				exec_true(NULL);
			if (kind == 1)
				pthread_join(start_thread(exec_true), NULL);
			if (kind < 4 && !must_fork())
				usleep(1000);
			_exit(0);
		}
		while (wait(NULL) > 0)
			;
	}
}

int main(int argc, char **argv)
{
	if (argc >= 4 && !strcmp(argv[1], "idle"))
		idle(atoi(argv[2]), argv[3]);
	else if (argc == 2 && !strcmp(argv[1], "family"))
		family();
	else if (argc == 2 && !strcmp(argv[1], "ambient"))
		ambient();
	else if (argc == 2 && !strcmp(argv[1], "promote"))
		promote();
	else if (argc == 4 && !strcmp(argv[1], "brief"))
		brief(atoi(argv[2]), atoi(argv[3]), 0);
	else if (argc == 4 && !strcmp(argv[1], "reuse"))
		brief(atoi(argv[2]), atoi(argv[3]), 1);
	else if (argc == 2 && !strcmp(argv[1], "storm"))
		storm();
	else
		errx(2, "usage: idle COUNT NAME | family | ambient | brief COUNT MS | reuse COUNT MS | storm");
	return 0;
}
