// SPDX-License-Identifier: GPL-2.0

//! Wrappers for kernel facilities that the kernel crate lacks, or has in too slow a form.
//!
//! Nothing here knows about RDMA or the object tree. [`read_once`], [`atomic_ptr`], [`cpu`] and
//! [`flags_lock`] duplicate parts of the kernel crate to avoid calls into C. They are for hot paths
//! only.

pub(crate) mod active_ref;
pub(crate) mod address_map;
pub(crate) mod address_space;
pub(crate) mod callback;
pub(crate) mod completion;
pub(crate) mod context;
pub(crate) mod cpu;
pub(crate) mod debugfs;
pub(crate) mod flags_lock;
pub(crate) mod inline_fn;
pub(crate) mod intervals;
pub(crate) mod page;
pub(crate) mod read_once;

pub(crate) mod addr_range;
pub(crate) mod atomic_ptr;
pub(crate) mod hash_table;
pub(crate) mod log;
pub(crate) mod memory;
pub(crate) mod module;
pub(crate) mod pin_caches;
pub(crate) mod pinning;
pub(crate) mod promise;
pub(crate) mod random;
pub(crate) mod reclaim;
pub(crate) mod shrinker;
pub(crate) mod timeout;
pub(crate) mod trace;
pub(crate) mod watchdog;
pub(crate) mod work;

pub(crate) use work::{threads, work_slots};
