# SPDX-License-Identifier: GPL-2.0
#
# The commands for people. Kbuild itself reads the file "Kbuild".

MAKEFLAGS += --no-print-directory
.DEFAULT_GOAL := $(if $(KDIR),modules,help)
.PHONY: help demo test lint fmt bench modules ulp install clean

define HELP
With a toolchain and kernels of their own, which they set up on first use:
  make demo                  serve rping from ibal, in a guest on Debian's stock kernel
  make test [T=SUITE]        lint, then every suite on both kernels
  make lint                  the formatter, linters and type checker alone
  make fmt                   format the Rust sources
  make bench [T=CASE]        measure ibal beside the kernel's own C
  make modules               build ibal, the samples and the test modules in build/KERNEL
  make ulp M=DIR             build your own ULP, C or Rust, against ibal
  scripts/vm -- COMMAND      run COMMAND in a guest; --help lists the options
test, lint, modules and ulp take KERNEL=stock or KERNEL=debug.

For your own kernel, with your own tools (add LLVM=1 if Clang built it):
  make KDIR=DIR              build ibal.ko in build/RELEASE/rust
  make KDIR=DIR install      install it, and in /lib/modules/RELEASE/ibal what ULPs build
                             against; DESTDIR or INSTALL_MOD_PATH sets another root

  make clean                 remove build/; the cache (IBAL_CACHE, or ~/.cache/ibal) stays
endef

help:
	@:$(info $(HELP))

demo:
	@scripts/vm --kernel stock -- samples/demo.sh

test:
	@tests/run $(KERNEL:%=--kernel %) $(T)

lint:
	@tests/run $(KERNEL:%=--kernel %) lint

fmt:
	@scripts/sources rust | xargs -rd '\n' scripts/in-toolchain rustfmt

bench:
	@set -f; tests/bench/run $(T)

ulp:
	@scripts/ulp '$(or $(KERNEL),stock)' '$(M)'

clean:
	rm -rf build

ifneq ($(filter install,$(MAKECMDGOALS)),)
KDIR ?= /lib/modules/$(shell uname -r)/build
endif

ifeq ($(KDIR),)

modules:
	@scripts/build '$(or $(KERNEL),stock)'

else

release = $(shell cut -d'"' -f2 $(KDIR)/include/generated/utsrelease.h 2>/dev/null)
output = $(CURDIR)/build/$(or $(release),kdir)
kbuild = -C $(KDIR) M=$(CURDIR) MO=$(output)
root = $(if $(DESTDIR)$(INSTALL_MOD_PATH),$(abspath $(DESTDIR)$(INSTALL_MOD_PATH)))
for_ulps = $(root)/lib/modules/$(release)/ibal

modules:
	@scripts/check-kernel '$(KDIR)'
	@mkdir -p $(output)
	@$(MAKE) $(kbuild) modules

install: modules
	@$(MAKE) $(kbuild) INSTALL_MOD_PATH=$(root) modules_install
	install -D -m 644 -t $(for_ulps)/include/rdma rust/include/rdma/*.h
	install -m 644 -t $(for_ulps) $(output)/Module.symvers $(output)/rust/*.rmeta
# Kbuild skips depmod where the kernel tree has no System.map.
	$(if $(root),,depmod $(release))

endif
