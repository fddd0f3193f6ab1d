// SPDX-License-Identifier: GPL-2.0
/* Rust cannot export a symbol, so this file does it for the names that Kbuild lists. */

#include <linux/export.h>

#define IBAL_EXPORT(symbol) extern int symbol; EXPORT_SYMBOL_GPL(symbol)

#include "exports_generated.h"
