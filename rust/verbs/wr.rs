// SPDX-License-Identifier: GPL-2.0

//! Work requests and work completions, as plain values.

mod lent;
mod runner;

pub(crate) use lent::{BadWrs, ExpectedWc, UlpWrChain};
pub(crate) use runner::UlpPoster;

use crate::{bindings, sys::log::log_err};
use core::ptr::null_mut;
use kernel::prelude::*;

/// Memory of the peer's, by the address and key that the peer gave out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The I/O address of the first byte.
    pub address: u64,
    /// The remote key.
    pub rkey: u32,
}

/// Local memory, as a work request names it.
#[derive(Clone, Copy)]
pub(crate) struct Sge {
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) lkey: u32,
}

impl Sge {
    #[inline]
    pub(super) fn to_raw(self) -> bindings::ib_sge {
        bindings::ib_sge {
            addr: self.address,
            length: self.len,
            lkey: self.lkey,
        }
    }
}

/// Every member starts with an `ib_send_wr`.
#[repr(C)]
pub(super) union AnyWr {
    pub(super) plain: bindings::ib_send_wr,
    pub(super) rdma: bindings::ib_rdma_wr,
    pub(super) ud: bindings::ib_ud_wr,
    pub(super) reg: bindings::ib_reg_wr,
}

/// A request for a send queue, with at most one segment, that is not yet linked to any other.
#[repr(C)]
pub(crate) struct SendWr {
    pub(super) wr: AnyWr,
    sge: bindings::ib_sge,
}

impl SendWr {
    #[inline]
    pub(super) fn new(opcode: bindings::ib_wr_opcode, segment: Option<Sge>) -> Self {
        // SAFETY: All fields are integers and raw pointers.
        let mut this: Self = unsafe { core::mem::zeroed() };
        this.wr.plain.opcode = opcode;
        // Some devices read a length of 0 as 2 GiB.
        if let Some(segment) = segment.filter(|segment| segment.len != 0) {
            this.sge = segment.to_raw();
            this.wr.plain.num_sge = 1;
        }
        this
    }

    /// A send, which also invalidates `rkey` at the peer if that is given.
    #[inline]
    pub(crate) fn send(from: Sge, invalidate: Option<u32>) -> Self {
        let Some(rkey) = invalidate else {
            return Self::new(bindings::IB_WR_SEND, Some(from));
        };
        let mut this = Self::new(bindings::IB_WR_SEND_WITH_INV, Some(from));
        this.wr.plain.ex.invalidate_rkey = rkey;
        this
    }

    #[inline]
    pub(crate) fn read(into: Sge, from: Remote) -> Self {
        Self::new(bindings::IB_WR_RDMA_READ, Some(into)).at(from)
    }

    /// A read that invalidates the key of `into` when it is done. Only iWARP has it.
    #[inline]
    pub(crate) fn read_and_invalidate(into: Sge, from: Remote) -> Self {
        let mut this = Self::new(bindings::IB_WR_RDMA_READ_WITH_INV, Some(into)).at(from);
        this.wr.plain.ex.invalidate_rkey = into.lkey;
        this
    }

    /// Invalidates a key of our own.
    #[inline]
    pub(crate) fn invalidate(rkey: u32) -> Self {
        let mut this = Self::new(bindings::IB_WR_LOCAL_INV, None);
        this.wr.plain.ex.invalidate_rkey = rkey;
        this
    }

    /// Has the request wait for the RDMA reads before it, if `fence` is set.
    #[inline]
    pub(crate) fn fenced(mut self, fence: bool) -> Self {
        // SAFETY: Every member starts with `plain`, and all bytes are initialised.
        let wr = unsafe { &mut self.wr.plain };
        wr.send_flags |= c_int::from(fence) * bindings::IB_SEND_FENCE as c_int;
        self
    }

    #[inline]
    pub(crate) fn write(from: Sge, into: Remote) -> Self {
        Self::new(bindings::IB_WR_RDMA_WRITE, Some(from)).at(into)
    }

    #[inline]
    fn at(mut self, remote: Remote) -> Self {
        self.wr.rdma.remote_addr = remote.address;
        self.wr.rdma.rkey = remote.rkey;
        self
    }

    /// Links `chain` in place, and returns its head. With `last_cqe`, the last one is signalled.
    #[inline]
    pub(super) fn link(
        chain: &mut [Self],
        mut last_cqe: Option<*mut bindings::ib_cqe>,
    ) -> *mut bindings::ib_send_wr {
        let mut next: *mut bindings::ib_send_wr = null_mut();
        for request in chain.iter_mut().rev() {
            // SAFETY: Every member starts with `plain`, and all bytes are initialised.
            let wr = unsafe { &mut request.wr.plain };
            wr.sg_list = &raw mut request.sge;
            wr.next = next;
            if let Some(cqe) = last_cqe.take() {
                wr.__bindgen_anon_1.wr_cqe = cqe;
                wr.send_flags |= bindings::IB_SEND_SIGNALED as c_int;
            } else {
                wr.__bindgen_anon_1.wr_cqe = (&raw const UNSIGNALLED).cast_mut();
            }
            next = (&raw mut request.wr).cast();
        }
        next
    }
}

/// An unsignalled request completes only if it fails, and then so does the last of its chain.
static UNSIGNALLED: bindings::ib_cqe = bindings::ib_cqe {
    done: Some(log_failure),
};

/// # Safety
///
/// `wc` is a valid work completion.
unsafe extern "C" fn log_failure(_cq: *mut bindings::ib_cq, wc: *mut bindings::ib_wc) {
    // SAFETY: By this function's contract.
    let _ = unsafe { WorkCompletion::from_raw(wc) }.status();
}

/// How a work request ended.
#[repr(transparent)]
pub(crate) struct WorkCompletion(pub(super) bindings::ib_wc);

impl WorkCompletion {
    /// # Safety
    ///
    /// `wc` is valid, and does not change, for `'a`.
    #[inline]
    pub(crate) unsafe fn from_raw<'a>(wc: *const bindings::ib_wc) -> &'a Self {
        // SAFETY: By this function's contract; the type is transparent.
        unsafe { &*wc.cast() }
    }

    /// Stands in for a completion that the device never gave.
    pub(super) fn flushed() -> Self {
        Self::with_status(bindings::IB_WC_WR_FLUSH_ERR)
    }

    pub(super) fn with_status(status: bindings::ib_wc_status) -> Self {
        Self(bindings::ib_wc {
            status,
            ..pin_init::zeroed()
        })
    }

    /// A failure other than a flush is logged, since few statuses have an errno of their own.
    #[inline]
    pub(crate) fn status(&self) -> Result {
        match self.0.status {
            bindings::IB_WC_SUCCESS => Ok(()),
            bindings::IB_WC_WR_FLUSH_ERR => Err(ECANCELED),
            _ => Err(self.failure()),
        }
    }

    #[cold]
    fn failure(&self) -> Error {
        let error = match self.0.status {
            bindings::IB_WC_LOC_LEN_ERR => EMSGSIZE,
            bindings::IB_WC_REM_ACCESS_ERR => EACCES,
            bindings::IB_WC_RETRY_EXC_ERR | bindings::IB_WC_RNR_RETRY_EXC_ERR => ETIMEDOUT,
            _ => EIO,
        };
        // SAFETY: The function returns a static string for any status.
        let why = unsafe { CStr::from_char_ptr(bindings::ib_wc_status_msg(self.0.status)) };
        log_err!(error, "a work request failed: {}", why)
    }

    /// The bytes that a successful receive took in.
    #[inline]
    pub(crate) fn byte_len(&self) -> u32 {
        self.0.byte_len
    }

    /// The key that the sender of a successful receive invalidated.
    #[inline]
    pub(crate) fn invalidated(&self) -> Option<u32> {
        let present = self.0.wc_flags & bindings::IB_WC_WITH_INVALIDATE as c_int != 0;
        // SAFETY: Both members of the union are plain 32-bit integers, in memory that
        // the core has initialised.
        present.then_some(unsafe { self.0.ex.invalidate_rkey })
    }
}
