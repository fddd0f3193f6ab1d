/* SPDX-License-Identifier: GPL-2.0 */

#ifndef IBAL_TESTS_UNDER_TEST_H
#define IBAL_TESTS_UNDER_TEST_H

#include "common/env.h"

/* The machine's other adapters are left alone. */
static inline bool is_under_test(struct ib_device *device)
{
	const char *name = dev_name(&device->dev);

	return !strcmp(name, ibal_test_env.device) || !strcmp(name, ibal_test_env.siw_device);
}

#endif /* IBAL_TESTS_UNDER_TEST_H */
