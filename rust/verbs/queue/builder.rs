// SPDX-License-Identifier: GPL-2.0

//! Making a QP of ibal's own, and bringing it up.

use super::{own::Transport, IbalQp, QpOwner, Queue, QueueInner, Ring};
use crate::{
    bindings,
    object::{Handle, Node, NodeBuilder, Resource},
    sys::{log::log_err, read_once::ReadOnce, reclaim, timeout::TIMEOUTS},
    verbs::{
        cm::CmId,
        cq::{Cq, CqInner, Poll},
        domain::{Domain, DomainInner},
        label::Label,
        mr::MrCaps,
    },
};
use kernel::{error::to_result, prelude::*, sync::Arc};

const DEFAULT_DEPTH: u32 = 64;
const RETRIES: u8 = 7;
/// A guess at what a provider keeps for each request of a QP, after rounding the depth up.
const ENTRY_BYTES: usize = 512;

/// As a QP takes it: 4.096 us times 2 to this power.
fn ack_timeout() -> u8 {
    let units = u64::from(TIMEOUTS.ack.msecs()) * 1_000_000 / 4096;
    units.clamp(2, 1 << 31).ilog2() as u8
}

/// The settings for a new [`Queue`]. The three calls that make one sleep.
///
/// They fail with `EINVAL` for a depth that the device cannot give or a part from another device,
/// with `ENOMEM`, and with `ENOSPC` if the CQ has too few entries left.
#[must_use]
pub struct QueueBuilder<'a> {
    domain: &'a Arc<DomainInner>,
    cq: Option<&'a Cq>,
    send_depth: u32,
    recv_depth: u32,
    integrity: bool,
}

impl Queue {
    /// Starts on a queue in `domain`, with depths of 64 and a workqueue-polled CQ of its own.
    pub fn builder(domain: &Domain) -> QueueBuilder<'_> {
        QueueBuilder::new(domain.0.arc())
    }

    /// Accepts the request that the queue was made for. Post receives first. Sleeps.
    ///
    /// `data` goes to the peer. Fails with `EINVAL` if the queue was not made for a request.
    pub fn accept(&self, data: &[u8]) -> Result {
        let (own, _guard) = (self.0.ibal_qp()?, self.0.node.enter()?);
        let Transport::Connected(cm) = &own.transport else {
            return Err(EINVAL);
        };
        // The peer's first message can complete, and be answered, before the accept returns.
        cm.accept(data, || own.can_send.set(true))
    }

    /// Connects to the address that the queue's [`CmId`] resolved. Sleeps, killably, for the answer.
    ///
    /// `data` goes to the peer. Fails with `ECONNREFUSED`, `EHOSTUNREACH` or `ETIMEDOUT`, after
    /// which the queue is dead, or with `EINVAL` if the ID is not a resolved one.
    pub fn connect(&self, data: &[u8]) -> Result {
        let (own, _guard) = (self.0.ibal_qp()?, self.0.node.enter()?);
        let Transport::Connected(cm) = &own.transport else {
            return Err(EINVAL);
        };
        cm.connect(data)?;
        own.can_send.set(true);
        Ok(())
    }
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

    /// Lets a reliable queue register integrity MRs, or fails with `EOPNOTSUPP`.
    ///
    /// Its send queue then takes more memory, and claims three CQ entries for each slot.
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

    /// Makes a reliable queue for `id`, ready for [`Queue::accept`] or [`Queue::connect`].
    ///
    /// The queue is torn down when the connection ends, and tearing it down disconnects.
    pub fn connected(self, id: &CmId) -> Result<Queue> {
        self.build(Transport::Connected(id.0.arc().clone()), 0, |_| Ok(()))
            .inspect(|_| id.0.spent.set(true))
    }

    /// Makes a reliable queue that is connected to itself on `port`. Fails with `EOPNOTSUPP` on iWARP.
    pub fn loopback(self, port: u32) -> Result<Queue> {
        let adapter = &self.domain.adapter;
        let ah_attr = adapter.loopback_address(port)?;
        let path_mtu = adapter.query_port(port)?.active_mtu;
        self.build(Transport::Loopback, port, |queue| {
            let access = bindings::IB_ACCESS_REMOTE_READ | bindings::IB_ACCESS_REMOTE_WRITE;
            let attr = bindings::ib_qp_attr {
                port_num: port,
                qp_access_flags: access as c_int,
                ah_attr,
                path_mtu,
                dest_qp_num: queue.number.get(),
                max_rd_atomic: 1,
                max_dest_rd_atomic: 1,
                min_rnr_timer: 1,
                timeout: ack_timeout(),
                retry_cnt: RETRIES,
                rnr_retry: RETRIES,
                ..pin_init::zeroed()
            };
            use bindings::*;
            let to_receive = IB_QP_AV
                | IB_QP_PATH_MTU
                | IB_QP_DEST_QPN
                | IB_QP_RQ_PSN
                | IB_QP_MAX_DEST_RD_ATOMIC
                | IB_QP_MIN_RNR_TIMER;
            let to_send =
                IB_QP_TIMEOUT | IB_QP_RETRY_CNT | IB_QP_RNR_RETRY | IB_QP_MAX_QP_RD_ATOMIC;
            queue.bring_up(attr, [IB_QP_ACCESS_FLAGS, to_receive, to_send])
        })
    }

    /// Makes a datagram queue on `port` that takes messages with `qkey`.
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
            queue.bring_up(attr, [bindings::IB_QP_QKEY, 0, 0])
        })
    }

    fn check_depths(&self) -> Result {
        let _guard = self.domain.node().enter()?;
        // SAFETY: The device is valid inside the domain's gate.
        let limit = unsafe { (*self.domain.adapter.as_raw()).attrs.max_qp_wr };
        match [self.send_depth, self.recv_depth]
            .iter()
            .find(|depth| !(1..=limit).contains(depth))
        {
            Some(depth) => Err(log_err!(
                EINVAL,
                "a queue's depth is 1 to {limit}, not {depth}"
            )),
            None => Ok(()),
        }
    }

    fn build(
        &self,
        transport: Transport,
        port: u32,
        bring_up: impl FnOnce(&QueueInner) -> Result,
    ) -> Result<Queue> {
        self.check_depths()?;
        let domain = self.domain;
        let datagram = matches!(transport, Transport::Datagram);
        if self.integrity && (datagram || MrCaps::of(domain)?.integrity_pages == 0) {
            return Err(log_err!(EOPNOTSUPP, "the queue cannot have integrity MRs"));
        }
        // mlx5 makes up to four requests of such a registration, and a flush completes each.
        let sends = self
            .send_depth
            .saturating_mul(if self.integrity { 3 } else { 1 });
        let entries = sends.checked_add(self.recv_depth).ok_or(EINVAL)?;
        let cq: Handle<CqInner> = match self.cq {
            Some(cq) => cq.0.clone(),
            None => CqInner::create(&domain.parent, &domain.adapter, entries, Poll::Workqueue)?,
        };
        let cm = match &transport {
            Transport::Connected(cm) => Some(cm.clone()),
            _ => None,
        };
        // Another client's closing must not take this queue, nor its callbacks outlive this one.
        let ours = |node: &Node| node.is_child_of(&domain.parent);
        if !ours(cq.node()) || !cm.iter().all(|cm| ours(cm.node())) {
            return Err(log_err!(
                EINVAL,
                "a queue's CQ and CM ID must be on its domain's device"
            ));
        }
        if entries > cq.entries {
            return Err(ENOSPC);
        }
        reclaim::check_mem_available((entries as usize).saturating_mul(ENTRY_BYTES))?;
        let own = |node| {
            Ok::<_, Error>(IbalQp {
                transport,
                cq: cq.arc().clone(),
                ring: Ring::new(node, self.send_depth, self.recv_depth)?,
                integrity: self.integrity,
                claimed: ReadOnce::new(0),
                can_send: ReadOnce::new(false),
                lost_post: ReadOnce::new(false),
            })
        };
        let place = NodeBuilder::under(domain.node()).using(cq.node());
        let place = cm
            .iter()
            .map(|cm| cm.node())
            .fold(place, NodeBuilder::using);
        let init = |node: Arc<Node>| {
            own(node.clone()).and_then(|own| QueueInner::new(node, domain, QpOwner::Ibal(own)))
        };
        let queue = place.create(init, |queue| {
            let own = queue.ibal_qp()?;
            own.cq.claim(entries)?;
            own.claimed.set(entries);
            queue.create_qp(own, port)?;
            bring_up(queue)
        });
        queue.map(Queue)
    }
}

impl QueueInner {
    /// Runs inside the gates of the domain, the CQ and the CM ID.
    fn create_qp(&self, own: &IbalQp, port: u32) -> Result {
        let (max_send_wr, max_recv_wr) = own.ring.depths();
        let mut attr = bindings::ib_qp_init_attr {
            send_cq: own.cq.cq.get(),
            recv_cq: own.cq.cq.get(),
            cap: bindings::ib_qp_cap {
                max_send_wr,
                max_recv_wr,
                max_send_sge: 1,
                max_recv_sge: 1,
                ..pin_init::zeroed()
            },
            sq_sig_type: bindings::IB_SIGNAL_REQ_WR,
            qp_type: if own.is_datagram() {
                bindings::IB_QPT_UD
            } else {
                bindings::IB_QPT_RC
            },
            port_num: port,
            create_flags: u32::from(own.integrity) * bindings::IB_QP_CREATE_INTEGRITY_EN as u32,
            ..pin_init::zeroed()
        };
        self.set_cqs([attr.send_cq, attr.recv_cq])?;
        let pd = self.domain.as_raw_pd();
        let qp = match &own.transport {
            // SAFETY: The PD and the CQ are valid inside their gates, and outlive the queue.
            Transport::Connected(cm) => unsafe { cm.create_qp(pd, &mut attr) }?,
            // SAFETY: As above, and the name outlasts the QP.
            _ => unsafe { bindings::ib_create_qp_kernel(pd, &mut attr, Label::get()) },
        };
        // SAFETY: The QP was just made in the domain's PD, and `IbalQp::stop` destroys it.
        unsafe { self.set_qp(qp) }
    }

    /// Moves a new QP through INIT and RTR to RTS, setting at each step what its mask adds.
    fn bring_up(&self, attr: bindings::ib_qp_attr, [init, rtr, rts]: [u32; 3]) -> Result {
        let steps = [
            (
                bindings::IB_QPS_INIT,
                init | bindings::IB_QP_PKEY_INDEX | bindings::IB_QP_PORT,
            ),
            (bindings::IB_QPS_RTR, rtr),
            (bindings::IB_QPS_RTS, rts | bindings::IB_QP_SQ_PSN),
        ];
        for (qp_state, mask) in steps {
            let mut attr = bindings::ib_qp_attr { qp_state, ..attr };
            let mask = (mask | bindings::IB_QP_STATE) as c_int;
            // SAFETY: The QP is valid while the queue is being made, and so is `attr`.
            to_result(unsafe { bindings::ib_modify_qp(self.qp.get(), &mut attr, mask) })?;
        }
        self.ibal_qp()?.can_send.set(true);
        Ok(())
    }
}
