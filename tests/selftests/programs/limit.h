/* SPDX-License-Identifier: GPL-2.0 */
/* The one limit of every wait, which only a hang reaches. Both functions give seconds. */

#ifndef IBAL_TESTS_LIMIT_H
#define IBAL_TESTS_LIMIT_H

#include <err.h>
#include <stdlib.h>
#include <time.h>

static inline long time_limit(void)
{
	const char *text = getenv("TIME_LIMIT");

	if (!text || atol(text) <= 0)
		errx(2, "set TIME_LIMIT to a number of seconds");
	return atol(text);
}

static inline long uptime(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec;
}

#endif /* IBAL_TESTS_LIMIT_H */
