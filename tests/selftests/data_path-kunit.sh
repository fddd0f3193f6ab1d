#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Messages, transfers, chains, atomic operations, SRQs and polled CQs.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
make_siw
run_kunit ibal_data_path_rust_kunit \
	ibal_atomics ibal_messages ibal_polling ibal_srqs ibal_transfers
