# SPDX-License-Identifier: GPL-2.0
#
# ibal's kselftest. "make kselftest-install" at the top runs this, and adds the modules.
#
#   LINUX_SOURCE   the kernel's source, for lib.mk
#   MODULES        a directory "modules" to install, with RELEASE/*.ko in it
#   MORE_PROGRAMS  a directory with the sources of other programs to build

LINUX_SOURCE ?= /lib/modules/$(shell uname -r)/source

program_dirs := programs $(MORE_PROGRAMS)
vpath %.c $(program_dirs)

TEST_PROGS := $(sort $(wildcard *.sh))
TEST_PROGS_EXTENDED := report
TEST_FILES := lib $(MODULES)
TEST_GEN_FILES := $(basename $(notdir $(wildcard $(program_dirs:=/*.c))))
LOCAL_HDRS := $(wildcard $(program_dirs:=/*.h) $(MORE_PROGRAMS:=/../*.h) ../modules/regions/*.h)

CFLAGS += -O2 -g -Wall -Wextra -Werror -pthread
LDLIBS += -Wl,--as-needed -libumad -lrdmacm -libverbs

include $(LINUX_SOURCE)/tools/testing/selftests/lib.mk

# A program whose source is gone must not go on passing tests.
.PHONY: prune
prune:
	$(if $(filter $(CURDIR),$(OUTPUT)),$(error OUTPUT is the source))
	@$(RM) $(filter-out $(TEST_GEN_FILES),$(wildcard $(OUTPUT)/*))
