# SPDX-License-Identifier: GPL-2.0
#
# Prints the Rust code blocks of the files' doc comments as an array of ("FILE:LINE", closure).
# As in rustdoc, a line that starts with "# " is code that the reader does not see.

BEGIN { print "[" }
END { print "]" }

!sub(/^ *\/\/[\/!] ?/, "") { next }

/^```/ {
	if (example)
		print "Ok(())\n}),"
	example = !fenced && /^```(rust)?$/
	fenced = !fenced
	if (example) {
		file = FILENAME
		sub(/.*\/rust\//, "rust/", file)
		printf "(\"%s:%d\", |#[allow(unused_variables)] rig| {\n", file, FNR
	}
	next
}

example {
	sub(/^ *# /, "")
	print
}
