# SPDX-License-Identifier: GPL-2.0
#
# Usage: awk -f reuse.awk KERNEL_BINDINGS OUR_BINDINGS
#
# Prints our bindings without the types that the kernel crate has, so that those
# are the kernel crate's, and are not compiled twice. RDMA types stay, since the
# kernel crate only declares the few that it has.

# The word of `text` that follows the first match of `before`.
function word_after(before, text) {
	if (!match(text, before))
		return ""
	text = substr(text, RSTART + RLENGTH)
	return match(text, /^[A-Za-z0-9_]+/) ? substr(text, 1, RLENGTH) : ""
}

FNR == NR {
	name = word_after("^pub (struct|union|type) ", $0)
	if (name != "" && name !~ /^(__Bindgen|__Incomplete|ib_|rdma_)/)
		known[name] = 1
	next
}

{ item = item $0 "\n" }

# An item ends on an unindented line.
/^([^ #].*)?[;}]$/ {
	name = word_after("(^|\n)(pub (struct|union|type|const [A-Za-z0-9_]+:)|impl) ", item)
	if (name == "")
		name = word_after("\"Size of ", item)
	if (!(name in known))
		printf "%s", item
	item = ""
}

END { printf "%s", item }
