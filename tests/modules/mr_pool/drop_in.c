// SPDX-License-Identifier: GPL-2.0

#include "calls.h"

const struct calls drop_in_calls = CALLS("drop_in");
