/*
 * checkpoints CRIU PROGRAM ARGUMENT...
 *
 * Runs an application of `application.h`, with a pre-dump at its first two milestones and a dump at the
 * last. CRIU is that program's name, or "none".
 *
 * Prints the application's checksum, and the nanoseconds of its work after the first checkpoint. For the
 * two incremental ones together it then prints the nanoseconds in all, frozen, of finding pages and of
 * writing them, and how many were written.
 */
#include "fixture.h"

#include <sys/wait.h>

#include "stopwatch.h"

static const char *const statistics[] = { "Frozen time: %ld", "Memory dump time: %ld", "Memory write time: %ld",
					  "Memory pages written: %ld" };

static void take(const char *criu, pid_t pid, int number, long figures[4])
{
	char command[400], line[400], parent[40] = "";
	int found = 0;
	FILE *output;

	if (number)
		sprintf(parent, "--prev-images-dir ../%d", number - 1);
	sprintf(command, "mkdir -p /tmp/images/%d && exec %.100s %s --leave-running -t %d -D /tmp/images/%d --track-mem %s --display-stats 2>&1",
		number, criu, number < 2 ? "pre-dump" : "dump", pid, number, parent);
	output = popen(command, "r");
	while (fgets(line, sizeof(line), output)) {
		long figure;

		if (strstr(line, "libooh"))
			errx(1, "%s", line);
		for (int index = 0; index < 4; index++)
			if (sscanf(line, statistics[index], &figure) == 1)
				figures[index] += index < 3 ? figure * 1000 : figure, found++;
	}
	if (pclose(output) || found != 4)
		errx(1, "%s failed: %s", command, line);
}

int main(int count, char **words)
{
	long work = 0, whole = 0, figures[4] = { 0 }, unused[4] = { 0 };
	int input[2], output[2], status;
	char line[200] = "";
	pid_t pid;

	if (count < 3)
		errx(2, "usage: checkpoints CRIU PROGRAM ARGUMENT...");
	MUST(pipe2(input, O_CLOEXEC) | pipe2(output, O_CLOEXEC));
	if (!(pid = MUST(fork()))) {
		MUST(setsid() | dup2(input[0], 0) | dup2(output[1], 1) | dup2(output[1], 2));
		closefrom(3);
		MUST(execvp(words[2], words + 2));
	}
	close(output[1]);
	for (int number = 0; number < 3; number++) {
		long time = TIMED(MUST(number ? write(input[1], "\n", 1) : 0); MUST(read(output[0], line, sizeof(line) - 1)));

		if (line[0] != '\n')
			errx(1, "the application said: %s", line);
		work += number ? time : 0;
		time = TIMED(if (strcmp(words[1], "none")) take(words[1], pid, number, number ? figures : unused));
		whole += number ? time : 0;
	}
	MUST(write(input[1], "\n", 1) | read(output[0], line, sizeof(line) - 1) | waitpid(pid, &status, 0));
	if (status || system("rm -rf /tmp/images"))
		errx(1, "the application said: %s", line);
	printf("%lu %ld %ld %ld %ld %ld %ld\n", strtoul(line, NULL, 10), work, whole, figures[0], figures[1], figures[2],
	       figures[3]);
}
