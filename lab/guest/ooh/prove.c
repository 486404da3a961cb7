/*
 * prove [-o] [-t] [-b] [-p] [-s SEED] [-r ROUNDS | -u FILE] METHOD...
 *
 * Has threads change an arena at random, and compares each page with a copy to see whether libooh named
 * it. Each method gets a tracker with a copy of its own, and every second one tracks only ranges.
 *
 *   -o  the threads run in another process    -b  ignores some ranges, to show that a miss is seen
 *   -t  has a page of hugetlbfs               -u  goes on until the file exists
 *   -p  the threads keep to different processors
 */
#include "arena.h"

#include <ooh.h>
#include <sys/param.h>

#include "stopwatch.h"

#define WRITERS 3
#define STEPS 12
#define COLLECTIONS_IN_A_RACE 3

struct tally {
	long changed, named;
};

struct witness {
	struct ooh_tracker *tracker;
	char *copy, lapse[200];
	/* Without changes, its copy must be right already. */
	struct ooh_changes *changes;
	bool takes_part;
	/* Whether all since its last comparison was calm. */
	bool is_calm;
	struct tally calm, stormy;
	long missed;
};

static struct {
	pthread_barrier_t begin, end;
	enum weather weather;
	/* With none, the writers go on until they are stopped. */
	int steps;
	_Atomic bool is_stopping;
	_Atomic long acts;
} *plan;

static struct witness witnesses[8];
static int witness_count, memory;
static bool is_blind, is_spread;

static void *write_on(void *number)
{
	uint64_t seed = (uint64_t)number;
	cpu_set_t own = { { 1UL << seed % MIN(sysconf(_SC_NPROCESSORS_ONLN), WRITERS) } };

	if (is_spread)
		MUST(sched_setaffinity(0, sizeof(own), &own));
	for (;;) {
		pthread_barrier_wait(&plan->begin);
		for (int step = 0; plan->steps ? step < plan->steps : !plan->is_stopping; step++) {
			long time = TIMED(act(&seed, plan->weather));

			plan->acts++;
			/* It wakes at any point of a collection, and leaves that half of a processor. */
			if (!plan->steps)
				usleep(draw(&seed, 1 + MIN(time, 20000000) * 2 * WRITERS / 1000));
		}
		pthread_barrier_wait(&plan->end);
	}
	return NULL;
}

static void start_writers(uint64_t seed)
{
	pthread_t thread;

	make_arena(seed);
	for (long writer = 0; writer < WRITERS; writer++)
		pthread_create(&thread, NULL, write_on, (void *)(seed * 1000 + writer));
}

/* What the writers do to it is of no interest. */
static char *make_copy(void)
{
	char *copy = MUST(mmap(NULL, REGIONS * STRIDE, READ_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0));

	madvise(copy, REGIONS * STRIDE, MADV_DONTFORK);
	madvise(copy, REGIONS * STRIDE, MADV_NOHUGEPAGE);
	return copy;
}

static void read_pages(void *into, enum region region, long first, long count)
{
	if (pread(memory, into, count * PAGE, (off_t)start_of(region) + first * PAGE) != count * PAGE)
		err(1, "cannot read region %d", region);
}

static struct ooh_changes *collect(struct witness *witness)
{
	struct ooh_changes *changes = ooh_collect(witness->tracker);
	const char *lapse;

	if (!changes)
		errx(1, "%s", ooh_error());
	lapse = changes->lapse ?: "";
	if (strcmp(lapse, witness->lapse))
		printf("%s: %s%s\n", changes->method, *lapse ? "lapse: " : "complete again", lapse);
	snprintf(witness->lapse, sizeof(witness->lapse), "%s", lapse);
	return changes;
}

static bool is_named(const struct ooh_changes *changes, uint64_t address)
{
	return ooh_changed(changes, address) && !(is_blind && address / PAGE % 97 == 0);
}

/* A page that is unmapped just now must be named again later. */
static void copy_named(struct witness *witness)
{
	struct ooh_changes *changes = collect(witness);

	witness->takes_part = true;
	for (enum region region = 0; region < REGIONS; region++)
		for (uint64_t at = region * STRIDE; at < region * STRIDE + region_pages[region] * PAGE; at += PAGE)
			if (is_named(changes, ARENA + at) && pread(memory, witness->copy + at, PAGE, ARENA + at) < 0 &&
			    errno != EIO)
				err(1, "cannot read a page");
	ooh_free_changes(changes);
}

static void compare(struct witness *witness, enum region region, long page, const char *truth, int round)
{
	const struct ooh_changes *changes = witness->changes;
	struct tally *tally = witness->is_calm ? &witness->calm : &witness->stormy;
	uint64_t at = region * STRIDE + page * PAGE;
	bool has_changed = memcmp(witness->copy + at, truth, PAGE);
	bool named = changes && is_named(changes, ARENA + at);

	if (has_changed && !named && witness->missed++ < 10)
		printf("%s missed page %ld of region %d in round %d\n", ooh_method(witness->tracker), page, region, round);
	if (has_changed)
		memcpy(witness->copy + at, truth, PAGE);
	if (changes && !changes->lapse && (!witness->is_calm || region == SMALL)) {
		tally->changed += has_changed;
		tally->named += named;
	}
}

static void compare_all(int round)
{
	static char truth[16][PAGE];
	struct witness *witness, *end = witnesses + witness_count;

	for (enum region region = 0; region < REGIONS; region++) {
		for (long page = 0; page < region_pages[region]; page++) {
			if (page % COUNT(truth) == 0)
				read_pages(truth, region, page, MIN((long)COUNT(truth), region_pages[region] - page));
			for (witness = witnesses; witness < end; witness++)
				if (witness->takes_part)
					compare(witness, region, page, truth[page % COUNT(truth)], round);
		}
	}
	for (witness = witnesses; witness < end; witness++) {
		witness->is_calm |= witness->takes_part;
		ooh_free_changes(witness->changes);
		witness->changes = NULL;
	}
}

static void begin(enum weather weather, int steps)
{
	plan->weather = weather;
	plan->steps = steps;
	plan->is_stopping = false;
	for (int index = 0; index < witness_count; index++)
		witnesses[index].is_calm &= weather == CALM;
	pthread_barrier_wait(&plan->begin);
}

/* The writers stand still for the collection. A tracker may sit a round out. */
static void take_turns(uint64_t *seed, enum weather weather, int round)
{
	begin(weather, STEPS);
	pthread_barrier_wait(&plan->end);
	for (int index = 0; index < witness_count; index++)
		if ((witnesses[index].takes_part = !index || draw(seed, 4)))
			witnesses[index].changes = collect(&witnesses[index]);
	compare_all(round);
}

/* The writers run on while pages are collected and copied. */
static void race(enum weather weather, int round)
{
	begin(weather, 0);
	for (int turn = 0; turn <= COLLECTIONS_IN_A_RACE; turn++) {
		for (long acts = plan->acts; plan->acts < acts + STEPS;)
			usleep(200);
		if (turn == COLLECTIONS_IN_A_RACE) {
			plan->is_stopping = true;
			pthread_barrier_wait(&plan->end);
		}
		for (int index = 0; index < witness_count; index++)
			copy_named(&witnesses[index]);
	}
	compare_all(round);
}

static void make_plan(void)
{
	pthread_barrierattr_t shared;

	plan = (void *)map(1, READ_WRITE, MAP_SHARED, -1);
	pthread_barrierattr_init(&shared);
	pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(&plan->begin, &shared, WRITERS + 1);
	pthread_barrier_init(&plan->end, &shared, WRITERS + 1);
}

static void add_witness(pid_t pid, const char *method)
{
	struct witness *witness = &witnesses[witness_count];
	struct ooh_range ranges[REGIONS];

	for (enum region region = 0; region < REGIONS; region++)
		ranges[region] = (struct ooh_range){ (uint64_t)start_of(region),
						     (uint64_t)start_of(region) + region_pages[region] * PAGE - 1 };
	witness->tracker = ooh_start(pid, strcmp(method, "auto") ? method : NULL, ranges, witness_count++ % 2 ? REGIONS : 0, 0);
	if (!witness->tracker)
		errx(1, "%s", ooh_error());
	witness->copy = make_copy();
	for (enum region region = 0; region < REGIONS; region++)
		read_pages(witness->copy + region * STRIDE, region, 0, region_pages[region]);
}

int main(int count, char **words)
{
	uint64_t seed = 1;
	int rounds = 12, option;
	const char *last_file = NULL;
	bool is_other = false, sees_moves = true, has_missed = false;
	pid_t pid = getpid();
	char path[40];

	while ((option = getopt(count, words, "otbps:r:u:")) != -1) {
		is_other |= option == 'o';
		is_blind |= option == 'b';
		is_spread |= option == 'p';
		arena.has_hugetlb |= option == 't';
		seed = option == 's' ? strtoull(optarg, NULL, 10) : seed;
		rounds = option == 'r' ? atoi(optarg) : rounds;
		last_file = option == 'u' ? optarg : last_file;
	}
	if (optind == count || count - optind > (int)COUNT(witnesses))
		errx(2, "name one to eight methods");
	setlinebuf(stdout);
	make_plan();
	arena.may_fork = true;
	if (!is_other || !(pid = MUST(fork()))) {
		prctl(PR_SET_PDEATHSIG, is_other ? SIGKILL : 0);
		start_writers(seed);
		if (is_other)
			rest();
	}
	begin(CALM, 1);
	pthread_barrier_wait(&plan->end);
	sprintf(path, "/proc/%d/mem", pid);
	memory = MUST(open(path, O_RDONLY));
	for (; optind < count; optind++) {
		add_witness(is_other ? pid : 0, words[optind]);
		sees_moves &= !strcmp(words[optind], "spml") || !strcmp(words[optind], "epml");
	}
	puts("started");
	for (int round = 0; last_file ? access(last_file, F_OK) : round < rounds; round++) {
		if (round % 4 == 2)
			race(sees_moves ? STORMY : ROUGH, round);
		else
			take_turns(&seed, round % 4 == 1 ? CALM : STORMY, round);
	}
	for (struct witness *witness = witnesses; witness < witnesses + witness_count; witness++) {
		printf("result %s missed %ld calm %ld %ld stormy %ld %ld\n", ooh_method(witness->tracker),
		       witness->missed, witness->calm.changed, witness->calm.named, witness->stormy.changed,
		       witness->stormy.named);
		has_missed |= witness->missed;
		ooh_stop(witness->tracker);
	}
	return has_missed;
}
