# SPDX-License-Identifier: GPL-2.0
#
# Each tests/programs/NAME.c becomes build/programs/NAME, on the guest's PATH.

CFLAGS := -O2 -g -Wall -Wextra -Werror -D_GNU_SOURCE -pthread -MMD -MP
LDLIBS := -Wl,--as-needed -libumad -lrdmacm -libverbs

programs := $(patsubst tests/%.c,build/%,$(wildcard tests/programs/*.c))

# A program whose source is gone must not go on passing tests.
.PHONY: all
all: $(programs)
	@rm -f $(filter-out $(programs) $(programs:=.d),$(wildcard build/programs/*))

build/programs/%: tests/programs/%.c scripts/programs.mk
	@mkdir -p $(@D)
	@$(if $(findstring s,$(firstword -$(MAKEFLAGS))),,echo '  CC      $@')
	@$(CC) $(CFLAGS) -o $@ $< $(LDLIBS)

-include $(programs:=.d)
