// SPDX-License-Identifier: GPL-2.0

//! FMRs: keys that work as soon as the call returns, on top of fast registration.
//!
//! Whoever works on a [`Window`] moves it out of its owner, so no lock guards the hardware.
//!
//! Lock order: a pool's `batch`, the private queue's turn, a tree node's spinlock, and then the
//! spinlock of an FMR or a pool. Nothing is taken under the mutex of an [`FmrPages`].

pub(crate) mod builder;
pub(crate) mod pages;
pub(crate) mod pool;
pub(crate) mod window;

use crate::{
    object::{impl_destroy, Handle, Kind, Node, Resource},
    sys::{gate::Pass, log::explain, reclaim::NoIo},
    verbs::{kinds, wr::Remote},
};
use kernel::{
    fmt,
    prelude::*,
    sync::{Arc, SpinLockIrq},
};
use pages::FmrPages;
use window::{Request, Setup, Window};

/// What an FMR has registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FmrMapping {
    /// The I/O address of the first byte.
    pub address: u64,
    /// The number of bytes.
    pub size: u64,
    /// The local key.
    pub lkey: u32,
    /// The remote key.
    pub rkey: u32,
}

impl FmrMapping {
    /// What a peer needs to reach the first byte.
    pub fn remote(&self) -> Remote {
        let (address, rkey) = (self.address, self.rkey);
        Remote { address, rkey }
    }
}

#[pin_data]
pub(crate) struct FmrInner {
    node: Arc<Node>,
    setup: Arc<Setup>,
    /// `None` during a call, and after the release.
    #[pin]
    window: SpinLockIrq<Option<KBox<Window>>>,
}

/// An FMR's window for the length of a call.
struct Taken<'a> {
    fmr: &'a FmrInner,
    window: Option<KBox<Window>>,
    _pass: Pass<'a>,
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        *self.fmr.window.lock() = self.window.take();
    }
}

impl FmrInner {
    fn take(&self) -> Result<Taken<'_>> {
        let pass = self.node.enter()?;
        let window = self.window.lock().take().ok_or(EBUSY)?;
        Ok(Taken {
            fmr: self,
            window: Some(window),
            _pass: pass,
        })
    }

    fn take_mapped(&self) -> Result<Taken<'_>> {
        let taken = self.take()?;
        if !taken.window.as_deref().is_some_and(Window::is_mapped) {
            return Err(explain(EINVAL, fmt!("{} is not mapped", &*self.node)));
        }
        Ok(taken)
    }

    pub(crate) fn map(&self, request: Request<'_>) -> Result<FmrMapping> {
        self.take()?.window.as_mut().ok_or(EBUSY)?.map(request)
    }

    pub(crate) fn unmap(&self) -> Result {
        let taken = &mut [self.take_mapped()?];
        Window::unmap_all(taken, |taken| taken.window.as_deref_mut())
    }

    pub(crate) fn unmap_all<'a>(fmrs: impl Iterator<Item = Result<&'a Self>>) -> Result {
        let mut batch = KVVec::<Taken<'_>>::new();
        for fmr in fmrs {
            let fmr = fmr?;
            let first = batch.first().map_or(fmr, |taken| taken.fmr);
            if !Arc::ptr_eq(&first.setup.domain, &fmr.setup.domain) {
                return Err(explain(EINVAL, fmt!("a batch of FMRs spans two domains")));
            }
            let _no_io = NoIo::enter();
            batch.push(fmr.take_mapped()?, GFP_KERNEL)?;
        }
        Window::unmap_all(&mut batch, |taken| taken.window.as_deref_mut())
    }
}

impl Resource for FmrInner {
    fn kind() -> Kind {
        kinds::FMR
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn try_close(&self) -> bool {
        let window = self.window.lock();
        !window.as_deref().is_some_and(Window::is_mapped) && self.node.gate().try_close()
    }

    fn release(&self) {
        let window = self.window.lock().take();
        drop(window);
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.setup.describe(f)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.setup.report(report);
    }
}

/// One MR that maps whole pages at an address of the caller's choice.
///
/// All calls sleep, and one that overlaps another on the same FMR fails with `EBUSY`. Tearing the
/// FMR down kills its key. `ENOTRECOVERABLE` means that the device failed both to invalidate a key
/// and to destroy its MR: the key may live on, and its pages are never freed.
#[derive(Clone)]
pub struct Fmr(pub(crate) Handle<FmrInner>);

impl_destroy!(Fmr);

impl Fmr {
    /// Maps `pages` at `address`, in place of any earlier mapping, whose key dies first.
    ///
    /// Fails with `E2BIG` for too many pages, `EINVAL` for another page size or an address that is
    /// misaligned or wraps, and `EXDEV` while the pages are mapped on another adapter. These leave
    /// the earlier mapping as it is. After a failure of the device the FMR may be unmapped, but is
    /// still usable.
    pub fn map(&self, pages: &FmrPages, address: u64) -> Result<FmrMapping> {
        self.0.map(Request::owned(pages, address))
    }

    /// Like [`Fmr::map`], for the DMA addresses of pages. `EINVAL` if none, or one is misaligned.
    ///
    /// # Safety
    ///
    /// The pages stay DMA-mapped on the FMR's device, and no reference to their bytes conflicts
    /// with the FMR's rights, until the key is dead.
    pub unsafe fn map_addresses(&self, pages: &[u64], address: u64) -> Result<FmrMapping> {
        // SAFETY: By this function's contract.
        self.0.map(unsafe { Request::raw(pages, address) })
    }

    /// Kills the key. Fails with `EINVAL` if nothing is mapped.
    pub fn unmap(&self) -> Result {
        self.0.unmap()
    }

    /// Kills the keys of FMRs of one domain with one doorbell.
    ///
    /// Unmaps none if one is not mapped or of another domain (`EINVAL`), or named twice (`EBUSY`).
    pub fn unmap_all<'a>(fmrs: impl IntoIterator<Item = &'a Self>) -> Result {
        FmrInner::unmap_all(fmrs.into_iter().map(|fmr| Ok(&*fmr.0)))
    }
}
