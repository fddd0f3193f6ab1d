# SPDX-License-Identifier: GPL-2.0
#
# The commands for people. Kbuild itself reads the file "Kbuild".

MAKEFLAGS += --no-print-directory
.DEFAULT_GOAL := $(if $(KDIR),modules,help)
.NOTPARALLEL:
.PHONY: help modules demo clean

define HELP
With a toolchain and kernels of their own, set up on first use:
  make demo               serve rping from ibal, in a guest on Debian's stock kernel
  make modules            ibal, the samples and the test modules [KERNEL=stock|debug]
  make clean              remove build/; the cache stays
endef

help:
	@:$(info $(HELP))

modules:
	@scripts/build '$(or $(KERNEL),stock)'

demo:
	@scripts/vm --kernel stock -- samples/demo.sh

clean:
	rm -rf build
