// SPDX-License-Identifier: GPL-2.0

//! The calling process's address space, and hearing of changes to it.

use super::{addr_range::AddrRange, cpu, log::log_err};
use crate::bindings;
use kernel::{
    error::to_result,
    mm::{virt::flags, Mm, MmWithUser},
    prelude::*,
    task::CurrentTask,
    types::Opaque,
};

/// Names an address space without holding it, and so only while something else does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MmId(usize);

impl MmId {
    pub(crate) const KERNEL: Self = Self(0);

    #[inline]
    pub(crate) fn of(mm: &Mm) -> Self {
        Self(mm.as_raw().addr())
    }

    /// That of the calling process. Fails with `ESRCH` in a kernel thread.
    #[inline]
    pub(crate) fn current() -> Result<Self> {
        // SAFETY: The current task is valid, and only it changes its `mm`.
        let mm = unsafe { (*cpu::current_task()).mm };
        (!mm.is_null()).then_some(Self(mm.addr())).ok_or(ESRCH)
    }

    /// For hashing only.
    #[inline]
    pub(crate) fn bits(self) -> u64 {
        self.0 as u64
    }
}

/// Fails with `ESRCH` in a kernel thread.
#[inline]
pub(super) fn current_mm(task: &CurrentTask) -> Result<&MmWithUser> {
    task.mm().ok_or(ESRCH)
}

/// Fails with `EFAULT` if `range` of the calling process has a hole, and with `EACCES` if a mapping
/// there lacks the rights. Sleeps.
pub(crate) fn check_mapped(range: AddrRange, write: bool) -> Result {
    let task = current!();
    let needed = if write { flags::WRITE } else { flags::READ };
    let (mappings, mut address) = (current_mm(task)?.mmap_read_lock(), range.start());
    while address <= range.last() {
        match mappings.vma_lookup(address) {
            None => return Err(EFAULT),
            Some(vma) if vma.flags() & needed == 0 => return Err(EACCES),
            Some(vma) => address = vma.end(),
        }
    }
    Ok(())
}

/// Tells why the calling process's `range` gave `EFAULT`: that again for a hole or for memory that
/// cannot be pinned, and `EACCES` for a mapping without the rights.
#[cold]
pub(crate) fn classify_fault(range: AddrRange, write: bool) -> Error {
    check_mapped(range, write).err().unwrap_or_else(|| {
        let why = "is past the end of its file, or of a kind that cannot be pinned for long";
        log_err!(EFAULT, "user memory {}", why)
    })
}

/// What a [`IntervalNotifier`] tells.
pub(crate) trait IntervalOps: Send + Sync {
    /// Pages of the span are about to be unmapped, replaced or protected, or the process is ending.
    ///
    /// This runs inside the memory allocator and under spinlocks: it must not allocate or sleep.
    fn changed(&self);
}

#[repr(C)]
struct Subscription<T> {
    notifier: Opaque<bindings::mmu_interval_notifier>,
    target: T,
}

/// An MMU notifier on a span. It keeps its [`MmId`] from naming another address space.
///
/// Pages that are pinned after [`IntervalNotifier::new`] are the ones that the process sees, until `changed`
/// is first called. The pinning itself may cause that call. Dropping a watch sleeps, and must not
/// happen in reclaim or under a lock that `changed` takes.
///
/// # Invariants
///
/// The notifier is inserted.
pub(crate) struct IntervalNotifier<T>(Pin<KBox<Subscription<T>>>);

// SAFETY: Any thread may remove a notifier.
unsafe impl<T: Send> Send for IntervalNotifier<T> {}

impl<T: IntervalOps> IntervalNotifier<T> {
    const OPS: &bindings::mmu_interval_notifier_ops = &bindings::mmu_interval_notifier_ops {
        invalidate: Some(Self::invalidate),
        invalidate_start: None,
        invalidate_finish: None,
    };

    /// Watches `range` of the calling process. Sleeps.
    pub(crate) fn new(range: AddrRange, target: T) -> Result<Self> {
        // Pinning would strip a tag, and changes are reported without one.
        // SAFETY: The helper only computes.
        if unsafe { bindings::ibal_helper_untagged_addr(range.start()) } != range.start() {
            return Err(log_err!(EFAULT, "a user address has a tag"));
        }
        let notifier = Opaque::zeroed();
        let subscription = KBox::pin(Subscription { notifier, target }, GFP_KERNEL)?;
        let (task, range) = (current!(), range.whole_pages());
        let mm = current_mm(task)?.as_raw();
        let notifier = (&raw const *subscription).cast_mut().cast();
        // SAFETY: The notifier is the first field, and stays in place until `drop` removes it. The
        // caller is a user of `mm`.
        to_result(unsafe {
            bindings::mmu_interval_notifier_insert(
                notifier,
                mm,
                range.start(),
                range.size(),
                Self::OPS,
            )
        })?;
        // A change that began earlier is not reported, so it must end before anything is pinned.
        // SAFETY: The notifier is inserted.
        unsafe { bindings::mmu_interval_read_begin(notifier) };
        // INVARIANT: As above.
        Ok(Self(subscription))
    }

    pub(crate) fn target(&self) -> &T {
        &self.0.target
    }

    /// # Safety
    ///
    /// `notifier` is that of a live `IntervalNotifier<T>`.
    unsafe extern "C" fn invalidate(
        notifier: *mut bindings::mmu_interval_notifier,
        _range: *const bindings::mmu_notifier_range,
        sequence: c_ulong,
    ) -> bool {
        // This makes `mmu_interval_read_begin` wait for the end of the change. It needs no lock,
        // since `changed` takes the place of `mmu_interval_read_retry`.
        // SAFETY: The notifier is inserted, and `sequence` is the one that we were given.
        unsafe { bindings::ibal_helper_mmu_interval_set_seq(notifier, sequence) };
        // SAFETY: The notifier starts a `Subscription<T>`, and removing it waits for this call.
        unsafe { &(*notifier.cast::<Subscription<T>>()).target }.changed();
        true
    }
}

impl<T> Drop for IntervalNotifier<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::mmu_interval_notifier_remove(self.0.notifier.get()) };
    }
}
