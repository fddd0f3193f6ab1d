# SPDX-License-Identifier: GPL-2.0
#
# Turns the layout assertions for our types into C. Anonymous types, and fields that
# bindgen renamed, have no name in C; the offsets around them cover them.

BEGIN { RS = ";" }

match($0, /pub (struct|union) [A-Za-z0-9_]+ /) {
	split(substr($0, RSTART, RLENGTH), word, " ")
	tag[word[3]] = word[2]
}

match($0, /"(Size of|Offset of field:) [A-Za-z0-9_:]+"/) {
	count = split(substr($0, RSTART + 1, RLENGTH - 2), word, " ")
	if (word[count] !~ /^(ib|ibal|rdma|mmu)_/ || word[count] ~ /__bindgen|_$/ || !match($0, /[0-9]+usize,?[ \n]*\]$/))
		next
	value = substr($0, RSTART) + 0
	if (split(word[count], name, "::") == 2)
		printf "static_assert(offsetof(%s %s, %s) == %d);\n", tag[name[1]], name[1], name[2], value
	else
		printf "static_assert(sizeof(%s %s) == %d);\n", tag[name[1]], name[1], value
	found++
}

END {
	if (!found) {
		print "layout.awk: bindgen's output has no layout assertions" > "/dev/stderr"
		exit 1
	}
}
