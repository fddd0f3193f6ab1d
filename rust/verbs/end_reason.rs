// SPDX-License-Identifier: GPL-2.0

//! Why a queue has ended.

use kernel::prelude::*;

/// The first cause of a queue's end, from [`Queue::end_reason`](crate::Queue::end_reason).
///
/// # Examples
///
/// The peer refuses a write with a bad key, which ends the queue:
///
/// ```
/// # let (queue, timeout) = (Queue::builder(&mock_domain(rig)?).loopback(PORT)?, limit());
/// assert_eq!(queue.end_reason(), None);
///
/// let (address, rkey) = (0, 0xdead00);
/// let (promise, written) = Pending::new()?;
/// queue.write(Buffer::new(8)?, Remote { address, rkey }, |result, _| promise.keep(result))?;
/// assert_eq!(written.wait(timeout)?, Err(EACCES));
/// assert_eq!(queue.end_reason(), Some(EndReason::WorkRequest(EACCES)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EndReason {
    /// The ULP destroyed or dropped the queue, or an object that it depends on.
    Destroyed,
    /// The peer closed the connection.
    Disconnected,
    /// One side rejected the connection.
    Rejected,
    /// The peer did not answer while the connection was set up, or its MAC address has changed.
    Unreachable,
    /// A work request failed with this error, or the device refused to take it.
    WorkRequest(Error),
    /// The device put the QP in the error state, for example because the peer used a bad key, or
    /// reported that its CQ, its SRQ or the device itself has failed. Or the CM could not
    /// complete the handshake.
    Fatal,
    /// The local address was removed, or has moved to another device. Or the port has lost the
    /// queue's P_Key.
    AddressChanged,
    /// The device was removed.
    DeviceRemoved,
}
