// SPDX-License-Identifier: GPL-2.0

//! Atomic operations on a peer's memory.

use super::{
    payload::{Addressing, Payload},
    request::{payload_steps, Posting, Request, Steps, Target},
};
use crate::{
    sys::log_err,
    verbs::{AtomicOp, Remote, SendWr},
};
use kernel::{dma::DataDirection::FromDevice, prelude::*};

const OPERAND_BYTES: u64 = 8;

/// An atomic operation. See [`fetch_add`] and [`compare_swap`].
#[must_use]
pub struct AtomicWr<P> {
    old: P,
    target: Remote,
    operation: AtomicOp,
}

/// Adds `value` to the 64-bit number at `target`, and stores what that was before in `old`.
///
/// The peer needs a region with [`Permissions::REMOTE_ATOMIC`](crate::Permissions::REMOTE_ATOMIC).
/// Each side has the number in its own byte order. The operation is atomic with respect to others
/// through the peer's device, but not always to the peer's CPUs.
///
/// It is refused with `EOPNOTSUPP` without [`Limits::atomics`](crate::Limits::atomics), and with
/// `EINVAL` unless `old` is 8 contiguous bytes and both addresses are multiples of 8.
///
/// # Examples
///
/// Take a ticket from a counter:
///
/// ```
/// # let (domain, queue, timeout) = (&rig.domain, loopback(rig)?, limit());
/// let counter = Buffer::try_from(41u64.to_ne_bytes().as_slice())?;
/// let counter = Region::builder(domain, Permissions::REMOTE_ATOMIC).kernel(counter)?;
/// let remote = counter.extent().remote();
///
/// let (promise, taken) = Pending::new()?;
/// queue.post(wr::fetch_add(Buffer::new(8)?, remote, 1), |result, old| {
///     promise.keep(result.map(|()| old))
/// })?;
/// assert_eq!(*taken.wait(timeout)??, 41u64.to_ne_bytes());
/// ```
#[inline]
pub fn fetch_add<P: Payload>(old: P, target: Remote, value: u64) -> AtomicWr<P> {
    AtomicWr {
        old,
        target,
        operation: AtomicOp::FetchAdd(value),
    }
}

/// Like [`fetch_add`], but replaces the number with `new` if it is `expected`.
#[inline]
pub fn compare_swap<P: Payload>(old: P, target: Remote, expected: u64, new: u64) -> AtomicWr<P> {
    AtomicWr {
        old,
        target,
        operation: AtomicOp::CompareSwap(expected, new),
    }
}

impl<P: Payload> Request for AtomicWr<P> {
    type Memory = P;
    type Output = P;
}

impl<P: Payload> Steps<P, P> for AtomicWr<P> {
    payload_steps!(old, FromDevice);

    #[inline(always)]
    unsafe fn map(&mut self, target: Target<'_>) -> Result<P::Mapping> {
        target.qp.check_reliable()?;
        target.qp.check_can_read()?;
        if !target.queue.domain.adapter.limits.atomics {
            return Err(log_err!(
                EOPNOTSUPP,
                "the device cannot post atomic operations"
            ));
        }
        let mut addresses = self.target.address;
        let check = |old: &P, mapping: &_| {
            // rdmavt needs the local address to be aligned too.
            old.for_each_sge(mapping, Addressing::Dma(0), &mut |sge| {
                addresses |= sge.address
            });
            if old.measure(mapping) != (1, OPERAND_BYTES) || addresses % OPERAND_BYTES != 0 {
                return Err(log_err!(
                    EINVAL,
                    "an atomic operation takes 8 aligned, contiguous bytes"
                ));
            }
            Ok(())
        };
        // SAFETY: `cancel` or `complete` unmaps it before the queue stops.
        unsafe { self.old.map_checked(target, FromDevice, check) }
    }

    #[inline(always)]
    unsafe fn push(&self, mapping: &mut P::Mapping, posting: &mut Posting<'_>) {
        // SAFETY: `map` has checked that there is one SGE.
        unsafe {
            self.old.push(
                mapping,
                SendWr::atomic(self.target, self.operation),
                posting,
            )
        };
        posting.chain.fence();
    }
}
