# SPDX-License-Identifier: GPL-2.0
#
# The events keep their fields, which now come from ibal's description of the MR.

s/mr->mr_ibmr->res\.id/mr->mr_desc.id/
s/mr->mr_handle/mr->mr_desc.rkey/
s/mr->mr_length/mr->mr_desc.length/
s/mr->mr_offset\|mr->mr_sg->dma_address/mr->mr_desc.address/
s/mr->mr_nents/PFN_UP(offset_in_page(mr->mr_desc.address) + mr->mr_desc.length)/
