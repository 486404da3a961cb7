/*
 * writer SEED
 *
 * Two processes of two threads each that change their arenas slowly, for CRIU to checkpoint. Each
 * process prints its pid, and adds a byte to /tmp/progress-PID for each act.
 */
#include "arena.h"

static int progress;

static void *write_on(void *number)
{
	for (uint64_t seed = (uint64_t)number;;) {
		act(&seed, STORMY);
		MUST(write(progress, ".", 1));
		usleep(20000);
	}
	return NULL;
}

int main(int count, char **words)
{
	uint64_t seed = count == 2 ? atoi(words[1]) : 1;
	pthread_t thread;
	char name[40];

	detach();
	MUST(setsid());
	make_arena(seed);
	dprintf(1, "%d\n", getpid());
	if (!MUST(fork())) {
		/* Each has its own, so that one can be read while the other runs. */
		map_at(start_of(SHARED), region_pages[SHARED], MAP_SHARED | MAP_ANON, 0);
		dprintf(1, "%d\n", getpid());
		seed += 100;
	}
	sprintf(name, "/tmp/progress-%d", getpid());
	progress = MUST(open(name, O_WRONLY | O_CREAT, 0600));
	for (int stream = 0; stream < 3; stream++)
		MUST(dup2(MUST(open("/dev/null", O_RDWR)), stream));
	pthread_create(&thread, NULL, write_on, (void *)(seed + 1));
	write_on((void *)(seed + 2));
}
