// SPDX-License-Identifier: GPL-2.0
/* The settings of a test run. This module does not depend on ibal, which tests unload. */

#include <kunit/test.h>
#include <kunit/test-bug.h>
#include <linux/module.h>

#include "env_internal.h"

struct ibal_test_env ibal_test_env;
EXPORT_SYMBOL_GPL(ibal_test_env);

module_param_named(time_limit, ibal_test_env.time_limit, uint, 0444);
module_param_string(device, ibal_test_env.device, sizeof(ibal_test_env.device), 0444);
module_param_string(ip4, ibal_test_env.ip4, sizeof(ibal_test_env.ip4), 0444);
module_param_string(ip6, ibal_test_env.ip6, sizeof(ibal_test_env.ip6), 0444);
module_param_string(siw_device, ibal_test_env.siw_device, sizeof(ibal_test_env.siw_device), 0444);
module_param_string(siw_ip4, ibal_test_env.siw_ip4, sizeof(ibal_test_env.siw_ip4), 0444);
module_param_named(old_rxe, ibal_test_env.old_rxe, bool, 0444);
module_param_named(mock_only, ibal_test_env.mock_only, bool, 0444);

static char *left_out[32];
static unsigned int left_out_count;
module_param_array(left_out, charp, &left_out_count, 0444);

bool ibal_test_is_left_out(void)
{
	struct kunit *test = kunit_get_current_test();

	return test && match_string((const char **)left_out, left_out_count, test->name) >= 0;
}
EXPORT_SYMBOL_GPL(ibal_test_is_left_out);

void ibal_test_skip(const char *reason)
{
	struct kunit *test = kunit_get_current_test();

	if (test && test->status != KUNIT_FAILURE)
		kunit_mark_skipped(test, "%s", reason);
}
EXPORT_SYMBOL_GPL(ibal_test_skip);

static int __init env_init(void)
{
	int error;

	if (!ibal_test_env.time_limit) {
		pr_err("ibal_test_env: time_limit is missing; a test script loads this module\n");
		return -EINVAL;
	}
	error = irq_poll_fix_init();
	if (error)
		return error;
	error = siw_accept_init();
	if (error)
		goto undo_irq_poll;
	error = mad_close_init();
	if (error)
		goto undo_siw_accept;
	error = timeouts_init();
	if (!error)
		return 0;
	mad_close_exit();
undo_siw_accept:
	siw_accept_exit();
undo_irq_poll:
	irq_poll_fix_exit();
	return error;
}
module_init(env_init);

static void __exit env_exit(void)
{
	timeouts_exit();
	mad_close_exit();
	siw_accept_exit();
	irq_poll_fix_exit();
}
module_exit(env_exit);

MODULE_DESCRIPTION("Settings for ibal's test modules");
MODULE_LICENSE("GPL");
