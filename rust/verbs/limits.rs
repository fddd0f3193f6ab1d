// SPDX-License-Identifier: GPL-2.0

//! What a device can do: its [`Transport`] and its [`Limits`]. Neither changes while it exists.

use super::quirks::DriverQuirks;
use crate::bindings;

/// The IP addressing header that `rdma_cm` puts in front of a REQ's private data.
const CMA_HEADER_BYTES: usize = 36;
/// The read depths that MPA revision 2 puts in front of the private data.
const MPA_V2_HEADER_BYTES: usize = 4;
const MEM_MGT_EXTENSIONS: u64 = bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;

/// The transport protocol of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// InfiniBand's. That includes RoCE, whose ports have the Ethernet
    /// [`LinkLayer`](crate::LinkLayer).
    InfiniBand,
    /// iWARP, which runs over TCP. It has no datagrams, MADs or RNR retries.
    Iwarp,
}

/// The limits of a device, from [`Device::limits`](crate::Device::limits).
///
/// # Examples
///
/// Ask for no more than the device has:
///
/// ```
/// # let (device, domain, port) = (&rig.device, &rig.domain, PORT);
/// let limits = device.limits();
/// let depth = limits.max_queue_depth.min(limits.max_cq_entries / 2).min(256);
/// let queue = Queue::builder(domain).send_depth(depth).recv_depth(depth);
/// assert!(queue.loopback(port).is_ok());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most work requests on a send queue or a receive queue.
    pub max_queue_depth: u32,
    /// The most scatter/gather entries in a send or an RDMA write.
    pub max_send_sges: u32,
    /// The most scatter/gather entries in a receive.
    pub max_recv_sges: u32,
    pub(crate) max_read_sges: u32,
    pub(crate) max_srq_sges: u32,
    /// The most entries in a CQ.
    pub max_cq_entries: u32,
    /// The number of completion vectors.
    pub comp_vectors: u32,
    /// The most receives on a shared receive queue, or 0 if ibal cannot use any on the device.
    pub max_srq_depth: u32,
    /// Whether a queue can post atomic operations.
    pub atomics: bool,
    /// The most pages in a fast-registration MR.
    pub max_mr_pages: u32,
    /// The device has fast registration, and sends with invalidate.
    pub(crate) has_invalidation: bool,
    /// The most RDMA reads and atomics that a connection can have outstanding at its peer.
    pub max_initiator_depth: u8,
    /// The most RDMA reads and atomics that a connection can serve at once.
    pub max_responder_resources: u8,
    /// The most bytes of private data for [`Queue::connect`](crate::Queue::connect).
    pub max_connect_data: usize,
    /// The most bytes of private data for [`Queue::accept`](crate::Queue::accept).
    pub max_accept_data: usize,
    /// The most bytes of private data for [`CmId::reject`](crate::CmId::reject).
    pub max_reject_data: usize,
}

impl Limits {
    pub(super) fn new(
        attrs: &bindings::ib_device_attr,
        quirks: &DriverQuirks,
        comp_vectors: u32,
        transport: Transport,
    ) -> Self {
        let private_data = |ib_bytes: usize| match transport {
            Transport::InfiniBand => ib_bytes,
            // MPA has room for 512. siw keeps the length in a byte, and adds the header to that.
            Transport::Iwarp => usize::from(u8::MAX) - MPA_V2_HEADER_BYTES,
        };
        let request_bytes = bindings::IB_CM_REQ_PRIVATE_DATA_SIZE as usize - CMA_HEADER_BYTES;
        let saturate = |depth: u32| depth.try_into().unwrap_or(u8::MAX);
        Self {
            max_queue_depth: attrs.max_qp_wr,
            max_send_sges: attrs.max_send_sge.max(1),
            max_recv_sges: attrs.max_recv_sge.max(1),
            max_read_sges: attrs.max_sge_rd.max(1),
            max_srq_sges: attrs.max_srq_sge.max(1),
            max_cq_entries: attrs.max_cqe,
            comp_vectors,
            max_srq_depth: match attrs.max_srq {
                1.. if quirks.drains_srqs => attrs.max_srq_wr,
                _ => 0,
            },
            atomics: attrs.atomic_cap != bindings::IB_ATOMIC_NONE && quirks.posts_atomics,
            max_mr_pages: quirks.max_pages,
            has_invalidation: attrs.device_cap_flags & MEM_MGT_EXTENSIONS != 0,
            max_initiator_depth: saturate(attrs.max_qp_init_rd_atom),
            max_responder_resources: saturate(attrs.max_qp_rd_atom),
            max_connect_data: private_data(request_bytes),
            max_accept_data: private_data(bindings::IB_CM_REP_PRIVATE_DATA_SIZE as usize),
            max_reject_data: private_data(bindings::IB_CM_REJ_PRIVATE_DATA_SIZE as usize),
        }
    }
}
