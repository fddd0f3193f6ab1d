// SPDX-License-Identifier: GPL-2.0

//! Long-term pins on user memory, and their charge to the locked-memory limit.

use super::{
    addr_range::AddrRange,
    address_space::{classify_fault, current_mm, MmId},
    memory::LargeVec,
    page::PagePtr,
    pin_caches,
    reclaim::{self, Budget},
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

/// The pages between two chances to reschedule.
const CHUNK: usize = 512;

/// The count that `/proc/PID/status` shows as `VmPin`.
fn pinned_pages(mm: &Mm) -> &Atomic<i64> {
    // SAFETY: `mm` is valid, and every access to the field is atomic.
    unsafe { Atomic::from_ptr((&raw mut (*mm.as_raw()).__bindgen_anon_1.pinned_vm).cast()) }
}

/// Fails with `EDQUOT` if the calling process may not have that many pages pinned.
pub(crate) fn check_allowance(pages: i64) -> Result {
    // SAFETY: Both calls only read the calling task.
    let allowed = unsafe {
        pages <= (bindings::ibal_helper_memlock_limit() / PAGE_SIZE) as i64
            || bindings::capable(bindings::CAP_IPC_LOCK as c_int)
    };
    allowed.then_some(()).ok_or(EDQUOT)
}

/// Makes room for `range` under the limit of the calling process, as [`unpin_idle`] does.
pub(crate) fn make_room(range: AddrRange, write: bool) -> Result {
    let task = current!();
    let pinned = pinned_pages(current_mm(task)?);
    let fits = || check_allowance(pinned.load(Relaxed).saturating_add(range.pages() as i64));
    fits().or_else(|_| unpin_idle(range, write, &fits))
}

/// Has the caches give up idle entries of the calling process in turn, until `range` `fits`. Sleeps.
///
/// Fails with `EDQUOT` if they have too few. No entry goes for a span that could not be pinned.
#[cold]
fn unpin_idle(range: AddrRange, write: bool, fits: &dyn Fn() -> Result) -> Result {
    check_allowance(range.pages() as i64)?;
    check_pinnable(range, write)?;
    let space = MmId::current()?;
    loop {
        let mut unpinned = false;
        for cache in pin_caches::all() {
            cache.settle(space);
            if fits().is_ok() {
                return Ok(());
            }
            unpinned |= cache.unpin_one(space);
        }
        if !unpinned {
            return fits();
        }
    }
}

/// Pins `range` for a moment. Sleeps. Fails like [`UserPages::pin`], but does not look at the limit.
pub(crate) fn check_pinnable(range: AddrRange, write: bool) -> Result {
    PinnedPages::long_term(range, write).map(drop)
}

/// Fails with `E2BIG` if the machine has less memory than `range`.
pub(crate) fn check_size(range: AddrRange) -> Result {
    let fits = range.pages() <= reclaim::total_pages();
    fits.then_some(()).ok_or(E2BIG)
}

fn is_large(range: AddrRange) -> bool {
    reclaim::check_mem_available(range.size()).is_err()
}

/// Fails with `ENOMEM` if `range` is so much larger than all that the calling process, and the file
/// that it maps there, have in memory that the rest cannot be faulted in.
fn check_absent(range: AddrRange) -> Result {
    let task = current!();
    let mm = current_mm(task)?;
    let mappings = mm.mmap_read_lock();
    // Huge pages are set aside beforehand, and a hole is for the pin to report.
    let vma = mappings.vma_lookup(range.start());
    let Some(vma) = vma.filter(|vma| vma.flags() & HUGETLB == 0) else {
        return Ok(());
    };
    // SAFETY: `mm` is valid, and the helper only reads its counters.
    let mut present = unsafe { bindings::ibal_helper_get_mm_rss(mm.as_raw()) };
    // SAFETY: The lock keeps the mapping as it is.
    let file = unsafe { (*vma.as_ptr()).vm_file };
    if !file.is_null() {
        // SAFETY: The mapping holds its file.
        present += unsafe { bindings::ibal_helper_file_cached_pages(file) };
    }
    reclaim::check_mem_available(range.pages().saturating_sub(present) * PAGE_SIZE)
}

/// Faults a large `range` in ahead of a provider, which would go on until the OOM killer came.
///
/// Sleeps. Fails like [`UserPages::pin`].
pub(crate) fn prepare_for_provider(range: AddrRange, write: bool) -> Result {
    match is_large(range) {
        true => check_pinnable(range, write),
        false => Ok(()),
    }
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
            check_absent(range)?;
        }
        let budget = Budget::new(range.size());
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
    /// Sleeps. Fails with `EFAULT`, also past the capacity or in a kernel thread, `EINTR` or `ENOMEM`.
    pub(crate) fn pin(
        &mut self,
        range: AddrRange,
        flags: u32,
        budget: &Budget,
    ) -> Result<&[PagePtr]> {
        let first = self.pages.len();
        if range.pages() > self.pages.capacity() - first || MmId::current().is_err() {
            return Err(EFAULT);
        }
        let mut done = 0;
        while done < range.pages() {
            budget.check()?;
            let start = range.whole_pages().start() + done * PAGE_SIZE;
            let count = (range.pages() - done).min(CHUNK) as c_int;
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

    /// Unpins the pages if none has to be marked dirty, which would sleep. Any context but NMI.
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
        for chunk in self.pages.chunks_mut(CHUNK) {
            let (pages, count) = (chunk.as_mut_ptr().cast(), chunk.len());
            // SAFETY: Each page owns a pin, and a `PagePtr` is a page pointer.
            unsafe { bindings::unpin_user_pages_dirty_lock(pages, count, self.writable) };
            might_sleep();
        }
    }
}

/// Pages in a process's `VmPin`.
struct Charge {
    mm: ARef<Mm>,
    pages: i64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        pinned_pages(&self.mm).add(-self.pages, Relaxed);
    }
}

/// The pages that a span of a process had, pinned and charged to it. Dropping them sleeps.
pub(crate) struct UserPages {
    pins: PinnedPages,
    charge: Charge,
    /// While there are any, the charge is not ours.
    driver_charges: Atomic<usize>,
}

impl UserPages {
    /// Pins `range` of the calling process. Sleeps.
    ///
    /// Fails with `ESRCH`, `E2BIG`, `EDQUOT`, `EFAULT`, `EACCES`, `EINTR` or `ENOMEM`.
    pub(crate) fn pin(range: AddrRange, write: bool) -> Result<Self> {
        check_size(range)?;
        let mm = ARef::from(&**current_mm(current!())?);
        let pages = range.pages() as i64;
        let before = pinned_pages(&mm).fetch_add(pages, Relaxed);
        let charge = Charge { mm, pages };
        let fits = || check_allowance(pinned_pages(&charge.mm).load(Relaxed));
        check_allowance(before.saturating_add(pages))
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

    pub(crate) fn space(&self) -> MmId {
        MmId::of(&self.charge.mm)
    }

    /// Whether `range` of the calling process has these very pages now, with the rights. Sleeps.
    pub(crate) fn are_at(&self, range: AddrRange, write: bool) -> Result<bool> {
        match PinnedPages::long_term(range, write) {
            Ok(now) => Ok(now.pages[..] == self.pins.pages[..]),
            Err(error) if error == EFAULT || error == EACCES => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Drops the charge while a provider, which pins the same pages, makes its own.
    pub(crate) fn driver_charges(&self) {
        if self.driver_charges.fetch_add(1, Full) == 0 {
            pinned_pages(&self.charge.mm).add(-self.charge.pages, Relaxed);
        }
    }

    /// Undoes one [`UserPages::driver_charges`].
    pub(crate) fn driver_uncharges(&self) {
        if self.driver_charges.fetch_sub(1, Full) == 1 {
            pinned_pages(&self.charge.mm).add(self.charge.pages, Relaxed);
        }
    }
}
