/* SPDX-License-Identifier: GPL-2.0 */
/* The ways to pin an item. Each stops compiling if the item changes. */

#ifndef IBAL_TESTS_PINS_H
#define IBAL_TESTS_PINS_H

#include <linux/build_bug.h>
#include <linux/compiler.h>
#include <linux/container_of.h>
#include <linux/stringify.h>

/* The kernel makes an incompatible pointer an error. This also links to the function. */
#define FUNCTION(name, type) \
	static const struct { typeof(type) *address; } __UNIQUE_ID(pin) __used = { name }

/* Through pointers, so that qualifiers count. */
#define FIELD(owner, name, type) \
	static_assert(__same_type(typeof_member(owner, name) *, typeof(type) *))

#define DEFINED(type)		static_assert(sizeof(type))
#define VALUE(name, value)	static_assert((name) == (value))
#define ALIAS(name, other)	static_assert(!__builtin_strcmp(__stringify(name), #other))

#endif /* IBAL_TESTS_PINS_H */
