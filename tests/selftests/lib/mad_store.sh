# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Drives the sample ibal_mad_store. Source it after common.sh.

_request=/sys/kernel/config/ibal_mad_store/request

# ask ADDRESS KEY [TEXT]: prints the text of the response. The shell's own echo would split a long
# line into several writes.
ask() { dd of=$_request bs=4k iflag=fullblock conv=notrunc status=none <<<"$*" && cat $_request; }

# stores ADDRESS SIZE...: sets a key for each size, and then gets them all.
stores() {
	local address=$1 texts=() size key
	for size in "${@:2}"; do
		key=${#texts[@]}
		texts+=("$(head -c "$size" /dev/urandom | base64 -w 0 | head -c "$size")")
		[ "$(ask "$address" "$key" "${texts[key]}")" = "${texts[key]}" ] ||
			{ echo "a Set of $size bytes has the wrong response"; return 1; }
	done
	for key in "${!texts[@]}"; do
		[ "$(ask "$address" "$key")" = "${texts[key]}" ] ||
			{ echo "a Get of ${#texts[key]} bytes has the wrong response"; return 1; }
	done
}
