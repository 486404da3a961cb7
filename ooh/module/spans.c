// SPDX-License-Identifier: MIT OR GPL-2.0-only
#include "common.h"

int ooh_spans_reserve(struct ooh_spans *spans, size_t more)
{
	size_t room = max(spans->count + more, 2 * spans->room);
	struct ooh_span *items;

	if (spans->count + more <= spans->room)
		return 0;
	items = kvmalloc_array(room, sizeof(*items), GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	if (!items)
		return -ENOMEM;
	if (spans->count)
		memcpy(items, spans->items, spans->count * sizeof(*items));
	kvfree(spans->items);
	spans->items = items;
	spans->room = room;
	return 0;
}
