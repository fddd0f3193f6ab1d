// SPDX-License-Identifier: GPL-2.0

//! Work requests and work completions, as plain values.
//!
//! [`SendWr`] builds a send-queue work request (WR), and [`SendWr::link`] chains several for one
//! doorbell. [`WorkCompletion`] wraps an `ib_wc`. A WR holds no reference to the memory, keys or AH
//! that it names, so posting one is `unsafe`.

mod ulp;

pub(crate) use ulp::{BadWrs, UlpPoster, UlpWrChain, UlpWrs};

use super::{
    address::Destination,
    ud::{RoceInfo, UdSource},
};
use crate::{bindings, sys::log_err};
use core::{
    mem::offset_of,
    ptr::{null, null_mut},
};
use kernel::prelude::*;

/// The peer's memory, by the address and rkey that the peer advertised.
///
/// # Examples
///
/// The peer has sent the `address` and `rkey` of "hello, world". Read the second word:
///
/// ```
/// # let (queue, timeout) = (loopback(rig)?, limit());
/// # let (_region, Remote { address, rkey }) = peer_memory(rig, b"hello, world")?;
/// let address = address.checked_add(7).ok_or(EPROTO)?;
/// let from = Remote { address, rkey };
///
/// let (promise, read) = Pending::new()?;
/// queue.read(Buffer::new(5)?, from, |result, buffer| {
///     promise.keep(result.map(|()| buffer))
/// })?;
/// assert_eq!(&*read.wait(timeout)??, b"world");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The I/O address of the first byte.
    pub address: u64,
    /// The remote key.
    pub rkey: u32,
}

/// The most SGEs in a send or a receive, which are listed on the stack.
pub(crate) const MAX_SGES: usize = 16;

/// A scatter/gather element (SGE): local memory, as a work request names it. It is an `ib_sge`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Sge {
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) lkey: u32,
}

static_assert!(size_of::<Sge>() == size_of::<bindings::ib_sge>());
static_assert!(offset_of!(Sge, len) == offset_of!(bindings::ib_sge, length));
static_assert!(offset_of!(Sge, lkey) == offset_of!(bindings::ib_sge, lkey));

impl Sge {
    /// Stands for none in a [`SendWr`].
    pub(crate) const EMPTY: Self = Self {
        address: 0,
        len: 0,
        lkey: 0,
    };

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
    atomic: bindings::ib_atomic_wr,
    pub(super) ud: bindings::ib_ud_wr,
    pub(super) reg: bindings::ib_reg_wr,
}

static_assert!(size_of::<bindings::ib_rdma_wr>() <= size_of::<bindings::ib_reg_wr>());

/// A send-queue work request. It has room for one SGE, and can point to a longer list.
///
/// # Invariants
///
/// The members of `wr` up to the size of `reg` are initialised, and so is a larger one that the
/// opcode uses.
#[repr(C)]
pub(crate) struct SendWr {
    pub(super) wr: AnyWr,
    sge: bindings::ib_sge,
}

#[derive(Clone, Copy)]
pub(crate) enum AtomicOp {
    FetchAdd(u64),
    /// The expected value, and the new one.
    CompareSwap(u64, u64),
}

impl SendWr {
    #[inline]
    pub(super) fn new(opcode: bindings::ib_wr_opcode, sge: Option<Sge>) -> Self {
        let mut this = Self {
            wr: AnyWr {
                reg: pin_init::zeroed(),
            },
            sge: Sge::EMPTY.to_raw(),
        };
        this.wr.plain.opcode = opcode;
        // Some devices read a length of 0 as 2 GiB.
        if let Some(sge) = sge.filter(|sge| sge.len != 0) {
            this.sge = sge.to_raw();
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

    /// Makes a send or an RDMA write carry immediate data.
    #[inline]
    pub(crate) fn with_immediate(mut self, data: u32) -> Self {
        let wr = self.plain();
        wr.opcode = match wr.opcode {
            bindings::IB_WR_RDMA_WRITE => bindings::IB_WR_RDMA_WRITE_WITH_IMM,
            _ => bindings::IB_WR_SEND_WITH_IMM,
        };
        wr.ex.imm_data = data.to_be();
        self
    }

    /// Has the driver copy the bytes when they are posted. The SGEs must have CPU addresses.
    #[inline]
    pub(crate) fn inline(mut self) -> Self {
        self.plain().send_flags |= bindings::IB_SEND_INLINE as c_int;
        self
    }

    /// Whether the request can carry its bytes inline. Its SGEs must be their source, and siw fails
    /// the QP for an inline send that also invalidates.
    #[inline]
    pub(crate) fn can_inline(&mut self, iwarp: bool) -> bool {
        use bindings::{IB_WR_ATOMIC_CMP_AND_SWP, IB_WR_ATOMIC_FETCH_AND_ADD, IB_WR_RDMA_READ};
        match self.plain().opcode {
            IB_WR_RDMA_READ | IB_WR_ATOMIC_CMP_AND_SWP | IB_WR_ATOMIC_FETCH_AND_ADD => false,
            bindings::IB_WR_SEND_WITH_INV => !iwarp,
            _ => true,
        }
    }

    #[inline]
    pub(super) fn is_read(&mut self) -> bool {
        matches!(
            self.plain().opcode,
            bindings::IB_WR_RDMA_READ | bindings::IB_WR_RDMA_READ_WITH_INV
        )
    }

    /// Replaces the SGE with `sge`.
    #[inline]
    pub(crate) fn with_sge(mut self, sge: Sge) -> Self {
        self.sge = sge.to_raw();
        self.plain().num_sge = c_int::from(sge.len != 0);
        self
    }

    /// Replaces the SGE with a list, which must stay in place until the request has been posted.
    #[inline]
    pub(crate) fn with_sges(mut self, sges: &[Sge]) -> Self {
        let wr = self.plain();
        (wr.sg_list, wr.num_sge) = (sges.as_ptr().cast_mut().cast(), sges.len() as c_int);
        self
    }

    #[inline]
    fn plain(&mut self) -> &mut bindings::ib_send_wr {
        // SAFETY: Every member starts with `plain`, which is initialised.
        unsafe { &mut self.wr.plain }
    }

    /// An atomic operation on the 8 bytes at `target`. Give it an SGE for their old value.
    #[inline]
    pub(crate) fn atomic(target: Remote, operation: AtomicOp) -> Self {
        let (opcode, compare_add, swap) = match operation {
            AtomicOp::FetchAdd(add) => (bindings::IB_WR_ATOMIC_FETCH_AND_ADD, add, 0),
            AtomicOp::CompareSwap(old, new) => (bindings::IB_WR_ATOMIC_CMP_AND_SWP, old, new),
        };
        let mut this = Self::new(opcode, None);
        this.wr.atomic = bindings::ib_atomic_wr {
            wr: *this.plain(),
            remote_addr: target.address,
            rkey: target.rkey,
            compare_add,
            swap,
            ..pin_init::zeroed()
        };
        this
    }

    /// A UD send. It is valid while `to.address` is held and its domain is not released.
    pub(crate) fn datagram(from: Sge, to: &Destination<'_>) -> Self {
        let mut this = Self::send(from, None);
        this.wr.ud = bindings::ib_ud_wr {
            wr: *this.plain(),
            ah: to.address.0.ah.get(),
            remote_qpn: to.queue,
            remote_qkey: to.qkey,
            ..pin_init::zeroed()
        };
        this
    }

    #[inline]
    pub(crate) fn read(into: Sge, from: Remote) -> Self {
        Self::new(bindings::IB_WR_RDMA_READ, Some(into)).with_remote(from)
    }

    /// A read that invalidates the key of `into` when it is done. Only iWARP has it.
    #[inline]
    pub(crate) fn read_and_invalidate(into: Sge, from: Remote) -> Self {
        let mut this = Self::new(bindings::IB_WR_RDMA_READ_WITH_INV, Some(into)).with_remote(from);
        this.wr.plain.ex.invalidate_rkey = into.lkey;
        this
    }

    /// A local invalidation of `rkey`.
    #[inline]
    pub(crate) fn invalidate(rkey: u32) -> Self {
        let mut this = Self::new(bindings::IB_WR_LOCAL_INV, None);
        this.wr.plain.ex.invalidate_rkey = rkey;
        this
    }

    /// If `fence` is set, makes the request wait for the RDMA reads that were posted before it.
    #[inline]
    pub(crate) fn fenced(mut self, fence: bool) -> Self {
        self.plain().send_flags |= c_int::from(fence) * bindings::IB_SEND_FENCE as c_int;
        self
    }

    #[inline]
    pub(crate) fn write(from: Sge, into: Remote) -> Self {
        Self::new(bindings::IB_WR_RDMA_WRITE, Some(from)).with_remote(into)
    }

    #[inline]
    fn with_remote(mut self, remote: Remote) -> Self {
        self.wr.rdma.remote_addr = remote.address;
        self.wr.rdma.rkey = remote.rkey;
        self
    }

    /// Makes an unsignalled request that is in its place complete to `cqe`, and lead to `next`.
    #[inline(always)]
    pub(super) fn link_to(&mut self, next: *mut Self, cqe: *mut bindings::ib_cqe) {
        let sge = &raw mut self.sge;
        let wr = self.plain();
        if wr.sg_list.is_null() {
            wr.sg_list = sge;
        }
        (wr.next, wr.__bindgen_anon_1.wr_cqe) = (next.cast(), cqe);
    }

    /// Ends a chain at this linked request. With `cqe`, it is signalled.
    #[inline(always)]
    pub(super) fn end_chain(&mut self, cqe: Option<*mut bindings::ib_cqe>) {
        let wr = self.plain();
        wr.next = null_mut();
        if let Some(cqe) = cqe {
            wr.__bindgen_anon_1.wr_cqe = cqe;
            wr.send_flags |= bindings::IB_SEND_SIGNALED as c_int;
        }
    }

    /// Links `chain` in place, and returns its head. With `last_cqe`, the last one is signalled.
    #[inline]
    pub(super) fn link(
        chain: &mut [Self],
        last_cqe: Option<*mut bindings::ib_cqe>,
    ) -> *mut bindings::ib_send_wr {
        let mut next: *mut Self = null_mut();
        for request in chain.iter_mut().rev() {
            request.link_to(next, (&raw const UNSIGNALLED).cast_mut());
            if next.is_null() {
                request.end_chain(last_cqe);
            }
            next = request;
        }
        next.cast()
    }
}

/// `ib_post_send()`. A C helper would cost as much again as the call into the driver.
///
/// # Safety
///
/// `qp` must be a valid QP on one of ibal's devices, and `first` must start a valid chain.
#[inline(always)]
pub(super) unsafe fn post_send(
    qp: *mut bindings::ib_qp,
    first: *const bindings::ib_send_wr,
    bad: &mut *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: A QP holds its device, and the core shows ibal no device without this operation.
    let post = unsafe { (*(*qp).device).ops.post_send.unwrap_unchecked() };
    // SAFETY: The QP and the chain are valid.
    unsafe { post(qp, first, bad) }
}

/// `ib_post_recv()`, like [`post_send`].
///
/// # Safety
///
/// `qp` must be a valid QP on one of ibal's devices, and what `wr` names must outlive the receive.
#[inline(always)]
pub(super) unsafe fn post_recv(
    qp: *mut bindings::ib_qp,
    wr: &bindings::ib_recv_wr,
    bad: &mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: A QP holds its device, and the core shows ibal no device without this operation.
    let post = unsafe { (*(*qp).device).ops.post_recv.unwrap_unchecked() };
    // SAFETY: The QP and the work request are valid.
    unsafe { post(qp, wr, bad) }
}

/// Builds a receive work request, and has `post` post it. Returns the errno of that.
#[inline(always)]
pub(super) fn post_recv_with(
    sges: &[Sge],
    cqe: *mut bindings::ib_cqe,
    post: impl FnOnce(&bindings::ib_recv_wr, &mut *const bindings::ib_recv_wr) -> c_int,
) -> c_int {
    let mut wr: bindings::ib_recv_wr = pin_init::zeroed();
    wr.__bindgen_anon_1.wr_cqe = cqe;
    (wr.sg_list, wr.num_sge) = (sges.as_ptr().cast_mut().cast(), sges.len() as c_int);
    post(&wr, &mut null())
}

/// The `wr_cqe` of unsignalled requests. One completes only if it fails, and then the last request
/// of its chain fails too, so there is nothing to do but log.
static UNSIGNALLED: bindings::ib_cqe = bindings::ib_cqe {
    done: Some(log_failure),
};

/// # Safety
///
/// `wc` must be a valid work completion during the call.
unsafe extern "C" fn log_failure(_cq: *mut bindings::ib_cq, wc: *mut bindings::ib_wc) {
    // SAFETY: `wc` is valid during this call, and the reference does not outlive it.
    let _ = unsafe { WorkCompletion::from_raw(wc) }.status();
}

/// A work completion.
#[repr(transparent)]
pub(crate) struct WorkCompletion(pub(super) bindings::ib_wc);

impl WorkCompletion {
    /// # Safety
    ///
    /// `wc` must be valid, and must not change, for `'a`.
    #[inline]
    pub(crate) unsafe fn from_raw<'a>(wc: *const bindings::ib_wc) -> &'a Self {
        // SAFETY: `wc` is valid and unchanged for `'a`, and `Self` is a transparent `ib_wc`.
        unsafe { &*wc.cast() }
    }

    pub(super) fn with_status(status: bindings::ib_wc_status) -> Self {
        Self(bindings::ib_wc {
            status,
            ..pin_init::zeroed()
        })
    }

    /// The status as an errno. Failures other than flushes are logged, since most map to `EIO`.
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
        // SAFETY: The function returns a static string for any status.
        let why = unsafe { CStr::from_char_ptr(bindings::ib_wc_status_msg(self.0.status)) };
        log_err!(self.error(), "a work request failed: {}", why)
    }

    /// The errno for a status that is neither a success nor a flush.
    pub(super) fn error(&self) -> Error {
        match self.0.status {
            bindings::IB_WC_LOC_LEN_ERR => EMSGSIZE,
            bindings::IB_WC_REM_ACCESS_ERR => EACCES,
            bindings::IB_WC_RETRY_EXC_ERR | bindings::IB_WC_RNR_RETRY_EXC_ERR => ETIMEDOUT,
            _ => EIO,
        }
    }

    /// Whether this is a successful receive.
    #[inline]
    pub(crate) fn is_receive(&self) -> bool {
        self.0.status == bindings::IB_WC_SUCCESS && self.0.opcode & bindings::IB_WC_RECV != 0
    }

    /// The length of the message, for a successful receive.
    #[inline]
    pub(crate) fn byte_len(&self) -> u32 {
        self.0.byte_len
    }

    /// The bytes that a successful receive put in its buffer. An RDMA write with immediate data
    /// takes a receive too, and reports the bytes that it wrote elsewhere.
    #[inline]
    pub(super) fn received_len(&self) -> u32 {
        self.0.byte_len * u32::from(self.0.opcode != bindings::IB_WC_RECV_RDMA_WITH_IMM)
    }

    /// The immediate data of a successful receive.
    #[inline]
    pub(super) fn immediate(&self) -> Option<u32> {
        let present = self.0.wc_flags & bindings::IB_WC_WITH_IMM as c_int != 0;
        // SAFETY: Both members of the union are plain 32-bit integers, in memory that
        // the core has initialised.
        present.then_some(u32::from_be(unsafe { self.0.ex.imm_data }))
    }

    /// The key that the sender of a successful receive invalidated.
    #[inline]
    pub(crate) fn invalidated(&self) -> Option<u32> {
        let present = self.0.wc_flags & bindings::IB_WC_WITH_INVALIDATE as c_int != 0;
        // SAFETY: Both members of the union are plain 32-bit integers, in memory that
        // the core has initialised.
        present.then_some(unsafe { self.0.ex.invalidate_rkey })
    }

    #[inline]
    pub(super) fn cqe(&self) -> *mut bindings::ib_cqe {
        // SAFETY: Any bits are a valid raw pointer.
        unsafe { self.0.__bindgen_anon_1.wr_cqe }
    }

    /// Whether this is the successful completion of a local invalidation, with the `ib_cqe` at the
    /// address `expected` unless that is 0.
    #[inline]
    pub(crate) fn is_invalidation(&self, expected: usize) -> bool {
        self.0.status == bindings::IB_WC_SUCCESS
            && self.0.opcode == bindings::IB_WC_LOCAL_INV
            && (self.cqe().addr() == expected || expected == 0)
    }

    /// The source of a datagram, or `None` unless this is a successful receive.
    pub(crate) fn ud_source(&self) -> Option<UdSource> {
        let wc = &self.0;
        let has = |flag: bindings::ib_wc_flags| wc.wc_flags & flag as c_int != 0;
        self.is_receive().then_some(UdSource {
            qpn: wc.src_qp,
            lid: wc.slid,
            pkey_index: wc.pkey_index,
            service_level: wc.sl,
            path_bits: wc.dlid_path_bits,
            has_grh: has(bindings::IB_WC_GRH),
            framing: RoceInfo {
                vlan: has(bindings::IB_WC_WITH_VLAN).then_some(wc.vlan_id),
                network: has(bindings::IB_WC_WITH_NETWORK_HDR_TYPE).then_some(wc.network_hdr_type),
            },
        })
    }
}
