// SPDX-License-Identifier: GPL-2.0

//! Creating a queue whose QP ibal owns.
//!
//! A connected queue leaves its state transitions to `rdma_cm`. Loopback and datagram queues are
//! moved to RTS here.

use super::{ibal_qp::Transport, inner::QpOwner, IbalQp, Queue, QueueInner};
use crate::{
    bindings,
    object::{Node, NodeBuilder, Resource},
    sys::{log_err, reclaim, ReadOnce, TIMEOUTS},
    verbs::{
        address::Path,
        cm::CmId,
        cq::{Cq, CqInner, Poll},
        domain::DomainInner,
        mr::MrCaps,
        wr_tracker::WrTracker,
    },
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

const DEFAULT_DEPTH: u32 = 64;
const RETRIES: u8 = 7;
/// An estimate of a provider's memory for each work request, including its rounding of the depth.
const ENTRY_BYTES: usize = 512;

/// The local ACK timeout in the encoding of `ib_qp_attr::timeout`: 4.096 us * 2^n.
fn ack_timeout() -> u8 {
    let units = u64::from(TIMEOUTS.ack.msecs()) * 1_000_000 / 4096;
    units.clamp(2, 1 << 31).ilog2() as u8
}

/// The settings for a new [`Queue`].
///
/// [`connected`](Self::connected), [`loopback`](Self::loopback) and [`datagram`](Self::datagram)
/// create the queue, and sleep. They fail with `EINVAL` for a depth that the device does not
/// support or a CQ or ID of another device, with `ENOMEM`, and with `ENOSPC` if the CQ has too few
/// entries left.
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
    send_depth: u32,
    recv_depth: u32,
    integrity: bool,
}

impl<'a> QueueBuilder<'a> {
    pub(crate) fn new(domain: &'a Arc<DomainInner>) -> Self {
        Self {
            domain,
            cq: None,
            send_depth: DEFAULT_DEPTH,
            recv_depth: DEFAULT_DEPTH,
            integrity: false,
        }
    }

    /// How many work requests may be on the send queue at once.
    pub fn send_depth(self, send_depth: u32) -> Self {
        Self { send_depth, ..self }
    }

    /// How many receives may be posted at once.
    pub fn recv_depth(self, recv_depth: u32) -> Self {
        Self { recv_depth, ..self }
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

    /// Creates an RC queue for `id`, ready for [`Queue::accept`] or [`Queue::connect`].
    ///
    /// The queue is torn down when the connection ends, and tearing it down disconnects.
    pub fn connected(self, id: &CmId) -> Result<Queue> {
        self.build(Transport::Connected(id.0.arc().clone()), 0, |_| Ok(()))
            .inspect(|_| id.0.committed.store(true, Relaxed))
    }

    /// Creates an RC queue that is connected to itself on `port`.
    ///
    /// Fails with `EOPNOTSUPP` on iWARP.
    pub fn loopback(self, port: u32) -> Result<Queue> {
        let adapter = &self.domain.adapter;
        let ah_attr = Path::loopback_attr(adapter, port)?;
        let path_mtu = adapter.query_port(port)?.active_mtu;
        self.build(Transport::Loopback, port, |queue| {
            let access = bindings::IB_ACCESS_REMOTE_READ | bindings::IB_ACCESS_REMOTE_WRITE;
            let attr = bindings::ib_qp_attr {
                port_num: port,
                qp_access_flags: access as c_int,
                ah_attr,
                path_mtu,
                dest_qp_num: queue.number(),
                max_rd_atomic: 1,
                max_dest_rd_atomic: 1,
                min_rnr_timer: 1,
                timeout: ack_timeout(),
                retry_cnt: RETRIES,
                rnr_retry: RETRIES,
                ..pin_init::zeroed()
            };
            use bindings::*;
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
    /// Fails with `EOPNOTSUPP` on iWARP.
    pub fn datagram(self, port: u32, qkey: u32) -> Result<Queue> {
        self.domain.adapter.check_port(port)?;
        if self.domain.adapter.is_iwarp() {
            return Err(log_err!(EOPNOTSUPP, "iWARP has no datagram queues"));
        }
        self.build(Transport::Datagram, port, |queue| {
            let attr = bindings::ib_qp_attr {
                port_num: port,
                qkey,
                ..pin_init::zeroed()
            };
            modify_to_rts(queue, attr, [bindings::IB_QP_QKEY, 0, 0])
        })
    }

    fn check_depths(&self) -> Result {
        let _guard = self.domain.node().enter()?;
        // SAFETY: The device is valid while the active reference on the domain is held.
        let limit = unsafe { (*self.domain.adapter.as_raw()).attrs.max_qp_wr };
        for depth in [self.send_depth, self.recv_depth] {
            if !(1..=limit).contains(&depth) {
                return Err(log_err!(
                    EINVAL,
                    "a queue's depth is 1 to {limit}, not {depth}"
                ));
            }
        }
        Ok(())
    }

    fn build(
        &self,
        transport: Transport,
        port: u32,
        start: impl FnOnce(&QueueInner) -> Result,
    ) -> Result<Queue> {
        self.check_depths()?;
        let domain = self.domain;
        let datagram = matches!(transport, Transport::Datagram);
        if self.integrity && (datagram || MrCaps::of(domain)?.integrity_pages == 0) {
            return Err(log_err!(EOPNOTSUPP, "the queue cannot have integrity MRs"));
        }
        // mlx5 turns an integrity registration into up to four WQEs, and a flush completes each.
        let cqes_per_wr = if self.integrity { 3 } else { 1 };
        let sends = self.send_depth.saturating_mul(cqes_per_wr);
        let entries = sends.checked_add(self.recv_depth).ok_or(EINVAL)?;
        let cq = match self.cq {
            Some(cq) => cq.0.clone(),
            None => CqInner::create(&domain.parent, &domain.adapter, entries, Poll::Workqueue)?,
        };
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
        let mut builder = NodeBuilder::under(domain.node()).using(cq.node());
        if let Some(cm) = &cm {
            builder = builder.using(cm.node());
        }
        let new = |node: Arc<Node>| {
            let own = IbalQp {
                transport,
                cq: cq.arc().clone(),
                tracker: WrTracker::new(node.clone(), self.send_depth, self.recv_depth)?,
                integrity: self.integrity,
                cq_entries: Atomic::new(0),
                can_send: ReadOnce::new(false),
                post_failed: ReadOnce::new(false),
            };
            Ok(QueueInner::new(node, domain, QpOwner::Ibal(own)))
        };
        let init = |node| pin_init::pin_init_scope(move || new(node));
        let queue = builder.create(init, |queue| {
            let own = queue.ibal_qp()?;
            cq.reserve(entries)?;
            own.cq_entries.store(entries, Relaxed);
            queue.set_cqs([cq.cq.get(); 2])?;
            // SAFETY: `create` holds active references on the domain, the CQ and the CM ID, and the
            // tree releases them after the queue. The new QP is in the domain's PD, and is valid
            // until `IbalQp::stop` destroys it.
            unsafe { queue.set_qp(own.create_qp(domain.as_raw_pd(), port)?) }?;
            start(queue)
        })?;
        Ok(Queue(queue))
    }
}

/// Moves a queue that is being created through INIT and RTR to RTS.
///
/// `masks` selects the attributes for each transition, beyond those that every QP type needs.
fn modify_to_rts(queue: &QueueInner, attr: bindings::ib_qp_attr, masks: [u32; 3]) -> Result {
    let [init, rtr, rts] = masks;
    let init = init | bindings::IB_QP_PKEY_INDEX | bindings::IB_QP_PORT;
    for (qp_state, mask) in [
        (bindings::IB_QPS_INIT, init),
        (bindings::IB_QPS_RTR, rtr),
        (bindings::IB_QPS_RTS, rts | bindings::IB_QP_SQ_PSN),
    ] {
        let mut attr = bindings::ib_qp_attr { qp_state, ..attr };
        let mask = (mask | bindings::IB_QP_STATE) as c_int;
        // SAFETY: The QP is set, and `create` holds an active reference on the queue.
        to_result(unsafe { bindings::ib_modify_qp(queue.qp.get(), &mut attr, mask) })?;
    }
    queue.ibal_qp()?.can_send.set(true);
    Ok(())
}
