// SPDX-License-Identifier: GPL-2.0

//! Work requests that a ULP posts itself, in memory of its own.

use super::{SendWr, WorkCompletion, UNSIGNALLED};
use crate::{bindings, sys::log::log_err, verbs::mr::RawMr};
use core::{marker::PhantomData, mem::MaybeUninit, ptr::null_mut};
use kernel::prelude::*;

/// Registrations and invalidations being written to a ULP's array, each linked to the next.
///
/// # Invariants
///
/// The first `len` of `places` are initialised.
pub(crate) struct UlpWrChain<'a> {
    places: &'a mut [MaybeUninit<bindings::ib_reg_wr>],
    len: usize,
}

static_assert!(size_of::<bindings::ibal_wr>() == size_of::<bindings::ib_reg_wr>());

impl UlpWrChain<'_> {
    /// Fails with `ENOSPC` unless there is room for `needed` requests.
    ///
    /// # Safety
    ///
    /// `wrs` is null, or is `capacity` requests that nothing else uses while the result exists.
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
        // SAFETY: By this function's contract; the two types have one size and alignment.
        let places = unsafe { core::slice::from_raw_parts_mut(wrs.cast(), needed as usize) };
        Ok(Self { places, len: 0 })
    }

    /// Appends an unsignalled copy of `request`, which has no segment.
    #[inline]
    pub(crate) fn push(&mut self, request: &SendWr) {
        let Some(place) = self.places.get_mut(self.len) else {
            return;
        };
        let next = place.as_mut_ptr().wrapping_add(1).cast();
        // SAFETY: All bytes of a request are initialised, and any are a registration.
        let wr = &mut place.write(unsafe { request.wr.reg }).wr;
        wr.next = next;
        wr.__bindgen_anon_1.wr_cqe = (&raw const UNSIGNALLED).cast_mut();
        // INVARIANT: The place was just written.
        self.len += 1;
    }

    #[inline]
    fn end(self, close: impl FnOnce(&mut bindings::ib_send_wr)) -> u32 {
        if let Some(last) = self.places.get_mut(self.len.wrapping_sub(1)) {
            // SAFETY: By the invariant.
            close(&mut unsafe { last.assume_init_mut() }.wr);
        }
        self.len as u32
    }

    /// Links the last request to `next`, and returns how many there are.
    #[inline]
    pub(crate) fn continue_with(self, next: *mut bindings::ib_send_wr) -> u32 {
        self.end(|last| last.next = next)
    }

    /// Has the last request complete to `cqe`, and returns how many there are.
    #[inline]
    pub(crate) fn signal(self, cqe: *mut bindings::ib_cqe) -> u32 {
        self.end(|last| {
            last.next = null_mut();
            last.send_flags |= bindings::IB_SEND_SIGNALED as c_int;
            last.__bindgen_anon_1.wr_cqe = cqe;
        })
    }
}

/// What tells the completion of a ULP's invalidations from others. Both are only compared.
#[derive(Default)]
pub(crate) struct ExpectedWc {
    /// The address of the QP.
    pub(crate) qp: usize,
    /// The address of the `ib_cqe`, or 0 if the ULP sets a `wr_id` of its own.
    pub(crate) cqe: usize,
}

impl WorkCompletion {
    /// Whether this completion, which is a success, is that of such an invalidation.
    #[inline]
    pub(crate) fn is_invalidation(&self, awaited: &ExpectedWc) -> bool {
        // SAFETY: Any bits are a valid raw pointer, and this one is not followed.
        let cqe = unsafe { self.0.__bindgen_anon_1.wr_cqe }.addr();
        self.0.opcode == bindings::IB_WC_LOCAL_INV
            && self.0.qp.addr() == awaited.qp
            && (awaited.cqe == 0 || cqe == awaited.cqe)
    }
}

/// The part of a chain that the device did not take.
///
/// # Invariants
///
/// The chain is as [`BadWrs::new`] requires. A reference would reach only a request's first part.
#[derive(Clone, Copy)]
pub(crate) struct BadWrs<'a>(*const bindings::ib_send_wr, PhantomData<&'a ()>);

impl BadWrs<'_> {
    /// # Safety
    ///
    /// `bad_wr` is null, or starts a chain that is valid while the result exists, in which each
    /// request is inside the structure that its opcode implies.
    pub(crate) unsafe fn new(bad_wr: *const bindings::ib_send_wr) -> Result<Self> {
        (!bad_wr.is_null())
            .then_some(Self(bad_wr, PhantomData))
            .ok_or(EINVAL)
    }

    /// The requests that have one of `opcodes`.
    fn requests(self, opcodes: &[u32]) -> impl Iterator<Item = *const bindings::ib_send_wr> + '_ {
        core::iter::successors(Some(self.0), |&wr| {
            // SAFETY: By the invariant.
            Some(unsafe { (*wr).next }.cast_const()).filter(|next| !next.is_null())
        })
        // SAFETY: By the invariant.
        .filter(|&wr| opcodes.contains(&unsafe { (*wr).opcode }))
    }

    pub(crate) fn invalidates(self, key: u32) -> bool {
        self.requests(&[bindings::IB_WR_LOCAL_INV])
            // SAFETY: An invalidation has its key there.
            .any(|wr| unsafe { (*wr).ex.invalidate_rkey } == key)
    }

    pub(crate) fn registers(self, mr: &RawMr) -> bool {
        self.requests(&[bindings::IB_WR_REG_MR, bindings::IB_WR_REG_MR_INTEGRITY])
            // SAFETY: A request with such an opcode starts an `ib_reg_wr`.
            .any(|wr| mr.is(unsafe { (*wr.cast::<bindings::ib_reg_wr>()).mr }))
    }
}
