/*
 * mapreduce KIND SIZE
 *
 * The six kinds of program in the Phoenix suite, on a small map-reduce for shared memory, with inputs
 * made from a seed.
 *
 *   histogram, string-match, word-count   KIB of input
 *   matrix-multiply                       the side of both matrices
 *   kmeans                                how many dimensions, clusters and points
 *   pca                                   the side of the matrix
 */
#include "application.h"

#define WORKERS 2
#define BUCKETS 16384
#define CHUNK 16384
#define WORD 16

struct value {
	struct value *next;
	long number;
};

struct key {
	struct key *next;
	uint64_t name;
	struct value *values;
};

static struct {
	void (*map)(struct key **table, long task);
	long first, end;
	struct key **tables[WORKERS];
} job;

static unsigned char *text;
static int *matrix, *other, *product;
static long side;

static void emit(struct key **table, uint64_t name, long number)
{
	struct key **place = &table[name % BUCKETS];
	struct value *value = allocate(sizeof(*value));

	while (*place && (*place)->name != name)
		place = &(*place)->next;
	if (!*place) {
		*place = allocate(sizeof(**place));
		(*place)->name = name;
	}
	*value = (struct value){ (*place)->values, number };
	(*place)->values = value;
}

static void *work(void *number)
{
	for (long task = job.first + (long)number; task < job.end; task += WORKERS)
		job.map(job.tables[(long)number], task);
	return NULL;
}

/* Adds up each key's values, and returns a checksum of the sums. */
static uint64_t reduce(struct key **table)
{
	uint64_t checksum = 0;

	for (long bucket = 0; bucket < BUCKETS; bucket++) {
		for (struct key *key = table[bucket]; key; key = key->next) {
			for (struct value *next; (next = key->values->next); release(next))
				*key->values = (struct value){ next->next, key->values->number + next->number };
			checksum += (key->name + 1) * key->values->number;
		}
	}
	return checksum;
}

static uint64_t map_reduce(void (*map)(struct key **, long), long first, long end)
{
	uint64_t checksum = 0;

	job.map = map;
	job.first = first;
	job.end = end;
	for (int worker = 0; worker < WORKERS; worker++)
		job.tables[worker] = job.tables[worker] ?: allocate(BUCKETS * sizeof(struct key *));
	in_parallel(WORKERS, work);
	for (int worker = 0; worker < WORKERS; worker++)
		checksum += reduce(job.tables[worker]);
	return checksum;
}

static void count_colours(struct key **table, long chunk)
{
	long counts[3 * 256] = { 0 };

	for (unsigned char *pixel = text + chunk * CHUNK; pixel + 3 <= text + (chunk + 1) * CHUNK; pixel += 3)
		counts[pixel[0]]++, counts[256 + pixel[1]]++, counts[512 + pixel[2]]++;
	for (int colour = 0; colour < 3 * 256; colour++)
		if (counts[colour])
			emit(table, colour, counts[colour]);
}

static void count_words(struct key **table, long chunk)
{
	uint64_t hash = 0;

	for (unsigned char *letter = text + chunk * CHUNK; letter < text + (chunk + 1) * CHUNK; letter++) {
		if (*letter != ' ')
			hash = hash * 31 + *letter;
		else if (hash)
			emit(table, hash, 1), hash = 0;
	}
}

/* Enciphers each word into a buffer of its own, and looks for four ciphers. */
static void match_words(struct key **table, long chunk)
{
	static const char *const wanted[] = { "ggggg", "kkkkkk", "sssssss", "hhhhhhhh" };
	unsigned char *letter = text + chunk * CHUNK, *end = letter + CHUNK;

	while (letter < end) {
		char *cipher = allocate_plain(WORD + 1);
		int length = 0;

		while (letter < end && length < WORD && *letter++ != ' ')
			cipher[length++] = letter[-1] + 5;
		cipher[length] = 0;
		for (int index = 0; index < 4; index++)
			if (!strcmp(cipher, wanted[index]))
				emit(table, index, 1);
		release(cipher);
	}
}

static void multiply_row(struct key **table, long row)
{
	long total = 0;

	for (long column = 0; column < side; column++) {
		int sum = 0;

		for (long step = 0; step < side; step++)
			sum += matrix[row * side + step] * other[step * side + column];
		total += product[row * side + column] = sum;
	}
	emit(table, row, total);
}

/* `other` holds the centres, and `product` each point's cluster. */
static void find_cluster(struct key **table, long point)
{
	long least = INT64_MAX;

	for (long cluster = 0; cluster < side; cluster++) {
		long distance = 0;

		for (long axis = 0; axis < side; axis++) {
			long step = matrix[point * side + axis] - other[cluster * side + axis];

			distance += step * step;
		}
		if (distance < least)
			least = distance, product[point] = cluster;
	}
	emit(table, product[point], least);
}

static void move_centres(void)
{
	for (long cluster = 0; cluster < side; cluster++) {
		long *sums = allocate((side + 1) * sizeof(*sums));

		for (long point = 0; point < side; point++)
			for (long axis = 0; product[point] == cluster && axis <= side; axis++)
				sums[axis] += axis < side ? matrix[point * side + axis] : 1;
		for (long axis = 0; sums[side] && axis < side; axis++)
			other[cluster * side + axis] = sums[axis] / sums[side];
		release(sums);
	}
}

/* `other` holds each row's mean. */
static void find_mean(struct key **table, long row)
{
	long sum = 0;

	for (long column = 0; column < side; column++)
		sum += matrix[row * side + column];
	emit(table, row, other[row] = sum / side);
}

static void find_covariances(struct key **table, long row)
{
	for (long second = row; second < side; second++) {
		long sum = 0;

		for (long column = 0; column < side; column++)
			sum += (matrix[row * side + column] - other[row]) * (matrix[second * side + column] - other[second]);
		emit(table, row * side + second, sum / side);
	}
}

/* Words of five to eight letters, of which there are some 17,000. */
static void make_text(long size, uint64_t *seed)
{
	text = allocate_plain(size + WORD);
	for (long at = 0; at < size;) {
		uint64_t choice = draw(seed), letters = 0x0101010101010101UL * ('a' + choice % 16) + (choice >> 4) % 16 * 256 +
							(choice >> 8) % 17 * 65536;
		int length = 5 + (choice >> 20) % 4;

		memcpy(text + at, &letters, 8);
		text[at + length] = ' ';
		at += length + 1;
	}
}

static int *make_matrix(long rows, uint64_t *seed)
{
	int *cells = allocate_plain(rows * side * sizeof(*cells));

	for (long cell = 0; cell < rows * side; cell++)
		cells[cell] = draw(seed) % 100;
	return cells;
}

static uint64_t run(const char *kind, const long sizes[3])
{
	static const struct {
		const char *name;
		void (*map)(struct key **, long);
	} kinds[] = {
		{ "histogram", count_colours },	     { "string-match", match_words }, { "word-count", count_words },
		{ "matrix-multiply", multiply_row }, { "kmeans", find_cluster },      { "pca", find_covariances },
	};
	uint64_t seed = 1, checksum = 0;
	long tasks = side = sizes[0], index = 0;

	while (strcmp(kinds[index].name, kind))
		if (++index == 6)
			errx(2, "no such kind");
	if (index < 3) {
		tasks = sizes[0] * 1024 / CHUNK;
		make_text(tasks * CHUNK, &seed);
	} else {
		matrix = make_matrix(side, &seed);
		other = make_matrix(kinds[index].map == find_covariances ? 1 : side, &seed);
		product = allocate_plain((kinds[index].map == multiply_row ? side : 1) * side * sizeof(*product));
	}
	if (kinds[index].map == find_covariances)
		checksum = map_reduce(find_mean, 0, side);
	for (int third = 0; third < 3; third++) {
		if (kinds[index].map == find_cluster) {
			checksum += map_reduce(find_cluster, 0, side);
			move_centres();
		} else {
			checksum += map_reduce(kinds[index].map, tasks * third / 3, tasks * (third + 1) / 3);
		}
		milestone();
	}
	return checksum;
}
