# SPDX-License-Identifier: GPL-2.0

obj-m += rust/

ifeq ($(IBAL_WERROR),y)
subdir-ccflags-y += -Werror
KBUILD_RUSTFLAGS += -Dwarnings
endif

# The kernel has KCSAN watch only C, and its target for rustc lacks the sanitizer. So run
# LLVM's pass by hand.
ifeq ($(CONFIG_KCSAN)$(IBAL_KCSAN),yy)
KBUILD_RUSTFLAGS += -Cpasses=tsan $(addprefix -Cllvm-args=-,force-attribute=sanitize_thread \
	tsan-distinguish-volatile=1 tsan-compound-read-before-write=1 \
	tsan-instrument-func-entry-exit=0)
endif

# IBAL_EXTRAS chooses samples and test modules: "all", or names of directories in their paths.
ifneq ($(IBAL_EXTRAS),)
obj-m += samples/ tests/

extras := $(patsubst $(src)/%Kbuild,%,$(wildcard \
	$(addprefix $(src)/,$(addsuffix /Kbuild,samples/* samples/*/* tests/* tests/*/* tests/*/*/*))))
export IBAL_DIRS := $(foreach dir,$(extras), \
	$(if $(filter $(IBAL_EXTRAS),all $(subst /, ,$(dir))),$(dir)))
export IBAL_SRC := $(abspath $(src))
export IBAL_OBJ := $(abspath $(obj))

# ULPs in Rust need ibal's crate metadata first.
$(obj)/samples $(obj)/tests: $(obj)/rust
endif
