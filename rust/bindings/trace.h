/* SPDX-License-Identifier: GPL-2.0 */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM ibal

#if !defined(_IBAL_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define _IBAL_TRACE_H

#include <linux/tracepoint.h>

TRACE_EVENT(ibal_object,
	    TP_PROTO(u64 id, const char *type, const char *owner, const char *state),
	    TP_ARGS(id, type, owner, state),
	    TP_STRUCT__entry(__field(u64, id)
			     __string(type, type)
			     __string(owner, owner)
			     __string(state, state)),
	    TP_fast_assign(__entry->id = id;
			   __assign_str(type);
			   __assign_str(owner);
			   __assign_str(state);),
	    TP_printk("%s id=%llu owner=%s state=%s", __get_str(type), __entry->id,
		      __get_str(owner), __get_str(state))
);

TRACE_EVENT(ibal_mr,
	    TP_PROTO(u64 pool, u32 rkey, const char *state),
	    TP_ARGS(pool, rkey, state),
	    TP_STRUCT__entry(__field(u64, pool)
			     __field(u32, rkey)
			     __string(state, state)),
	    TP_fast_assign(__entry->pool = pool;
			   __entry->rkey = rkey;
			   __assign_str(state);),
	    TP_printk("pool=%llu rkey=%#x state=%s", __entry->pool, __entry->rkey, __get_str(state))
);

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#undef TRACE_INCLUDE_FILE
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
