#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# FMRs from C: releases that kill the key, and the calls with a callback.
#
# tags: dma
. "${0%/*}/lib/common.sh"
. "$SELFTESTS/lib/kunit.sh"

need_link
run_kunit ibal_fmr_async_kunit \
	ibal_fmr_async
