// SPDX-License-Identifier: GPL-2.0
/* Runs a story once for each fault that it can meet, and judges each round. */

#define pr_fmt(text) "sweep: " text

#include <linux/module.h>
#include <linux/seq_buf.h>

#include "internal.h"

/* More uses than any call has. */
#define NEVER		1000000
#define MAX_BAD_ROUNDS	3

static char *only;
module_param(only, charp, 0644);
MODULE_PARM_DESC(only, "The stories to sweep, with commas between; by default all");

struct module *ibal_module;

struct call {
	const char *text;
	const char *expected;
	/* In the round without a fault. */
	unsigned int uses[FAULT_KINDS];
	unsigned int injected[FAULT_KINDS];
	unsigned int errors;
};

static struct {
	const struct sweep_story *story;
	const char *device;
	struct call calls[24];
	unsigned int call_count, rounds, bad_rounds;
	struct census before;
} progress;

static struct round {
	/* The call whose @nth use of @kind fails; none in the round that finds the calls. */
	struct call *target;
	int kind, nth, left;
	bool injected, noticed, bad;
	/* The call that has begun. */
	struct call *call;
} round;

static bool has_word(const char *list, const char *word)
{
	for (const char *at = list; (at = strstr(at, word)); at++) {
		if ((at == list || strchr(" ,", at[-1])) && strchr(" ,", at[strlen(word)]))
			return true;
	}
	return false;
}

static int name_length(const struct call *call)
{
	return strcspn(call->text, "(");
}

void sweep_complain(const char *what, int line)
{
	round.bad = true;
	if (round.target)
		pr_err("wrong: %s (line %d), in the round for %s %d of %.*s\n", what, line,
		       faults[round.kind].name, round.nth, name_length(round.target),
		       round.target->text);
	else
		pr_err("wrong: %s (line %d), without a fault\n", what, line);
}
EXPORT_SYMBOL_GPL(sweep_complain);

static void complain_of(const struct call *call, const char *what, long number)
{
	char complaint[128];

	snprintf(complaint, sizeof(complaint), "%.*s %s %ld", name_length(call), call->text, what,
		 number);
	sweep_complain(complaint, __LINE__);
}

static bool device_has(int kind)
{
	return strstarts(progress.device, faults[kind].devices);
}

void sweep_begin(const char *text, const char *expected)
{
	struct call *call = progress.calls;

	while (call->text && call->text != text)
		call++;
	if (!call->text && ENSURE(progress.call_count + 1 < ARRAY_SIZE(progress.calls))) {
		*call = (struct call){ text, expected };
		progress.call_count++;
	}
	round.call = call;
	if (call == round.target)
		fault_swap(round.kind, round.left);
	for (int kind = 0; !round.target && kind < FAULT_KINDS; kind++)
		fault_swap(kind, device_has(kind) ? NEVER : 0);
}
EXPORT_SYMBOL_GPL(sweep_begin);

/* Nothing can be tried again on a key that the device would not kill. */
static bool is_final(long error)
{
	return round.injected && faults[round.kind].countdown == &ibal_mock.fail_dereg_mr &&
	       (error == -ENOTRECOVERABLE || error == -EIO);
}

/*
 * A caller waits out a lack of memory, so that must not read as anything else. A time-out means
 * that the fault lost a wake-up.
 */
static bool names_the_cause(long error)
{
	if (error == -ETIMEDOUT)
		return false;
	return round.kind != FAULT_MEMORY || error == -ENOMEM || error == -EAGAIN;
}

bool sweep_end(long result)
{
	struct call *call = round.call;
	bool injected = false;

	if (call == round.target && round.left) {
		round.left = fault_swap(round.kind, 0);
		injected = !round.left;
		round.injected = injected;
		round.noticed = kmalloc_failed() || IS_ERR_VALUE(result);
	}
	for (int kind = 0; !round.target && kind < FAULT_KINDS; kind++) {
		if (device_has(kind))
			call->uses[kind] += NEVER - fault_swap(kind, 0);
	}
	if (!IS_ERR_VALUE(result))
		return false;
	call->errors += injected;
	if (is_final(result))
		return false;
	/* Another provider's errnos are its own. */
	if (!injected || (strstarts(progress.device, "mock") && !names_the_cause(result)))
		complain_of(call, injected ? "gives the errno" : "has no cause to give", result);
	return injected;
}
EXPORT_SYMBOL_GPL(sweep_end);

/* Returns whether the fault was reached. */
static bool run_round(struct call *target, int kind, int nth)
{
	const struct sweep_story *story = progress.story;
	bool kept;

	round = (struct round){ .target = target, .kind = kind, .nth = nth, .left = nth };
	story->run(story, progress.device);
	census_expect(&progress.before, OBJECTS, OBJECTS);
	kept = ibal_mock_reap();
	if (story->tidy)
		story->tidy(kept);
	/* What a live key leads to stays mapped and pinned, and so keeps its objects' memory. */
	census_expect(&progress.before, kept ? PDS : HANDLES, kept ? MOCK_MRS : PINS);
	if (kept || round.bad)
		census_take(&progress.before);
	progress.rounds++;
	progress.bad_rounds += round.bad;
	return round.injected;
}

static void sweep_kind(struct call *call, int kind)
{
	bool allocates = kind == FAULT_MEMORY || kind == FAULT_BACKGROUND;

	for (int nth = 1; progress.bad_rounds < MAX_BAD_ROUNDS; nth++) {
		if (!run_round(call, kind, nth))
			return;
		call->injected[kind]++;
		/* A page that a slab wanted may have taken the fault in the allocation's stead. */
		for (int again = 0; allocates && !round.noticed && again < 2; again++)
			run_round(call, kind, nth);
		if (!allocates && nth == call->uses[kind])
			return;
	}
}

static void sweep_call(struct call *call)
{
	DECLARE_SEQ_BUF(counts, 256);
	int missing = !!*call->expected;
	unsigned long start = jiffies;

	for (const char *at = call->expected; *at; at++)
		missing += *at == ' ';
	for (int kind = 0; kind < FAULT_KINDS; kind++) {
		bool expected = has_word(call->expected, faults[kind].name);

		if (call->uses[kind] || (expected && device_has(kind)))
			sweep_kind(call, kind);
		if (call->injected[kind])
			seq_buf_printf(&counts, " %s=%u", faults[kind].name, call->injected[kind]);
		missing -= expected && (call->injected[kind] || !device_has(kind));
	}
	missing -= has_word(call->expected, "none") && !call->injected[FAULT_MEMORY];
	if (missing && progress.bad_rounds < MAX_BAD_ROUNDS) {
		pr_err("wrong: %.*s was to meet \"%s\"\n", name_length(call), call->text,
		       call->expected);
		progress.bad_rounds++;
	}
	pr_info("call %.*s ms=%u errors=%u%s\n", name_length(call), call->text,
		jiffies_to_msecs(jiffies - start), call->errors, seq_buf_str(&counts));
}

static void sweep_on(const struct sweep_story *story, const char *device)
{
	unsigned long start = jiffies;

	memset(&progress, 0, sizeof(progress));
	progress.story = story;
	progress.device = device;
	round = (struct round){};
	if (ENSURE(!census_open() && sweep_device(device))) {
		census_take(&progress.before);
		run_round(NULL, 0, 0);
	}
	if (round.bad || !ENSURE(progress.call_count))
		progress.bad_rounds = MAX_BAD_ROUNDS;
	for (int at = 0; at < progress.call_count && progress.bad_rounds < MAX_BAD_ROUNDS; at++)
		sweep_call(&progress.calls[at]);
	census_close();
	pr_info("%s %s on %s: %u rounds, %u ms\n", progress.bad_rounds ? "fail" : "pass",
		story->name, device, progress.rounds, jiffies_to_msecs(jiffies - start));
}

void sweep(const struct sweep_story *story)
{
	char devices[64], *rest = devices;

	if (only && !has_word(only, story->name))
		return;
	strscpy(devices, story->devices);
	while (rest) {
		const char *name = strsep(&rest, " ");

		sweep_on(story, strcmp(name, "under_test") ? name : ibal_test_env.device);
	}
}
EXPORT_SYMBOL_GPL(sweep);

static int __init sweeper_init(void)
{
	struct kobject *ibal = kset_find_obj(THIS_MODULE->mkobj.kobj.kset, "ibal");
	struct ib_device *bouncing;
	int err;

	if (!ibal)
		return -ENOENT;
	/* It stays, since this module depends on it. */
	ibal_module = container_of(ibal, struct module_kobject, kobj)->mod;
	kobject_put(ibal);
	err = census_open();
	bouncing = sweep_device("mock_bounce");
	census_close();
	return err ?: bouncing ? faults_init(bouncing) : -ENODEV;
}
module_init(sweeper_init);

static void sweeper_exit(void)
{
	faults_exit();
}
module_exit(sweeper_exit);

MODULE_DESCRIPTION("Fails each allocation and each verb under ibal's calls in turn");
MODULE_LICENSE("GPL");
