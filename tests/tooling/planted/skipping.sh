#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
#
# Planted: a skip.
#
# host: yes
. "${0%/*}/../runner/host.sh"

skip_all "a planted skip"
