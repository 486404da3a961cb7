/*
 * Memory of every kind, and a seeded writer that changes it in every way. Nothing here knows of libooh.
 *
 * The arena lies where the kernel puts nothing by itself, so its parts can be unmapped and moved freely.
 */
#include "fixture.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define ARENA 0x10000000000UL
/* Each region has so many bytes to itself. */
#define STRIDE (8UL << 20)
#define READ_WRITE (PROT_READ | PROT_WRITE)

enum region { SMALL, CHURNED, MERGED, HUGE, HUGETLB, OF_FILE, SHARED, TABLE_A, TABLE_B, PIECE_A, PIECE_B, REGIONS };

static const long region_pages[REGIONS] = {
	[SMALL] = 512, [CHURNED] = 256, [MERGED] = 32, [HUGE] = 512, [HUGETLB] = 512, [OF_FILE] = 64,
	[SHARED] = 16, [TABLE_A] = 512, [TABLE_B] = 512, [PIECE_A] = 37, [PIECE_B] = 37,
};

/* What a writer may do. Each has all that the one before has. */
enum weather {
	/* Only stores and reads into buffers, on small pages. */
	CALM,
	/* All but what can be undone without a trace before the next collection: a hole, and a moved table. */
	ROUGH,
	STORMY,
};

static struct {
	/* Held for writing while a mapping changes. */
	pthread_rwlock_t shape;
	int file;
	bool has_hugetlb, may_fork;
	/* A child that only keeps pages shared. */
	pid_t sleeper;
} arena = { .shape = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP };

static inline uint64_t draw(uint64_t *seed, uint64_t below)
{
	*seed = *seed * 6364136223846793005UL + 1442695040888963407UL;
	return (*seed >> 24) % below;
}

static inline char *start_of(enum region region)
{
	return (char *)(ARENA + region * STRIDE);
}

static inline void map_at(char *start, long pages, int flags, long file_page)
{
	MUST(mmap(start, pages * PAGE, READ_WRITE, flags | MAP_FIXED, flags & MAP_ANON ? -1 : arena.file,
		  file_page * PAGE));
}

static inline void make_arena(uint64_t seed)
{
	uint64_t words[PAGE / 8];
	char name[] = "/tmp/arena-XXXXXX";

	arena.file = MUST(mkstemp(name));
	for (long page = 0; page < 2 * region_pages[OF_FILE]; page++) {
		for (size_t at = 0; at < COUNT(words); at++)
			words[at] = draw(&seed, 1UL << 40);
		MUST(write(arena.file, words, PAGE));
	}
	if (arena.may_fork)
		unlink(name);
	for (enum region region = 0; region < REGIONS; region++) {
		char *start = start_of(region);
		long pages = region_pages[region];

		if (region == HUGETLB && arena.has_hugetlb)
			map_at(start, pages, MAP_PRIVATE | MAP_ANON | MAP_HUGETLB, 0);
		else if (region == OF_FILE)
			map_at(start, pages, MAP_PRIVATE, 0);
		else
			map_at(start, pages, MAP_ANON | (region == SHARED ? MAP_SHARED : MAP_PRIVATE), 0);
		madvise(start, pages * PAGE, region == HUGE ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
		/* A quarter of the small pages start as holes. */
		for (long page = 0; page < pages; page++)
			if (region > CHURNED || draw(&seed, 4))
				start[page * PAGE] = 1 + draw(&seed, 255);
	}
	/* A child would need a huge page of its own whenever the parent writes. */
	if (arena.has_hugetlb)
		madvise(start_of(HUGETLB), region_pages[HUGETLB] * PAGE, MADV_DONTFORK);
	madvise(start_of(MERGED), region_pages[MERGED] * PAGE, MADV_MERGEABLE);
}

/* Some pages of one region. */
struct stretch {
	enum region region;
	char *start;
	long pages;
};

static inline struct stretch pick(uint64_t *seed, enum region region, long most)
{
	long pages = 1 + draw(seed, most), first = draw(seed, region_pages[region] - pages + 1);

	return (struct stretch){ region, start_of(region) + first * PAGE, pages };
}

static inline void touch(uint64_t *seed, struct stretch where)
{
	for (long page = 0; page < where.pages; page++)
		where.start[page * PAGE + draw(seed, PAGE)] += 1 + draw(seed, 255);
}

/* The kernel writes, by `read` or through a pinned page. */
static inline void fill(uint64_t *seed, struct stretch where)
{
	uint64_t word = draw(seed, 1UL << 40);
	struct iovec from = { &word, 8 }, to = { where.start + draw(seed, PAGE - 8), 8 };
	long skip = draw(seed, PAGE);

	if (draw(seed, 3))
		MUST(pread(arena.file, where.start + skip, where.pages * PAGE - skip, draw(seed, 64 * PAGE)));
	else
		MUST(process_vm_writev(getpid(), &from, 1, &to, 1, 0));
}

/* Whole page tables move in one step, and small pieces entry by entry. */
static inline void swap_regions(enum region first)
{
	char *places[] = { start_of(REGIONS), start_of(first), start_of(first + 1), start_of(REGIONS) };
	long size = region_pages[first] * PAGE;

	for (int step = 0; step < 3; step++)
		MUST(mremap(places[step + 1], size, size, MREMAP_MAYMOVE | MREMAP_FIXED, places[step]));
}

static inline void fork_child(uint64_t *seed)
{
	bool stays = draw(seed, 2);
	uint64_t own_seed = draw(seed, 1UL << 40);
	pid_t child = MUST(fork()), last = stays ? arena.sleeper : child;

	if (!child) {
		if (stays) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			rest();
		}
		/* The parent sees only the second. */
		touch(&own_seed, pick(&own_seed, SMALL, 8));
		touch(&own_seed, pick(&own_seed, SHARED, 2));
		_exit(0);
	}
	if (stays) {
		if (last)
			kill(last, SIGKILL);
		arena.sleeper = child;
	}
	while (last && waitpid(last, NULL, 0) < 0 && errno == EINTR)
		;
}

static inline void reshape(uint64_t *seed, enum weather weather)
{
	static const enum region discardable[] = { SMALL, CHURNED, HUGE, OF_FILE, TABLE_A };
	struct stretch any = pick(seed, discardable[draw(seed, COUNT(discardable))], 12);
	struct stretch churned = pick(seed, CHURNED, 12), *emptied = NULL;

	switch (draw(seed, 10)) {
	case 0 ... 1:
		MUST(madvise(any.start, any.pages * PAGE, MADV_DONTNEED));
		emptied = &any;
		break;
	case 2:
		MUST(munmap(churned.start, churned.pages * PAGE));
		/* fall through */
	case 3:
		map_at(churned.start, churned.pages, MAP_PRIVATE | (draw(seed, 3) ? MAP_ANON : 0), draw(seed, 64));
		emptied = &churned;
		break;
	case 4:
		swap_regions(weather == ROUGH || draw(seed, 4) ? PIECE_A : TABLE_A);
		break;
	case 5:
		MUST(mprotect(churned.start, churned.pages * PAGE, draw(seed, 2) ? PROT_NONE : PROT_READ));
		sched_yield();
		MUST(mprotect(churned.start, churned.pages * PAGE, READ_WRITE));
		break;
	case 6:
		if (arena.may_fork)
			fork_child(seed);
		break;
	case 7:
		any = pick(seed, SMALL, 4);
		if (weather == STORMY && !madvise(any.start, any.pages * PAGE, MADV_FREE))
			madvise(any.start, any.pages * PAGE, MADV_PAGEOUT);
		break;
	case 8:
		any = pick(seed, MERGED, 8);
		memset(any.start, 1 + draw(seed, 2), any.pages * PAGE);
		break;
	default:
		any = pick(seed, draw(seed, 2) ? SMALL : TABLE_B, 16);
		madvise(any.start, any.pages * PAGE, MADV_PAGEOUT);
	}
	if (emptied && weather == ROUGH)
		touch(seed, *emptied);
	else if (emptied && draw(seed, 2))
		(void)*(volatile char *)emptied->start;
}

/* These move pages and change no byte. */
static inline void stir(uint64_t *seed)
{
	int compact = draw(seed, 2) ? open("/proc/sys/vm/compact_memory", O_WRONLY) : -1;

	if (compact < 0) {
		madvise(start_of(HUGE), 512 * PAGE, MADV_COLLAPSE);
	} else {
		MUST(write(compact, "1", 1));
		close(compact);
	}
}

static inline void act(uint64_t *seed, enum weather weather)
{
	int roll = draw(seed, weather == CALM ? 80 : 100);
	enum region region = weather == CALM ? SMALL : draw(seed, REGIONS);

	if (roll < 80) {
		pthread_rwlock_rdlock(&arena.shape);
		(roll < 60 ? touch : fill)(seed, pick(seed, region, 2));
	} else {
		pthread_rwlock_wrlock(&arena.shape);
		if (roll < 99)
			reshape(seed, weather);
		else
			stir(seed);
	}
	pthread_rwlock_unlock(&arena.shape);
}
