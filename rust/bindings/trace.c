// SPDX-License-Identifier: GPL-2.0
/* Defines the tracepoints. */

#define CREATE_TRACE_POINTS
#include "trace.h"

/* For the code that ULPs in Rust inline. */
EXPORT_TRACEPOINT_SYMBOL_GPL(ibal_mr);
