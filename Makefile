# SPDX-License-Identifier: GPL-2.0
#
# The commands for people. Kbuild itself reads the file "Kbuild".

MAKEFLAGS += --no-print-directory
.DEFAULT_GOAL := $(if $(KDIR),modules,help)
.PHONY: help demo test test-all test-device test-kernels test-ports test-package soak lint fmt bench doc deb
.PHONY: modules ulp install uninstall clean kselftest-install

define HELP
With a toolchain and kernels of their own, which they set up on first use:
  make demo                  run rping, NVMe, NFS and OpenSM with ibal, in a guest on Debian's kernel
  make test [T=SUITE]        lint, the API checks, each feature's suite, and the demo
  make test-all              those on both kernels, the stress runs, and the tests of the tooling
  make test-kernels [T=ROW]  other series, compilers, architectures and distributions
  make test-ports            run the kernel's NFS, NVMe and SRP clients on ibal, and count their lines
  make test-package [T=deb|git]
                             install ibal both ways on a fresh Debian, and use it
  make soak [MINUTES=20] [SEED=N] [KERNEL=kcsan]
                             everything at once, while links, QPs, CPUs and ULPs come and go
  make lint                  the formatter, linters and type checker alone
  make fmt                   format the Rust sources
  make bench [T=CASE] [PROFILE=1]
                             measure ibal beside the kernel's own C
  make doc                   the manual, with the C and Rust references, in build/doc/html
  make modules               build ibal, the samples and the test modules in build/KERNEL
  make ulp M=DIR             build your own ULP, C or Rust, against ibal
  make kselftest-install DESTDIR=DIR
                             install the kselftest, with its programs and modules
  scripts/vm -- COMMAND      run COMMAND in a guest; --help lists the options
test, lint, modules, ulp and kselftest-install take KERNEL=stock or KERNEL=debug, or a variant such
as debug-6.18, stock-rt or stock-arm64-16k.

For your own kernel, with your own tools (add LLVM=1 if Clang built it):
  make KDIR=DIR              build ibal.ko in build/RELEASE/rust
  make install               install it, and in /lib/modules/RELEASE/ibal what ULPs build against
  make uninstall             remove both
  make kselftest-install KDIR=DIR DESTDIR=DIR
                             install the kselftest for that kernel
  make test-device DEVICE=NAME [ADDRESS=IP]
                             run it here, on your RDMA adapter, and write a report in build/
  make deb                   make a DKMS package for Debian, in build/
install and uninstall take DESTDIR. For them and test-device, KDIR is the running kernel's by default.
Where KDIR lacks the Rust metadata, the build makes it from Debian's source package, or from
LINUX_SOURCE=DIR|TARBALL.

  make clean                 remove build/; the cache (IBAL_CACHE, or ~/.cache/ibal) stays
endef

help:
	@:$(info $(HELP))

demo:
	@[ -n "$$IBAL_PREBUILT" ] || scripts/build stock -s IBAL_EXTRAS='common mad_ping rping nvme nfs nvme_target mock subnet'
	@scripts/vm --kernel stock --no-build -- samples/demo.sh

test:
	@tests/run $(KERNEL:%=--kernel %) $(T)

test-all:
	@tests/run --all $(KERNEL:%=--kernel %) $(T)

test-kernels:
	@tests/kernels/run $(T)

test-ports:
	@tests/run --all $(KERNEL:%=--kernel %) ports
	@cat build/ports.tsv

test-package:
	@tests/run --results build/results-package $(or $(T),package)

soak:
	@tests/stress/soak/run

lint:
	@tests/run $(KERNEL:%=--kernel %) lint

fmt:
	@scripts/sources rust | xargs -rd '\n' scripts/in-toolchain rustfmt

bench:
	@set -f; tests/bench/run $(T)

doc:
	@scripts/doc

deb:
	@scripts/package/make-deb build

ulp:
	@scripts/ulp '$(or $(KERNEL),stock)' '$(M)'

clean:
	rm -rf build

ifneq ($(filter install uninstall test-device,$(MAKECMDGOALS)),)
KDIR ?= /lib/modules/$(shell uname -r)/build
endif

ifeq ($(KDIR),)

modules:
	@scripts/build '$(or $(KERNEL),stock)'

kselftest-install:
	@scripts/kselftest-install "$$DESTDIR" cached '$(or $(KERNEL),stock)'

else

release = $(shell cut -d'"' -f2 $(KDIR)/include/generated/utsrelease.h 2>/dev/null)
output = $(CURDIR)/build/$(or $(release),kdir)
config = $(KDIR)/.config
include scripts/package/rustc.mk
export RUSTC := $(RUSTC)
kbuild = -C $(output)/kernel M=$(CURDIR) MO=$(output) RUSTC='$(RUSTC)'
root = $(if $(DESTDIR)$(INSTALL_MOD_PATH),$(abspath $(DESTDIR)$(INSTALL_MOD_PATH)))
installed = $(root)/lib/modules/$(or $(release),$(error $(KDIR) is not a prepared kernel tree))

# The package makes that directory a link.
refuse_package = $(if $(shell find $(installed)/ibal -maxdepth 0 -type l 2>/dev/null), \
	$(error the package ibal-dkms has installed ibal for $(release); remove that first))
# Kbuild skips depmod where the kernel tree has no System.map.
depmod = $(if $(root),,depmod $(release))

modules:
	@$(if $(and $(release),$(filter install,$(MAKECMDGOALS))),$(refuse_package))
	@scripts/prepare-kernel '$(KDIR)' $(output)/kernel
	@$(MAKE) $(kbuild) modules

install: modules
	@$(MAKE) $(kbuild) INSTALL_MOD_PATH=$(root) INSTALL_MOD_DIR=updates modules_install
	scripts/package/install-ulp-files $(output) $(installed)/ibal
	$(depmod)

kselftest-install: modules
	+@scripts/kselftest-install "$$DESTDIR" own '$(KDIR)' $(output)

test-device:
	@test -n "$$DEVICE" || { echo 'error: name the adapter: make test-device DEVICE=NAME' >&2; false; }
	@$(MAKE) KDIR='$(KDIR)' DESTDIR=$(output)/kselftest kselftest-install
	@$(if $(filter 0,$(shell id -u)),,sudo) env IBAL_ADDRESS="$$ADDRESS" \
		$(output)/kselftest/ibal/report "$$DEVICE" build/report.txt

uninstall:
	@$(refuse_package)
	rm -rf $(installed)/ibal $(installed)/updates/rust/ibal.ko*
	@rmdir $(installed)/updates/rust $(installed)/updates 2>/dev/null || true
	$(depmod)

endif
