/*
 * engines KIND RECORDS THREADS [BUCKETS]
 *
 * Sets so many records in one of tkrzw's in-memory engines, and reads some back: baby, cache, stdhash,
 * stdtree or tiny.
 *
 * tkrzw is linked in statically. With COLLECTED, the linker sends its allocations to the collector.
 */
#include "application.h"

#include <tkrzw_langc.h>

static TkrzwDBM *engine;
static long first, end, threads;

#ifdef COLLECTED
void *__wrap_malloc(size_t size)
{
	return allocate(size);
}

void *__wrap_calloc(size_t count, size_t size)
{
	return allocate(count * size);
}

void *__wrap_realloc(void *object, size_t size)
{
	return granted(GC_REALLOC(object, size ?: 1));
}

void __wrap_free(void *object)
{
	release(object);
}

/* C++'s `new` and `delete`, for one object, for an array, and with a size. */
void *_Znwm(size_t size) __attribute__((alias("__wrap_malloc"), nothrow));
void *_Znam(size_t size) __attribute__((alias("__wrap_malloc"), nothrow));
void _ZdlPv(void *object) __attribute__((alias("__wrap_free"), nothrow));
void _ZdaPv(void *object) __attribute__((alias("__wrap_free"), nothrow));
void _ZdlPvm(void *object) __attribute__((alias("__wrap_free"), nothrow));
#endif

static void *set_records(void *number)
{
	for (long record = first + (long)number; record < end; record += threads) {
		char key[24];
		int size = sprintf(key, "%08ld", record);

		if (!tkrzw_dbm_set(engine, key, size, key, size, true))
			errx(1, "%s", tkrzw_get_last_status_message());
	}
	return NULL;
}

static uint64_t run(const char *kind, const long sizes[3])
{
	uint64_t checksum = 0;
	char settings[100], key[24];

	if (!strcmp(kind, "cache"))
		sprintf(settings, "dbm=cache,cap_rec_num=%ld", 2 * sizes[0]);
	else if (sizes[2])
		sprintf(settings, "dbm=%.20s,num_buckets=%ld", kind, sizes[2]);
	else
		sprintf(settings, "dbm=%.20s", kind);
	if (!(engine = tkrzw_dbm_open("", true, settings)))
		errx(1, "%s", tkrzw_get_last_status_message());
	threads = sizes[1];
	for (int third = 0; third < 3; third++) {
		first = sizes[0] * third / 3;
		end = sizes[0] * (third + 1) / 3;
		in_parallel(threads, set_records);
		milestone();
	}
	for (long record = 0; record < sizes[0]; record += 17) {
		char *value = tkrzw_dbm_get(engine, key, sprintf(key, "%08ld", record), NULL);

		if (!value || strcmp(value, key))
			errx(1, "record %ld is lost", record);
		checksum += atol(value);
		release(value);
	}
	return checksum + tkrzw_dbm_count(engine);
}
