#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a task that sleeps in the kernel for good.
#
# kernels: debug
# timeout: 25
# shellcheck source=tests/lib.sh
. "${0%/*}/../../lib.sh"

plan 1
check "the module loads" load_module ibal_fault fault=hang
