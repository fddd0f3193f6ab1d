// SPDX-License-Identifier: GPL-2.0
/* The mock provider's protection information: only in memory, with CRC guards. */

#include <linux/crc-t10dif.h>
#include <linux/t10-pi.h>

#include "internal.h"

static void note(struct mock_mr *mr, u8 checks, enum ib_sig_err_type type, u32 expected, u32 actual,
		 u64 offset)
{
	if (!(mr->ib.sig_attrs->check_mask & checks) || expected == actual ||
	    mr->status.fail_status)
		return;
	mr->status.fail_status = IB_MR_CHECK_SIG_STATUS;
	mr->status.sig_err = (struct ib_sig_err){ type, expected, actual, offset, mr->key };
}

/* Neither a block nor its protection may cross a page. */
void mock_protect(struct mock_mr *mr, bool written)
{
	const struct ib_t10_dif_domain *dif;

	if (!mr || !mr->protection || mr->ib.sig_attrs->mem.sig_type != IB_SIG_TYPE_T10_DIF)
		return;
	dif = &mr->ib.sig_attrs->mem.sig.dif;
	for (u32 block = 0, at = 0; at < mr->length; block++, at += dif->pi_interval) {
		struct mock_range data = { mr->ib.pd, mr->key, mr->iova };
		struct mock_range meta = { mr->ib.pd, MOCK_DMA_LKEY, mr->protection };
		struct t10_pi_tuple *tuple = (void *)mock_locate(meta, block * sizeof(*tuple));
		u16 guard = crc_t10dif(mock_locate(data, at), dif->pi_interval);
		u32 ref_tag = dif->ref_tag + (dif->ref_remap ? block : 0);
		u16 mask = dif->apptag_check_mask;

		if (written)
			*tuple = (struct t10_pi_tuple){
				cpu_to_be16(guard), cpu_to_be16(dif->app_tag), cpu_to_be32(ref_tag),
			};
		note(mr, IB_SIG_CHECK_GUARD, IB_SIG_BAD_GUARD, guard, be16_to_cpu(tuple->guard_tag),
		     at);
		note(mr, IB_SIG_CHECK_APPTAG, IB_SIG_BAD_APPTAG, dif->app_tag & mask,
		     be16_to_cpu(tuple->app_tag) & mask, at);
		note(mr, IB_SIG_CHECK_REFTAG, IB_SIG_BAD_REFTAG, ref_tag,
		     be32_to_cpu(tuple->ref_tag), at);
	}
}
