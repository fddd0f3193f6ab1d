# SPDX-License-Identifier: GPL-2.0
#
# Writes each C or Rust code block of the pages, in braces, to DIR/PAGE-N.c or
# DIR/PAGE-N.rs, and prints that file's name. N counts a page's blocks.

function end_block() {
	if (file)
		print "}" >file
	file = ""
}

FNR == 1 { end_block(); count = 0 }
file && NF && match($0, /[^ ]/) <= indent { end_block() }
file && !/^ *:[a-z-]+:( |$)/ { print >file }

/^ *\.\. code(-block)?:: (c|rust)$/ {
	indent = index($0, ".")
	name = FILENAME
	gsub(/.*\/|\.rst$/, "", name)
	name = name "-" ++count ($NF == "c" ? ".c" : ".rs")
	print name
	file = dir "/" name
	print "{" >file
}

END { end_block() }
