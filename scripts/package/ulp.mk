# SPDX-License-Identifier: GPL-2.0
#
# Builds a ULP, C or Rust, against the installed ibal:
#
#	make -C /lib/modules/$(uname -r)/ibal M=$PWD [modules | modules_install | clean]

ifeq ($(filter /%,$(M)),)
$(error name the ULP's directory by its full path: make -C $(CURDIR) M=$$PWD)
endif

export KBUILD_EXTRA_SYMBOLS += $(CURDIR)/Module.symvers

.NOTPARALLEL:
.PHONY: modules modules_install clean
modules modules_install clean:
	@$(MAKE) --no-print-directory -C build $@ KCPPFLAGS='-I$(CURDIR)/include $(KCPPFLAGS)' \
		KRUSTFLAGS='-L $(CURDIR) --extern ibal $(KRUSTFLAGS)'
