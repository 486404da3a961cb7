/*
 * Read before the collector's own test program, to run that on libooh. The program reports its own
 * writes, which would hide any that libooh misses, so those reports are dropped.
 *
 * With BLIND set, libooh's are dropped too, and the test must fail.
 */
#include <gc.h>
#include <ooh-gc.h>
#include <stdio.h>

static inline void enable_libooh(void)
{
	const char *method = ooh_gc_enable();

	printf("libooh: %s\n", method ?: ooh_error());
	if (!method)
		exit(1);
	fflush(stdout);
	if (getenv("BLIND"))
		GC_set_on_collection_event(NULL);
}

#define GC_enable_incremental() enable_libooh()
#define GC_end_stubborn_change(object) ((void)(object))
#undef GC_END_STUBBORN_CHANGE
#define GC_END_STUBBORN_CHANGE(object) ((void)(object))
#undef GC_PTR_STORE_AND_DIRTY
#define GC_PTR_STORE_AND_DIRTY(place, value) ((void)(*(const void **)(place) = (value)))
