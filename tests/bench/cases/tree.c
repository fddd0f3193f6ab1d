// SPDX-License-Identifier: GPL-2.0
/* Tearing down a client with args[0] alias domains. It runs once for each set-up. */

#include <linux/slab.h>

#include "bench.h"

struct tree {
	struct ibal_client *client;
	struct ibal_domain **domains;
	size_t size;
};

static int tree_setup(void *state, const struct bench_env *env)
{
	struct tree *tree = state;
	int error = 0;

	tree->client = env->client;
	tree->domains = kvzalloc_objs(*tree->domains, env->args[0]);
	if (!tree->domains)
		return -ENOMEM;
	while (!error && tree->size < env->args[0])
		error = bench_keep(tree->domains[tree->size++], ibal_domain_shared(env->device));
	return error;
}

/* An object's memory goes with its last handle, so the puts are part of the cost. */
static int tree_close(void *state, struct bench_thread *thread, u64 count)
{
	struct tree *tree = state;

	if (count != 1 || !ibal_is_live(tree->client))
		return -EINVAL;
	ibal_client_close(ibal_get(tree->client));
	for (; tree->size; tree->size--) {
		if (ibal_is_live(tree->domains[tree->size - 1]))
			return -EBUSY;
		ibal_put(tree->domains[tree->size - 1]);
	}
	return 0;
}

static void tree_finish(void *state)
{
	struct tree *tree = state;

	while (tree->size)
		ibal_put(tree->domains[--tree->size]);
	kvfree(tree->domains);
}

const struct bench_loop bench_tree_loops[] = {
	{ "c/teardown", sizeof(struct tree), tree_setup, tree_close, tree_finish },
	{}
};
