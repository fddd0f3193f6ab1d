# SPDX-License-Identifier: GPL-2.0

obj-m += rust/

ifeq ($(IBAL_WERROR),y)
subdir-ccflags-y += -Werror
KBUILD_RUSTFLAGS += -Dwarnings
endif

ifeq ($(IBAL_EXTRAS),y)
obj-m += samples/ tests/

export IBAL_SRC := $(abspath $(src))
export IBAL_OBJ := $(abspath $(obj))

# ULPs in Rust need ibal's crate metadata first.
$(obj)/samples $(obj)/tests: $(obj)/rust
endif
