#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a task that sleeps in the kernel for good.
#
# timeout: 25
. "${0%/*}/../../selftests/lib/common.sh"

plan 1
check "the module loads" load_module ibal_fault fault=hang
