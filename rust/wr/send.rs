// SPDX-License-Identifier: GPL-2.0

//! Sends, on reliable and on datagram queues.

use super::{
    payload::Payload,
    request::{payload_steps, Posting, Request, Steps, Target},
};
use crate::{
    sys::log_err,
    verbs::{self, Address, Destination, Sge},
};
use kernel::{dma::DataDirection::ToDevice, prelude::*, sync::Arc};

/// The 32 bits that a send can carry besides its payload.
#[derive(Clone, Copy)]
enum Extra {
    None,
    Invalidate(u32),
    Immediate(u32),
}

/// A send. See [`send()`].
#[must_use]
pub struct SendWr<P> {
    payload: P,
    extra: Extra,
}

/// Sends `payload` as one message over a reliable queue.
///
/// # Examples
///
/// Send a header and a body, which the receiver splits in another place:
///
/// ```
/// # let (domain, port, timeout) = (&rig.domain, PORT, limit());
/// let pool = MessagePool::builder(domain, 8).build()?;
/// let queue = Queue::builder(domain).send_sges(2).recv_sges(2).loopback(port)?;
///
/// let (promise, arrival) = Pending::new()?;
/// queue.recv((pool.get()?, pool.get()?), |received, parts| {
///     promise.keep(received.map(|received| (received.immediate(), parts)))
/// })?;
///
/// let mut header = pool.get()?;
/// header.extend_from_slice(b"GET ")?;
/// let body = Buffer::try_from(b"/index".as_slice())?;
/// queue.post(wr::send((header, body)).immediate(7), |_, _| ())?;
///
/// let (immediate, (first, second)) = arrival.wait(timeout)??;
/// assert_eq!((immediate, &*first, &*second), (Some(7), &b"GET /ind"[..], &b"ex"[..]));
/// ```
#[inline]
pub fn send<P: Payload>(payload: P) -> SendWr<P> {
    let extra = Extra::None;
    SendWr { payload, extra }
}

impl<P> SendWr<P> {
    /// Invalidates the peer's `rkey` with the message, if there is one. It replaces immediate data.
    #[inline]
    pub fn invalidate(self, rkey: impl Into<Option<u32>>) -> Self {
        let extra = rkey.into().map_or(self.extra, Extra::Invalidate);
        Self { extra, ..self }
    }

    /// Adds immediate data, for [`Received::immediate`](crate::Received::immediate). It replaces an
    /// invalidation. iWARP has none, and refuses the request with `EOPNOTSUPP`.
    #[inline]
    pub fn immediate(self, data: u32) -> Self {
        let extra = Extra::Immediate(data);
        Self { extra, ..self }
    }
}

/// Fails with `EOPNOTSUPP` on iWARP.
#[inline]
pub(super) fn check_immediate(target: Target<'_>) -> Result {
    if target.qp.caps.iwarp {
        return Err(log_err!(EOPNOTSUPP, "iWARP has no immediate data"));
    }
    Ok(())
}

impl<P: Payload> Request for SendWr<P> {
    type Memory = P;
    type Output = P;
}

impl<P: Payload> Steps<P, P> for SendWr<P> {
    payload_steps!(payload, ToDevice);

    #[inline(always)]
    unsafe fn map(&mut self, target: Target<'_>) -> Result<P::Mapping> {
        target.qp.check_reliable()?;
        match self.extra {
            Extra::Immediate(_) => check_immediate(target)?,
            Extra::Invalidate(_) if !target.qp.caps.has_invalidation => {
                return Err(log_err!(
                    EOPNOTSUPP,
                    "the device has no send with invalidate"
                ));
            }
            _ => {}
        }
        // SAFETY: `cancel` or `complete` unmaps it before the queue stops.
        unsafe {
            self.payload.map_checked(target, ToDevice, |it, mapping| {
                it.check_fits(mapping, target)
            })
        }
    }

    #[inline(always)]
    unsafe fn push(&self, mapping: &mut P::Mapping, posting: &mut Posting<'_>) {
        let request = match self.extra {
            Extra::None => verbs::SendWr::send(Sge::EMPTY, None),
            Extra::Invalidate(rkey) => verbs::SendWr::send(Sge::EMPTY, Some(rkey)),
            Extra::Immediate(data) => verbs::SendWr::send(Sge::EMPTY, None).with_immediate(data),
        };
        // SAFETY: `map` has checked that the payload fits.
        unsafe { self.payload.push(mapping, request, posting) }
    }
}

/// A send from a datagram queue. See [`send_to`].
#[must_use]
pub struct DatagramWr<P> {
    payload: P,
    /// Held until the completion, so that the AH outlives the work request.
    address: Address,
    queue: u32,
    qkey: u32,
}

/// Sends `payload` from a datagram queue. It is refused with `EINVAL` unless the address is in the
/// queue's domain.
#[inline]
pub fn send_to<P: Payload>(payload: P, to: &Destination<'_>) -> DatagramWr<P> {
    DatagramWr {
        payload,
        address: to.address.clone(),
        queue: to.queue,
        qkey: to.qkey,
    }
}

impl<P: Payload> Request for DatagramWr<P> {
    type Memory = P;
    type Output = P;
}

impl<P: Payload> Steps<P, P> for DatagramWr<P> {
    payload_steps!(payload, ToDevice);

    #[inline(always)]
    unsafe fn map(&mut self, target: Target<'_>) -> Result<P::Mapping> {
        if !target.qp.is_datagram() || !Arc::ptr_eq(&self.address.0.domain, &target.queue.domain) {
            return Err(EINVAL);
        }
        // SAFETY: `cancel` or `complete` unmaps it before the queue stops.
        unsafe {
            self.payload.map_checked(target, ToDevice, |it, mapping| {
                it.check_fits(mapping, target)
            })
        }
    }

    #[inline(always)]
    unsafe fn push(&self, mapping: &mut P::Mapping, posting: &mut Posting<'_>) {
        let to = Destination {
            address: &self.address,
            queue: self.queue,
            qkey: self.qkey,
        };
        // SAFETY: `map` has checked that the payload fits, and `self` holds the AH.
        unsafe {
            self.payload
                .push(mapping, verbs::SendWr::datagram(Sge::EMPTY, &to), posting)
        }
    }
}
