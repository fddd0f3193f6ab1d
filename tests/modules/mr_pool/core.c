// SPDX-License-Identifier: GPL-2.0

#include "calls.h"

const struct calls core_calls = CALLS("core");
