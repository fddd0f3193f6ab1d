// SPDX-License-Identifier: GPL-2.0

//! Pins on user memory, and their charge to `RLIMIT_MEMLOCK`.
//!
//! - [`PinnedPages`] owns pins, short-term or long-term, and charges nothing.
//! - [`UserPages`] is a long-term pin that is charged to the process's `pinned_vm`.
//! - [`prepare_driver_pin`] comes before a driver pins memory itself.
//!
//! A request that cannot fit in memory fails with `ENOMEM` before it can wake the OOM killer.

use super::{
    addr_range::AddrRange,
    address_space::{classify_fault, current_mm, MmId},
    memory::LargeVec,
    page::PagePtr,
    pin_caches,
    reclaim::{self, MemBudget},
};
use crate::bindings;
use kernel::{
    mm::{virt::flags::HUGETLB, Mm},
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{Atomic, Full, Relaxed},
    },
    task::might_sleep,
};

/// How many pages are pinned or unpinned between two chances to reschedule.
const PAGES_PER_CALL: usize = 512;

/// The count that `/proc/PID/status` shows as `VmPin`.
fn pinned_vm(mm: &Mm) -> &Atomic<i64> {
    // SAFETY: `mm` is valid, and every access to the field is atomic.
    unsafe { Atomic::from_ptr((&raw mut (*mm.as_raw()).__bindgen_anon_1.pinned_vm).cast()) }
}

/// Fails with `EDQUOT` if the calling process may not have that many pages pinned.
pub(crate) fn check_memlock_limit(pages: i64) -> Result {
    // SAFETY: Both calls only read the current task, and have no preconditions.
    let allowed = unsafe {
        pages <= (bindings::ibal_helper_memlock_limit() / PAGE_SIZE) as i64
            || bindings::capable(bindings::CAP_IPC_LOCK as c_int)
    };
    allowed.then_some(()).ok_or(EDQUOT)
}

/// Prepares for a driver to pin `range` of the calling process. Sleeps.
///
/// Evicts idle cache entries until `range` fits under the limit. Faults a large `range` in, since
/// the driver would not stop short of OOM. Fails like [`UserPages::pin`].
pub(crate) fn prepare_driver_pin(range: AddrRange, write: bool) -> Result {
    let task = current!();
    let pinned = pinned_vm(current_mm(task)?);
    let fits = || check_memlock_limit(pinned.load(Relaxed).saturating_add(range.pages() as i64));
    fits().or_else(|_| unpin_idle(range, write, &fits))?;
    if is_large(range) {
        check_pinnable(range, write)?;
    }
    Ok(())
}

/// Evicts the calling process's idle entries, one from each cache in turn, until `fits`. Sleeps.
///
/// Fails with `EDQUOT` if there are too few. If `range` cannot be pinned anyway, this fails with
/// that error, and evicts nothing.
#[cold]
fn unpin_idle(range: AddrRange, write: bool, fits: &dyn Fn() -> Result) -> Result {
    check_memlock_limit(range.pages() as i64)?;
    check_pinnable(range, write)?;
    let mm = MmId::current()?;
    loop {
        let mut unpinned = false;
        for cache in pin_caches::all() {
            cache.wait_for_unused(mm);
            if fits().is_ok() {
                return Ok(());
            }
            unpinned |= cache.unpin_one(mm);
        }
        if !unpinned {
            return fits();
        }
    }
}

/// Pins and unpins `range`. Sleeps. Fails like [`UserPages::pin`], but ignores the limit.
pub(crate) fn check_pinnable(range: AddrRange, write: bool) -> Result {
    PinnedPages::long_term(range, write).map(drop)
}

/// Fails with `E2BIG` if the machine has less memory than `range`.
pub(crate) fn check_fits_in_ram(range: AddrRange) -> Result {
    let fits = range.pages() <= reclaim::total_pages();
    fits.then_some(()).ok_or(E2BIG)
}

/// Whether faulting in all of `range` could use up the available memory.
fn is_large(range: AddrRange) -> bool {
    reclaim::check_mem_available(range.size()).is_err()
}

/// Fails with `ENOMEM` if there is too little memory to fault `range` in.
///
/// At best, the process's whole RSS and the mapped file's page cache are in `range` already.
fn check_can_fault_in(range: AddrRange) -> Result {
    let task = current!();
    let mm = current_mm(task)?;
    let mappings = mm.mmap_read_lock();
    // hugetlb pages are reserved in advance, and the pin itself reports a hole.
    let vma = mappings.vma_lookup(range.start());
    let Some(vma) = vma.filter(|vma| vma.flags() & HUGETLB == 0) else {
        return Ok(());
    };
    // SAFETY: `mm` is valid, and the helper only reads its counters.
    let mut present = unsafe { bindings::ibal_helper_get_mm_rss(mm.as_raw()) };
    // SAFETY: The mmap read lock keeps the VMA valid and unchanged.
    let file = unsafe { (*vma.as_ptr()).vm_file };
    if !file.is_null() {
        // SAFETY: The VMA holds a reference to its file.
        present += unsafe { bindings::ibal_helper_file_cached_pages(file) };
    }
    reclaim::check_mem_available(range.pages().saturating_sub(present) * PAGE_SIZE)
}

/// User pages, pinned. Dropping them sleeps.
///
/// # Invariants
///
/// Each of `pages` owns one pin.
pub(crate) struct PinnedPages {
    pages: LargeVec<PagePtr>,
    /// A device may write to the pages, so they are marked dirty when they are unpinned.
    pub(crate) writable: bool,
}

impl PinnedPages {
    pub(crate) fn with_capacity(count: usize) -> Result<Self> {
        Ok(Self {
            pages: LargeVec::with_capacity(count, GFP_KERNEL)?,
            writable: false,
        })
    }

    /// Pins `range` of the calling process with `FOLL_LONGTERM`. Sleeps.
    fn long_term(range: AddrRange, write: bool) -> Result<Self> {
        if is_large(range) {
            check_can_fault_in(range)?;
        }
        let budget = MemBudget::new(range.size());
        let mut pinned = Self::with_capacity(range.pages())?;
        pinned.writable = write;
        let flags = bindings::FOLL_LONGTERM | if write { bindings::FOLL_WRITE } else { 0 };
        match pinned.pin(range, flags, &budget) {
            Ok(_) => Ok(pinned),
            Err(error) if error == EFAULT => Err(classify_fault(range, write)),
            Err(error) => Err(error),
        }
    }

    /// Adds the pages of `range` of the calling process, with `FOLL_*` flags, and returns them.
    ///
    /// Sleeps. Fails with `EINTR`, `ENOMEM` or `EFAULT`. The last is also for a lack of capacity,
    /// and for a kernel thread.
    pub(crate) fn pin(
        &mut self,
        range: AddrRange,
        flags: u32,
        budget: &MemBudget,
    ) -> Result<&[PagePtr]> {
        let first = self.pages.len();
        if range.pages() > self.pages.capacity() - first || MmId::current().is_err() {
            return Err(EFAULT);
        }
        let mut done = 0;
        while done < range.pages() {
            budget.check()?;
            let start = range.whole_pages().start() + done * PAGE_SIZE;
            let count = (range.pages() - done).min(PAGES_PER_CALL) as c_int;
            let into = self.pages.spare_capacity_mut().as_mut_ptr().cast();
            // SAFETY: The task has an `mm`. There is room for `count` more page pointers.
            match unsafe { bindings::pin_user_pages_fast(start, count, flags, into) } {
                // SAFETY: That many pointers were written.
                // INVARIANT: Each has a pin.
                got @ 1.. => unsafe { self.pages.inc_len(got as usize) },
                0 => return Err(EFAULT),
                errno => return Err(Error::from_errno(errno)),
            }
            done = self.pages.len() - first;
            might_sleep();
        }
        self.pages.get(first..).ok_or(EFAULT)
    }

    /// Unpins the pages, and returns `true`, unless one must be marked dirty, which would sleep.
    /// Any context but NMI.
    pub(crate) fn try_unpin(&mut self) -> bool {
        if self.writable && !self.pages.iter().all(|page| page.is_dirty()) {
            return false;
        }
        // SAFETY: Each page owns a pin, and is forgotten below.
        unsafe { bindings::unpin_user_pages(self.pages.as_mut_ptr().cast(), self.pages.len()) };
        self.pages.clear();
        true
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        for chunk in self.pages.chunks_mut(PAGES_PER_CALL) {
            let (pages, count) = (chunk.as_mut_ptr().cast(), chunk.len());
            // SAFETY: Each page owns a pin, and a `PagePtr` is a page pointer.
            unsafe { bindings::unpin_user_pages_dirty_lock(pages, count, self.writable) };
            might_sleep();
        }
    }
}

/// Pages that are counted in a process's `pinned_vm` until this is dropped.
struct PinnedVmCharge {
    mm: ARef<Mm>,
    pages: i64,
}

impl Drop for PinnedVmCharge {
    fn drop(&mut self) {
        pinned_vm(&self.mm).add(-self.pages, Relaxed);
    }
}

/// A long-term pin on a range of a process, charged to its limit. Dropping it sleeps.
pub(crate) struct UserPages {
    pins: PinnedPages,
    charge: PinnedVmCharge,
    /// How many drivers' pins charge for the same pages. While there are any, `charge` is taken out
    /// of `pinned_vm`, so that ibal's own pin costs the process nothing more.
    driver_charges: Atomic<usize>,
}

impl UserPages {
    /// Pins `range` of the calling process. Sleeps.
    ///
    /// Fails with `ESRCH`, `E2BIG`, `EDQUOT`, `EFAULT`, `EACCES`, `EINTR` or `ENOMEM`.
    pub(crate) fn pin(range: AddrRange, write: bool) -> Result<Self> {
        check_fits_in_ram(range)?;
        let mm = ARef::from(&**current_mm(current!())?);
        let pages = range.pages() as i64;
        let before = pinned_vm(&mm).fetch_add(pages, Relaxed);
        let charge = PinnedVmCharge { mm, pages };
        let fits = || check_memlock_limit(pinned_vm(&charge.mm).load(Relaxed));
        check_memlock_limit(before.saturating_add(pages))
            .or_else(|_| unpin_idle(range, write, &fits))?;
        Ok(Self {
            pins: PinnedPages::long_term(range, write)?,
            charge,
            driver_charges: Atomic::new(0),
        })
    }

    pub(crate) fn pages(&self) -> &[PagePtr] {
        &self.pins.pages
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.pins.writable
    }

    pub(crate) fn mm_id(&self) -> MmId {
        MmId::of(&self.charge.mm)
    }

    /// Whether the calling process maps exactly these pages at `range`, with the rights. Sleeps.
    pub(crate) fn are_mapped_at(&self, range: AddrRange, write: bool) -> Result<bool> {
        match PinnedPages::long_term(range, write) {
            Ok(now) => Ok(now.pages[..] == self.pins.pages[..]),
            Err(error) if error == EFAULT || error == EACCES => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Suspends the charge, since a driver is about to pin and charge the same pages.
    pub(crate) fn begin_driver_charge(&self) {
        if self.driver_charges.fetch_add(1, Full) == 0 {
            pinned_vm(&self.charge.mm).add(-self.charge.pages, Relaxed);
        }
    }

    /// Undoes one [`UserPages::begin_driver_charge`].
    pub(crate) fn end_driver_charge(&self) {
        if self.driver_charges.fetch_sub(1, Full) == 1 {
            pinned_vm(&self.charge.mm).add(self.charge.pages, Relaxed);
        }
    }
}
