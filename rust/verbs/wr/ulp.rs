// SPDX-License-Identifier: GPL-2.0

//! Work requests that ibal builds, and that a C ULP posts on its own QP.
//!
//! - [`UlpWrChain`] writes them to the ULP's array.
//! - [`UlpWrs`] is the ULP's own chain, which follows them.
//! - [`BadWrs`] inspects the rest of a chain after `ib_post_send` failed.
//! - [`UlpPoster`] is a callback that posts a chain and waits for it.

use super::{SendWr, UNSIGNALLED};
use crate::{
    bindings,
    sys::{cold_path, log_err, ReadOnce},
};
use core::{
    marker::PhantomData,
    mem::MaybeUninit,
    ptr::{null_mut, NonNull},
};
use kernel::prelude::*;

/// A chain of registrations and invalidations that is being written to a ULP's array.
///
/// # Invariants
///
/// The first `len` elements of `wrs` are initialised.
pub(crate) struct UlpWrChain<'a> {
    wrs: &'a mut [MaybeUninit<bindings::ib_reg_wr>],
    len: usize,
    /// The `wr_cqe` of the requests that are not signalled.
    unsignalled: *mut bindings::ib_cqe,
}

static_assert!(size_of::<bindings::ibal_wr>() == size_of::<bindings::ib_reg_wr>());

impl<'a> UlpWrChain<'a> {
    #[inline]
    pub(crate) fn on(
        wrs: &'a mut [MaybeUninit<bindings::ib_reg_wr>],
        unsignalled: *mut bindings::ib_cqe,
    ) -> Self {
        Self {
            wrs,
            len: 0,
            unsignalled,
        }
    }

    /// Fails with `EINVAL` if `wrs` is null, and `ENOSPC` if `needed` requests do not fit.
    ///
    /// # Safety
    ///
    /// `wrs` must be null, or point to `capacity` elements that nothing else accesses while the
    /// result exists.
    #[inline]
    pub(crate) unsafe fn new(
        wrs: *mut bindings::ibal_wr,
        capacity: u32,
        needed: u32,
    ) -> Result<Self> {
        if wrs.is_null() {
            return Err(EINVAL);
        }
        if capacity < needed {
            return Err(log_err!(
                ENOSPC,
                "{needed} work requests do not fit in {capacity}"
            ));
        }
        // SAFETY: `wrs` has at least `needed` elements, to which the result has exclusive access.
        // `ibal_wr` has the size and alignment of `ib_reg_wr`.
        let wrs = unsafe { core::slice::from_raw_parts_mut(wrs.cast(), needed as usize) };
        Ok(Self::on(wrs, (&raw const UNSIGNALLED).cast_mut()))
    }

    /// Like [`UlpWrChain::new`] for one request, without the log line.
    ///
    /// # Safety
    ///
    /// The arguments must meet the requirements of [`UlpWrChain::new`].
    #[inline]
    pub(crate) unsafe fn for_one(wrs: *mut bindings::ibal_wr, capacity: u32) -> Option<Self> {
        if wrs.is_null() {
            cold_path();
            return None;
        }
        // SAFETY: `wrs` points to at least one element, which nothing else accesses.
        (capacity != 0).then(|| unsafe { Self::new(wrs, 1, 1) }.ok())?
    }

    /// Appends an unsignalled copy of `request`, which must have no SGE.
    #[inline]
    pub(crate) fn push(&mut self, request: &SendWr) {
        let Some(slot) = self.wrs.get_mut(self.len) else {
            return;
        };
        let next = slot.as_mut_ptr().wrapping_add(1).cast();
        // SAFETY: That much of a `SendWr` is initialised, and any bytes are a valid `ib_reg_wr`.
        let wr = &mut slot.write(unsafe { request.wr.reg }).wr;
        wr.next = next;
        wr.__bindgen_anon_1.wr_cqe = self.unsignalled;
        // INVARIANT: The element was just written.
        self.len += 1;
    }

    #[inline(always)]
    fn finish(self, set_last: impl FnOnce(&mut bindings::ib_send_wr)) -> u32 {
        if let Some(last) = self.wrs.get_mut(self.len.wrapping_sub(1)) {
            // SAFETY: The element at `len - 1` is initialised.
            set_last(&mut unsafe { last.assume_init_mut() }.wr);
        }
        self.len as u32
    }

    /// Links the last request to `next`, and returns how many there are.
    #[inline]
    pub(crate) fn continue_with(self, next: *mut bindings::ib_send_wr) -> u32 {
        self.finish(|last| last.next = next)
    }

    /// Ends the chain with a signalled request that completes to `cqe`, and returns its length.
    #[inline]
    pub(crate) fn signal(self, cqe: *mut bindings::ib_cqe) -> u32 {
        self.signal_before(cqe, UlpWrs::NONE)
    }

    /// Like [`UlpWrChain::signal`], ahead of `next`. If that has a signalled invalidation with the
    /// same `cqe`, its completion stands for these too.
    #[inline(always)]
    pub(crate) fn signal_before(self, cqe: *mut bindings::ib_cqe, next: UlpWrs) -> u32 {
        if !next.0.is_null() && !cqe.is_null() && next.signals_invalidation(cqe) {
            return self.continue_with(next.0);
        }
        self.finish(|last| {
            last.next = next.0;
            last.send_flags |= SIGNALED;
            last.__bindgen_anon_1.wr_cqe = cqe;
        })
    }
}

const SIGNALED: c_int = bindings::IB_SEND_SIGNALED as c_int;

/// A ULP's own chain of work requests, which may be empty.
///
/// # Invariants
///
/// The pointer is null, or starts a valid chain that nothing else accesses.
#[derive(Clone, Copy)]
pub(crate) struct UlpWrs(*mut bindings::ib_send_wr);

impl UlpWrs {
    pub(crate) const NONE: Self = Self(null_mut());

    /// # Safety
    ///
    /// `first` must meet the invariants while the result is used.
    #[inline]
    pub(crate) unsafe fn new(first: *mut bindings::ib_send_wr) -> Self {
        Self(first)
    }

    #[inline]
    pub(crate) fn as_raw(self) -> *mut bindings::ib_send_wr {
        self.0
    }

    #[inline]
    fn iter(self) -> impl Iterator<Item = NonNull<bindings::ib_send_wr>> {
        // SAFETY: `wr` is a request of the chain, which is valid.
        let next = |wr: &NonNull<bindings::ib_send_wr>| NonNull::new(unsafe { wr.as_ref() }.next);
        core::iter::successors(NonNull::new(self.0), next)
    }

    #[inline]
    fn signals_invalidation(self, cqe: *mut bindings::ib_cqe) -> bool {
        self.iter().any(|wr| {
            // SAFETY: `wr` is a request of the chain, and any bits are a valid raw pointer.
            let (wr, its_cqe) = unsafe { (wr.as_ref(), wr.as_ref().__bindgen_anon_1.wr_cqe) };
            wr.opcode == bindings::IB_WR_LOCAL_INV
                && wr.send_flags & SIGNALED != 0
                && its_cqe == cqe
        })
    }

    /// The last request, if the ULP has given it no `wr_cqe`.
    #[inline]
    pub(crate) fn unclaimed(self) -> Option<UnclaimedWr> {
        // SAFETY: `wr` is a request of the chain, and any bits are a valid raw pointer.
        let has_no_cqe = |wr: &NonNull<_>| unsafe { wr_cqe(*wr).read() }.is_null();
        self.iter().last().filter(has_no_cqe).map(UnclaimedWr)
    }
}

/// # Safety
///
/// `wr` is valid.
#[inline]
unsafe fn wr_cqe(wr: NonNull<bindings::ib_send_wr>) -> *mut *mut bindings::ib_cqe {
    // SAFETY: `wr` is valid, so the field is within its allocation.
    unsafe { &raw mut (*wr.as_ptr()).__bindgen_anon_1.wr_cqe }
}

/// A request of a [`UlpWrs`] whose completion the ULP leaves to ibal.
#[derive(Clone, Copy)]
pub(crate) struct UnclaimedWr(NonNull<bindings::ib_send_wr>);

impl UnclaimedWr {
    /// Has the request signalled, and completed to `cqe`.
    #[inline]
    pub(crate) fn claim(self, cqe: *mut bindings::ib_cqe) {
        // SAFETY: The request is valid, and nothing else accesses it.
        unsafe {
            wr_cqe(self.0).write(cqe);
            (*self.0.as_ptr()).send_flags |= SIGNALED;
        }
    }

    /// Takes the `wr_cqe` out again, so that the ULP can post the same request once more.
    #[inline]
    pub(crate) fn unclaim(self) {
        self.claim(null_mut());
    }
}

/// The unposted rest of a chain, from the `bad_wr` of `ib_post_send`.
///
/// This is a raw pointer because a `&ib_send_wr` would not cover the enclosing `ib_reg_wr`.
///
/// # Invariants
///
/// The pointer starts a valid chain, in which each request is embedded in the structure that its
/// opcode implies.
#[derive(Clone, Copy)]
pub(crate) struct BadWrs<'a>(*const bindings::ib_send_wr, PhantomData<&'a ()>);

impl BadWrs<'_> {
    /// # Safety
    ///
    /// `bad_wr` must be null, or start a chain that is valid while the result exists, in which each
    /// request is embedded in the structure that its opcode implies.
    pub(crate) unsafe fn new(bad_wr: *const bindings::ib_send_wr) -> Result<Self> {
        if bad_wr.is_null() {
            return Err(EINVAL);
        }
        Ok(Self(bad_wr, PhantomData))
    }

    /// The requests that have one of `opcodes`.
    fn requests(self, opcodes: &[u32]) -> impl Iterator<Item = *const bindings::ib_send_wr> + '_ {
        core::iter::successors(Some(self.0), |&wr| {
            // SAFETY: `wr` is a request of the chain, which is valid while `self` exists.
            Some(unsafe { (*wr).next }.cast_const()).filter(|next| !next.is_null())
        })
        // SAFETY: `wr` is a request of the chain, which is valid while `self` exists.
        .filter(|&wr| opcodes.contains(&unsafe { (*wr).opcode }))
    }

    /// Whether one of the requests is a local invalidation of `key`.
    pub(crate) fn invalidates(self, key: u32) -> bool {
        self.requests(&[bindings::IB_WR_LOCAL_INV])
            // SAFETY: `wr` is a valid `IB_WR_LOCAL_INV`, which sets this member of `ex`.
            .any(|wr| unsafe { (*wr).ex.invalidate_rkey } == key)
    }

    /// Whether one of the requests registers `mr`.
    pub(crate) fn registers(self, mr: *mut bindings::ib_mr) -> bool {
        self.requests(&[bindings::IB_WR_REG_MR, bindings::IB_WR_REG_MR_INTEGRITY])
            // SAFETY: A request with one of these opcodes is embedded in a valid `ib_reg_wr`.
            .any(|wr| unsafe { (*wr.cast::<bindings::ib_reg_wr>()).mr } == mr)
    }
}

type RunChain = unsafe extern "C" fn(
    *mut c_void,
    *mut bindings::ib_send_wr,
    *mut bindings::ib_send_wr,
) -> c_int;

/// A C ULP's callback that posts work requests on its lent QP, and waits for them.
pub(crate) struct UlpPoster {
    run: RunChain,
    context: ReadOnce<*mut c_void>,
}

impl UlpPoster {
    /// # Safety
    ///
    /// Any thread that holds an active reference on the lent queue must be able to call
    /// `run(context, first, last)`. That call must return only when none of those requests can
    /// still run, and return 0 only if all succeeded.
    pub(crate) unsafe fn new(run: RunChain, context: *mut c_void) -> Self {
        let context = ReadOnce::new(context);
        Self { run, context }
    }

    /// # Safety
    ///
    /// The caller must hold an active reference on the lent queue, and everything that `chain`
    /// names must be valid during the call.
    pub(crate) unsafe fn run(&self, chain: &mut [SendWr]) -> Result {
        let first = SendWr::link(chain, None);
        let mut last = first;
        // SAFETY: `last` is null, or a request of `chain`, which `link` has just linked.
        while let Some(next) = unsafe { last.as_ref() }.map(|request| request.next) {
            if next.is_null() {
                // SAFETY: The caller holds an active reference on the queue, and `first` to `last`
                // is a valid chain that is borrowed until the callback returns.
                let errno = unsafe { (self.run)(self.context.get(), first, last) };
                return if errno == 0 { Ok(()) } else { Err(EIO) };
            }
            last = next;
        }
        Ok(())
    }
}
