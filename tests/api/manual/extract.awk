# SPDX-License-Identifier: GPL-2.0
#
# Writes each C or Rust code block of the pages, reStructuredText or Markdown, in braces, to
# DIR/PAGE-N.c or DIR/PAGE-N.rs, and prints that file's name. N counts a page's blocks.

# The block ends at a line that starts in or before `column`, or at a closing fence.
function begin_block(language, column) {
	indent = column
	name = FILENAME
	gsub(/.*\/|\.(rst|md)$/, "", name)
	name = name "-" ++count (language == "c" ? ".c" : ".rs")
	print name
	file = dir "/" name
	print "{" >file
}

function end_block() {
	if (file)
		print "}" >file
	file = ""
}

FNR == 1 { end_block(); count = 0 }
file && NF && (match($0, /[^ ]/) <= indent || /^```$/) { end_block() }
file && !/^ *:[a-z-]+:( |$)/ { print >file }

/^ *\.\. code(-block)?:: (c|rust)$/ { begin_block($NF, index($0, ".")) }
/^```(c|rust)$/ { begin_block(substr($0, 4), 0) }

END { end_block() }
