// SPDX-License-Identifier: GPL-2.0
/* Fails the build if the C compiler lays a structure out differently from bindgen. */

#include "headers.h"
#include "layout_generated.h"
