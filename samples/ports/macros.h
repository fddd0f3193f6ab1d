/* SPDX-License-Identifier: GPL-2.0 */
/* Annotations that Coccinelle has to skip. */

#define ____cacheline_aligned_in_smp
#define __counted_by(member)
#define __exit
#define __guarded_by(lock)
#define __init
#define noinline
