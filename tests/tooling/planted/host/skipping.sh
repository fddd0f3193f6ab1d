#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a skip.
# shellcheck source=tests/lib.sh
. "${0%/*}/../../lib.sh"

skip_all "a planted skip"
