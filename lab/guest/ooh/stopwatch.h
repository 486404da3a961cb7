#include <time.h>

static inline long nanoseconds(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000L + time.tv_nsec;
}

#define TIMED(work)                                         \
	({                                                  \
		long before = nanoseconds(CLOCK_MONOTONIC); \
		work;                                       \
		nanoseconds(CLOCK_MONOTONIC) - before;      \
	})
