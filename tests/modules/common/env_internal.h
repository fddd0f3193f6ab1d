/* SPDX-License-Identifier: GPL-2.0 */

#ifndef IBAL_TESTS_ENV_INTERNAL_H
#define IBAL_TESTS_ENV_INTERNAL_H

#include "env.h"

int timeouts_init(void);
void timeouts_exit(void);
int irq_poll_fix_init(void);
void irq_poll_fix_exit(void);
int mad_close_init(void);
void mad_close_exit(void);
int siw_accept_init(void);
void siw_accept_exit(void);

#endif /* IBAL_TESTS_ENV_INTERNAL_H */
