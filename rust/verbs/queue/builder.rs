// SPDX-License-Identifier: GPL-2.0

//! Creating a queue whose QP ibal owns.
//!
//! A connected queue leaves its state transitions to `rdma_cm`. Loopback and datagram queues are
//! moved to RTS here.

use super::{
    caps::{check_sges, check_size, QpCaps},
    events::handle_event,
    fence_mr::FenceMr,
    ibal_qp::{Partition, Transport},
    inner::QpOwner,
    srq::Srq,
    transfer::{TransferAttr, TransferSizes, Transfers},
    IbalQp, Queue, QueueInner,
};
use crate::{
    bindings,
    object::{Handle, Node, NodeBuilder, Resource},
    sys::{log_err, reclaim, ReadOnce, TIMEOUTS},
    verbs::{
        address::Path,
        cm::CmId,
        cq::{Cq, CqInner, Poll},
        domain::DomainInner,
        mr::MrCaps,
        port::{max_message_size, mtu_bytes},
        wr_tracker::{QpType, WrTracker, ENTRY_BYTES},
    },
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, SetOnce,
    },
};

const DEFAULT_DEPTH: u32 = 64;
const RETRIES: u8 = 7;

/// The settings for a new [`Queue`].
///
/// [`connected`](Self::connected), [`loopback`](Self::loopback) and [`datagram`](Self::datagram)
/// create the queue, and sleep. They fail with `EINVAL` for a size that the device does not
/// support, a CQ or ID of another device or an SRQ of another domain, with `ENOMEM`, and with
/// `ENOSPC` if the CQ has too few entries left.
///
/// # Examples
///
/// Make an RC QP and a UD QP:
///
/// ```
/// # let (domain, port) = (&rig.domain, PORT);
/// const QKEY: u32 = 0x1234;
///
/// let reliable = Queue::builder(domain).send_depth(128).loopback(port)?;
/// let datagram = Queue::builder(domain).recv_depth(16).datagram(port, QKEY)?;
/// assert!(reliable.number() != datagram.number());
///
/// let too_deep = Queue::builder(domain).send_depth(u32::MAX).loopback(port);
/// assert_eq!(too_deep.err(), Some(EINVAL));
/// ```
#[must_use]
pub struct QueueBuilder<'a> {
    domain: &'a Arc<DomainInner>,
    cq: Option<&'a Cq>,
    srq: Option<&'a Srq>,
    send_depth: u32,
    recv_depth: u32,
    send_sges: u32,
    recv_sges: u32,
    max_inline: u32,
    pkey: u16,
    pub(crate) transfers: Option<TransferAttr>,
    integrity: bool,
    chains: bool,
}

/// The settings of a [`QueueBuilder`], checked against the device.
struct QueueSizes {
    caps: QpCaps,
    /// The send-queue entries that operations reserve.
    send_depth: u32,
    recv_depth: u32,
    cq_entries: u32,
    transfers: Option<TransferSizes>,
}

impl<'a> QueueBuilder<'a> {
    pub(crate) fn new(domain: &'a Arc<DomainInner>) -> Self {
        Self {
            domain,
            cq: None,
            send_depth: DEFAULT_DEPTH,
            recv_depth: DEFAULT_DEPTH,
            send_sges: 1,
            recv_sges: 1,
            max_inline: 0,
            pkey: 0,
            srq: None,
            transfers: None,
            integrity: false,
            chains: false,
        }
    }

    /// For a ULP's queue, on which a chain may go on after a read.
    pub(super) fn with_chains(self) -> Self {
        let chains = true;
        Self { chains, ..self }
    }

    /// How many work requests may be on the send queue at once.
    pub fn send_depth(self, send_depth: u32) -> Self {
        Self { send_depth, ..self }
    }

    /// How many receives may be posted at once.
    pub fn recv_depth(self, recv_depth: u32) -> Self {
        Self { recv_depth, ..self }
    }

    /// How many contiguous parts a send may have. 1 by default, and at most 16.
    pub fn send_sges(self, send_sges: u32) -> Self {
        Self { send_sges, ..self }
    }

    /// How many parts a receive may have. 1 by default, and at most 16.
    pub fn recv_sges(self, recv_sges: u32) -> Self {
        Self { recv_sges, ..self }
    }

    /// Copies [`Message`](crate::Message)s of up to `max_inline` bytes into their work requests,
    /// which saves the device a DMA read. 0 by default.
    ///
    /// A driver may grant less, and those messages are then sent as any other. Or it may refuse
    /// the queue with `EINVAL`, since no attribute tells its limit.
    pub fn max_inline(self, max_inline: u32) -> Self {
        Self { max_inline, ..self }
    }

    /// Puts a datagram or loopback queue in the partition of `pkey`. With 0, the default, it is in
    /// that of the port's first P_Key.
    ///
    /// Creation fails with `ENOENT` if the port is no member. The queue ends with
    /// [`EndReason::AddressChanged`](crate::EndReason::AddressChanged) if the subnet manager takes
    /// that entry of the P_Key table away. A connection has the partition of its IP address.
    pub fn pkey(self, pkey: u16) -> Self {
        Self { pkey, ..self }
    }

    /// Takes a reliable queue's receives from `srq`, and completes its operations on that one's CQ.
    pub fn srq(self, srq: &'a Srq) -> Self {
        let srq = Some(srq);
        Self { srq, ..self }
    }

    /// Lets a reliable queue register integrity MRs. Creation fails with `EOPNOTSUPP` if it cannot.
    ///
    /// The send queue then takes more memory, and reserves three CQ entries for each work request.
    pub fn integrity(self, integrity: bool) -> Self {
        Self { integrity, ..self }
    }

    /// Completes operations on `cq`.
    pub fn cq(self, cq: &'a Cq) -> Self {
        Self {
            cq: Some(cq),
            ..self
        }
    }

    /// How many entries a queue with these settings reserves in its CQ.
    ///
    /// Fails with `EINVAL` for a size that the device does not support, or with `ENODEV`.
    pub fn cq_entries(&self) -> Result<u32> {
        Ok(self.sizes()?.cq_entries)
    }

    /// Creates an RC queue for `id`, ready for [`Queue::accept`] or [`Queue::connect`].
    ///
    /// The queue is torn down when the connection ends, and tearing it down disconnects.
    pub fn connected(self, id: &CmId) -> Result<Queue> {
        self.build(Transport::Connected(id.0.arc().clone()), 0, |_, _| Ok(()))
            .inspect(|_| id.0.committed.store(true, Relaxed))
    }

    /// Creates an RC queue that is connected to itself on `port`.
    ///
    /// Fails with `EOPNOTSUPP` on iWARP.
    pub fn loopback(self, port: u32) -> Result<Queue> {
        let adapter = &self.domain.adapter;
        let ah_attr = Path::loopback_attr(adapter, port)?;
        self.build(Transport::Loopback, port, |queue, port_attr| {
            use bindings::*;
            let atomic = u32::from(adapter.limits.atomics) * IB_ACCESS_REMOTE_ATOMIC;
            let access = IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE | atomic;
            let attr = bindings::ib_qp_attr {
                port_num: port,
                qp_access_flags: access as c_int,
                ah_attr,
                path_mtu: port_attr.active_mtu,
                dest_qp_num: queue.number(),
                max_rd_atomic: 1,
                max_dest_rd_atomic: 1,
                min_rnr_timer: 1,
                timeout: TIMEOUTS.loopback_ack(),
                retry_cnt: RETRIES,
                rnr_retry: RETRIES,
                ..pin_init::zeroed()
            };
            let rtr = IB_QP_AV
                | IB_QP_PATH_MTU
                | IB_QP_DEST_QPN
                | IB_QP_RQ_PSN
                | IB_QP_MAX_DEST_RD_ATOMIC
                | IB_QP_MIN_RNR_TIMER;
            let rts = IB_QP_TIMEOUT | IB_QP_RETRY_CNT | IB_QP_RNR_RETRY | IB_QP_MAX_QP_RD_ATOMIC;
            modify_to_rts(queue, attr, [IB_QP_ACCESS_FLAGS, rtr, rts])
        })
    }

    /// Creates a UD queue on `port` that receives messages with `qkey`.
    ///
    /// Fails with `EOPNOTSUPP` on iWARP, mana and qedr.
    pub fn datagram(self, port: u32, qkey: u32) -> Result<Queue> {
        self.domain.adapter.check_port(port)?;
        if self.domain.adapter.is_iwarp() {
            return Err(log_err!(EOPNOTSUPP, "iWARP has no datagram queues"));
        }
        if !self.domain.adapter.quirks()?.has_datagrams {
            return Err(log_err!(
                EOPNOTSUPP,
                "the driver has no datagram queues that work"
            ));
        }
        self.build(Transport::Datagram, port, |queue, _| {
            let attr = bindings::ib_qp_attr {
                port_num: port,
                qkey,
                ..pin_init::zeroed()
            };
            modify_to_rts(queue, attr, [bindings::IB_QP_QKEY, 0, 0])
        })
    }

    fn sizes(&self) -> Result<QueueSizes> {
        let (limits, _guard) = (&self.domain.adapter.limits, self.domain.node().enter()?);
        check_size("a queue's depth", self.send_depth, limits.max_queue_depth)?;
        check_size("a queue's depth", self.recv_depth, limits.max_queue_depth)?;
        check_sges(
            "the number of SGEs in a send",
            self.send_sges,
            limits.max_send_sges,
        )?;
        check_sges(
            "the number of SGEs in a receive",
            self.recv_sges,
            limits.max_recv_sges,
        )?;
        let has_rq = u32::from(self.srq.is_none());
        let quirks = self.domain.adapter.quirks()?;
        let mut caps = QpCaps {
            sq_size: self.send_depth,
            fence_wrs: 0,
            signal_all: quirks.must_signal_all,
            empty_reads: quirks.has_empty_reads,
            send_sges: self.send_sges,
            read_sges: 1,
            recv_sges: self.recv_sges * has_rq,
            iwarp: self.domain.adapter.is_iwarp(),
            has_invalidation: limits.has_invalidation,
        };
        let size = |attr| TransferSizes::new(attr, self.domain, &mut caps);
        let transfers = self.transfers.map(size).transpose()?;
        let (count, extra_wrs) = transfers.map_or((0, 0), |it| (it.attr.count, it.extra_wrs));
        let send_depth = self.send_depth.saturating_add(count);
        caps.sq_size = send_depth.saturating_add(count.saturating_mul(extra_wrs));
        check_size(
            "a send queue's size with its transfers",
            caps.sq_size,
            limits.max_queue_depth,
        )?;

        // mlx5 turns an integrity registration into up to four WQEs, and a flush completes each.
        let cqes_per_wr = if self.integrity { 3 } else { 1 };
        let (sends, recv_depth) = (
            caps.sq_size.saturating_mul(cqes_per_wr),
            self.recv_depth * has_rq,
        );
        Ok(QueueSizes {
            caps,
            send_depth,
            recv_depth,
            cq_entries: sends.checked_add(recv_depth).ok_or(EINVAL)?,
            transfers,
        })
    }

    fn partition(&self, transport: &Transport, port: u32) -> Result<Option<Partition>> {
        let pkey = self.pkey;
        if pkey == 0 {
            return Ok(None);
        }
        if transport.cm_id().is_some() {
            return Err(log_err!(EINVAL, "a connection has its address's P_Key"));
        }
        let index = self.domain.adapter.require_pkey(port, pkey)?;
        Ok(Some(Partition { port, index, pkey }))
    }

    /// The CQ that was given, or the SRQ's, or else a new one.
    fn cq_for(&self, entries: u32) -> Result<Handle<CqInner>> {
        let domain = self.domain;
        match (self.srq, self.cq) {
            (Some(srq), cq) => {
                let same_cq = cq.is_none_or(|cq| Arc::ptr_eq(cq.0.arc(), &srq.0.cq));
                if !same_cq || !Arc::ptr_eq(&srq.0.domain, domain) {
                    return Err(log_err!(
                        EINVAL,
                        "a queue must have its SRQ's domain and CQ"
                    ));
                }
                srq.0.cq.node().handle().ok_or(ENODEV)
            }
            (None, Some(cq)) => Ok(cq.0.clone()),
            (None, None) => CqInner::create(
                &domain.parent,
                &domain.adapter,
                entries,
                Poll::Workqueue,
                None,
            ),
        }
    }

    fn build(
        &self,
        transport: Transport,
        port: u32,
        start: impl FnOnce(&QueueInner, &bindings::ib_port_attr) -> Result,
    ) -> Result<Queue> {
        let (domain, mut sizes) = (self.domain, self.sizes()?);
        let datagram = matches!(transport, Transport::Datagram);
        if self.integrity && (datagram || MrCaps::of(domain)?.integrity_pages == 0) {
            return Err(log_err!(EOPNOTSUPP, "the queue cannot have integrity MRs"));
        }
        if datagram && self.srq.is_some() {
            return Err(log_err!(EINVAL, "a datagram queue cannot have an SRQ"));
        }
        let partition = self.partition(&transport, port)?;
        let quirks = domain.adapter.quirks()?;
        if self.chains && !datagram && quirks.fence_hangs {
            sizes.caps.fence_wrs = sizes.send_depth;
        }
        let entries = sizes.cq_entries;
        let cq = self.cq_for(entries)?;
        let cm = transport.cm_id().cloned();
        // With another client's CQ or ID, closing that client would tear this queue down, and this
        // client's callbacks could run after it is closed.
        let on_device = |node: &Node| node.is_child_of(&domain.parent);
        if !on_device(cq.node()) || cm.as_ref().is_some_and(|cm| !on_device(cm.node())) {
            return Err(log_err!(
                EINVAL,
                "a queue's CQ and CM ID must be on its domain's device"
            ));
        }
        if entries > cq.entries {
            return Err(ENOSPC);
        }
        reclaim::check_mem_available((entries as usize).saturating_mul(ENTRY_BYTES))?;
        let mrs = sizes
            .transfers
            .map_or(Ok(None), |it| it.create_mrs(domain))?;
        let mrs = mrs.as_ref().map(|pool| pool.node());

        let used = [
            Some(cq.node()),
            cm.as_ref().map(|cm| cm.node()),
            self.srq.map(|srq| srq.0.node()),
            mrs,
        ];
        let builder = used
            .into_iter()
            .flatten()
            .fold(NodeBuilder::under(domain.node()), NodeBuilder::using);
        let new = |node: Arc<Node>| {
            let qp_type = if datagram {
                QpType::Datagram
            } else {
                QpType::Reliable
            };
            let own = IbalQp {
                transport,
                partition,
                cq: cq.arc().clone(),
                tracker: WrTracker::new(node.clone(), qp_type, sizes.send_depth, sizes.recv_depth)?,
                srq: self.srq.map(|srq| srq.0.arc().clone()),
                transfers: sizes
                    .transfers
                    .map(|it| Transfers::new(domain, it, mrs))
                    .transpose()?,
                caps: sizes.caps,
                fence_mr: SetOnce::new(),
                max_len: ReadOnce::new(0),
                max_inline: ReadOnce::new(self.max_inline.min(quirks.max_inline)),
                integrity: self.integrity,
                cq_entries: Atomic::new(0),
                can_read: ReadOnce::new(true),
                post_failed: ReadOnce::new(false),
            };
            Ok(QueueInner::new(node, domain, QpOwner::Ibal(own)))
        };
        let init = |node| pin_init::pin_init_scope(move || new(node));
        let queue = builder.create(init, |queue| {
            let own = queue.ibal_qp()?;
            cq.reserve(entries)?;
            own.cq_entries.store(entries, Relaxed);
            // A queue with an SRQ shares that one's pollers already.
            if own.srq.is_none() {
                queue.set_cqs([cq.cq.get(); 2])?;
            }
            // SAFETY: `create` holds active references on the domain, the CQ, the SRQ and the CM
            // ID, and the tree releases them after the queue.
            let qp = unsafe { own.create_qp(domain.as_raw_pd(), port, handle_event) }?;
            // SAFETY: The new QP is in the domain's PD, and is valid until `IbalQp::stop`.
            unsafe { queue.set_qp(qp) }?;
            if own.caps.fence_wrs != 0 {
                // SAFETY: The queue has its QP, so its stop destroys the MR, ahead of the domain.
                own.fence_mr.populate(unsafe { FenceMr::new(domain) }?);
            }
            // SAFETY: The QP is valid. Its port is set, by the CM if it has an ID.
            let port = domain.adapter.query_port(unsafe { (*qp).port })?;
            own.max_len.set(if datagram {
                // Every port carries the smallest MTU, even while it reports none.
                mtu_bytes(&port).max(256)
            } else {
                max_message_size(&port)
            });
            start(queue, &port)
        })?;
        // An event may have come before the queue was in the tree.
        queue.check_partition();
        Ok(Queue(queue))
    }
}

/// Moves a queue that is being created through INIT and RTR to RTS.
///
/// `masks` selects the attributes for each transition, beyond those that every QP type needs.
fn modify_to_rts(queue: &QueueInner, attr: bindings::ib_qp_attr, masks: [u32; 3]) -> Result {
    let ([init, rtr, rts], own) = (masks, queue.ibal_qp()?);
    let pkey_index = own.partition.map_or(0, |partition| partition.index);
    let init = init | bindings::IB_QP_PKEY_INDEX | bindings::IB_QP_PORT;
    for (qp_state, mask) in [
        (bindings::IB_QPS_INIT, init),
        (bindings::IB_QPS_RTR, rtr),
        (bindings::IB_QPS_RTS, rts | bindings::IB_QP_SQ_PSN),
    ] {
        let mut attr = bindings::ib_qp_attr {
            qp_state,
            pkey_index,
            ..attr
        };
        let mask = (mask | bindings::IB_QP_STATE) as c_int;
        // SAFETY: The QP is set, and `create` holds an active reference on the queue.
        to_result(unsafe { bindings::ib_modify_qp(queue.qp.get(), &mut attr, mask) })?;
    }
    own.tracker.can_send.set_release(true);
    Ok(())
}
