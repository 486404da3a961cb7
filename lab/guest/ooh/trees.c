/*
 * trees gcbench ARRAY KEPT STRETCH
 *
 * The work of GCBench: a tree of depth STRETCH that is dropped at once, a tree of depth KEPT and an array
 * of ARRAY numbers that live on, and short-lived trees of each even depth, built from the root and from
 * the leaves.
 */
#include "application.h"

struct node {
	struct node *left, *right;
	int payload[2];
};

static long nodes_of(long depth)
{
	return (2L << depth) - 1;
}

static struct node *join(struct node *left, struct node *right)
{
	struct node *node = allocate(sizeof(*node));

	node->left = left;
	node->right = right;
	return node;
}

static struct node *from_leaves(long depth)
{
	return depth ? join(from_leaves(depth - 1), from_leaves(depth - 1)) : join(NULL, NULL);
}

/* Old nodes come to point at young ones, which is what a write barrier is for. */
static struct node *from_root(struct node *root, long depth)
{
	if (depth) {
		root->left = join(NULL, NULL);
		root->right = join(NULL, NULL);
		from_root(root->left, depth - 1);
		from_root(root->right, depth - 1);
	}
	return root;
}

static uint64_t drop(struct node *node)
{
	uint64_t count = node ? 1 + drop(node->left) + drop(node->right) : 0;

	release(node);
	return count;
}

static uint64_t run(const char *kind, const long sizes[3])
{
	long length = sizes[0], kept_depth = sizes[1], stretch = sizes[2];
	uint64_t checksum = strlen(kind) + drop(from_leaves(stretch));
	struct node *kept = from_root(join(NULL, NULL), kept_depth);
	double *numbers = allocate_plain(length * sizeof(*numbers));

	for (long index = 0; index < length / 2; index++)
		numbers[index] = 1.0 / (index + 1);
	for (int third = 0; third < 3; third++) {
		for (long depth = 4 + 2 * third; depth <= kept_depth; depth += 6)
			for (long round = 2 * nodes_of(stretch) / nodes_of(depth); round; round--)
				checksum += drop(from_root(join(NULL, NULL), depth)) + drop(from_leaves(depth));
		milestone();
	}
	return checksum + drop(kept) + (uint64_t)(1 / numbers[length / 4]);
}
