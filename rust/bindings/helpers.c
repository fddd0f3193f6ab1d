// SPDX-License-Identifier: GPL-2.0
/* Callable forms of the macros and inline functions that Rust needs. They hold no logic. */

#include "headers.h"
#include "trace.h"

#include "helpers/cm.h"
#include "helpers/fmr.h"
#include "helpers/mad.h"
#include "helpers/mad_agent.h"
#include "helpers/mr.h"
#include "helpers/mr_pool.h"
#include "helpers/region.h"
#include "helpers/sys.h"
#include "helpers/verbs.h"

/* Last, since it renames calls of the RDMA core. */
#include <rdma/ibal_mr_pool.h>
