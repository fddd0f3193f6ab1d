// SPDX-License-Identifier: GPL-2.0
/*
 * Keeps ibal's time-outs from passing, each time that ibal is loaded, so that no result depends
 * on the machine's speed. Scripts read and set them through the parameters NAME_ms.
 */

#include <linux/module.h>

#include "env_internal.h"

static bool hold = true;
module_param(hold, bool, 0644);
MODULE_PARM_DESC(hold, "Hold the time-outs when ibal loads (default: yes)");

/* Valid if "saved". The parameter lock guards both. */
static struct ibal_timeouts original;
static bool saved;

/* Returns NULL if ibal is not loaded. Otherwise call symbol_put(). */
static struct ibal_timeouts *get_timeouts(void)
{
	struct ibal_timeouts *timeouts = symbol_get(ibal_timeouts);

	if (timeouts && !saved) {
		original = *timeouts;
		saved = true;
	}
	return timeouts;
}

static int access_timeout(const struct kernel_param *param, const char *from, char *to)
{
	struct ibal_timeouts *timeouts = get_timeouts();
	struct kernel_param field = *param;
	int result;

	if (!timeouts)
		return -ENODEV;
	field.arg = (char *)timeouts + (uintptr_t)param->arg;
	result = from ? param_set_uint(from, &field) : param_get_uint(to, &field);
	symbol_put(ibal_timeouts);
	return result;
}

static int set_timeout(const char *text, const struct kernel_param *param)
{
	return access_timeout(param, text, NULL);
}

static int get_timeout(char *text, const struct kernel_param *param)
{
	return access_timeout(param, NULL, text);
}

static const struct kernel_param_ops timeout_ops = { .set = set_timeout, .get = get_timeout };

#define TIMEOUT_PARAM(name) \
	module_param_cb(name##_ms, &timeout_ops, (void *)offsetof(struct ibal_timeouts, name), 0644)

TIMEOUT_PARAM(stuck);
TIMEOUT_PARAM(stall);
TIMEOUT_PARAM(add);
TIMEOUT_PARAM(flush);
TIMEOUT_PARAM(resolve);
TIMEOUT_PARAM(cm_event);
TIMEOUT_PARAM(reassembly);
TIMEOUT_PARAM(grace);
TIMEOUT_PARAM(registration);
TIMEOUT_PARAM(idle);
TIMEOUT_PARAM(response);
TIMEOUT_PARAM(ack);
TIMEOUT_PARAM(establish);

static void hold_timeouts(void)
{
	struct ibal_timeouts *timeouts;

	kernel_param_lock(THIS_MODULE);
	timeouts = hold ? get_timeouts() : NULL;
	if (timeouts) {
		memset32((u32 *)timeouts, NEVER_MS, sizeof(*timeouts) / sizeof(u32));
		/* It only logs, and what it logs explains a hang. */
		timeouts->stuck = original.stuck;
		/* It only decides which thread does a step. */
		timeouts->stall = original.stall;
		symbol_put(ibal_timeouts);
	}
	kernel_param_unlock(THIS_MODULE);
}

static int on_module(struct notifier_block *block, unsigned long state, void *module)
{
	if (state == MODULE_STATE_LIVE && !strcmp(((struct module *)module)->name, "ibal"))
		hold_timeouts();
	return NOTIFY_DONE;
}

static struct notifier_block module_notifier = { .notifier_call = on_module };

int timeouts_init(void)
{
	int error = register_module_notifier(&module_notifier);

	if (!error)
		hold_timeouts();
	return error;
}

/* A machine's own ibal outlives the tests. */
void timeouts_exit(void)
{
	struct ibal_timeouts *timeouts;

	unregister_module_notifier(&module_notifier);
	kernel_param_lock(THIS_MODULE);
	timeouts = get_timeouts();
	if (timeouts) {
		*timeouts = original;
		symbol_put(ibal_timeouts);
	}
	kernel_param_unlock(THIS_MODULE);
}
