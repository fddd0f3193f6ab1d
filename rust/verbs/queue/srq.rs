// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.
//!
//! An SRQ has a tracker of its own, and all its queues complete on one CQ. A receive's completion
//! names the QP that took it, whose `qp_context` is that queue's tracker. Each queue drains the CQ
//! before it destroys its QP, so that pointer is valid; see [`SrqInner::abandon`] for a QP that
//! cannot.

use super::{
    caps::{check_sges, check_size},
    received::Received,
};
use crate::{
    bindings,
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    sys::{leak_on_purpose, log_err, reclaim, ActiveGuard, ReadOnce},
    verbs::{
        cq::{poller_of, Cq, CqInner},
        domain::{Domain, DomainInner},
        kinds,
        wr::{post_recv_with, Sge, WorkCompletion},
        wr_tracker::{OnFailure, QpType, WrReservation, WrTracker, ENTRY_BYTES},
        IbPtr,
    },
};
use core::ptr::null_mut;
use kernel::{
    error::to_result,
    fmt,
    prelude::*,
    sync::{rcu, Arc},
};

pub(crate) struct SrqInner {
    node: Arc<Node>,
    pub(crate) domain: Arc<DomainInner>,
    pub(super) cq: Arc<CqInner>,
    pub(super) srq: IbPtr<bindings::ib_srq>,
    pub(crate) sges: u32,
    tracker: Arc<WrTracker>,
    /// The entries that are reserved in `cq`.
    cq_entries: ReadOnce<u32>,
    /// The SRQ ends because of its device, and not because its ULP asked.
    pub(super) failed: ReadOnce<bool>,
    /// The CQ may hold completions of a QP that is destroyed. Protected by RCU.
    abandoned: ReadOnce<bool>,
}

impl SrqInner {
    fn create(domain: &Arc<DomainInner>, cq: &Cq, depth: u32, sges: u32) -> Result<Handle<Self>> {
        let limits = &domain.adapter.limits;
        if limits.max_srq_depth == 0 {
            return Err(log_err!(
                EOPNOTSUPP,
                "the device has no SRQs that can be drained"
            ));
        }
        check_size("an SRQ's depth", depth, limits.max_srq_depth)?;
        check_sges("the number of SGEs in a receive", sges, limits.max_srq_sges)?;
        if !cq.0.node().is_child_of(&domain.parent) {
            return Err(log_err!(
                EINVAL,
                "an SRQ's CQ must be on its domain's device"
            ));
        }
        reclaim::check_mem_available((depth as usize).saturating_mul(ENTRY_BYTES))?;
        let init = |node: Arc<Node>| {
            try_init!(Self {
                tracker: WrTracker::new(node.clone(), QpType::SharedRecv, 0, depth)?,
                node,
                domain: domain.clone(),
                cq: cq.0.arc().clone(),
                srq: IbPtr::new(),
                sges,
                cq_entries: ReadOnce::new(0),
                failed: ReadOnce::new(false),
                abandoned: ReadOnce::new(false),
            })
        };
        let builder = NodeBuilder::under(domain.node()).using(cq.0.node());
        builder.create(init, |this| {
            this.cq.reserve(depth)?;
            this.cq_entries.set(depth);
            this.node.set_pollers([poller_of(this.cq.cq.get()); 2])?;
            let mut attr = bindings::ib_srq_init_attr {
                event_handler: Some(Self::handle_event),
                srq_context: Arc::as_ptr(this).cast_mut().cast(),
                attr: bindings::ib_srq_attr {
                    max_wr: depth,
                    max_sge: sges,
                    srq_limit: 0,
                },
                ..pin_init::zeroed()
            };
            let pd = domain.as_raw_pd();
            // SAFETY: `create` holds an active reference on the domain, whose device has SRQs.
            let srq =
                unsafe { bindings::ib_create_srq_user(pd, &mut attr, null_mut(), null_mut()) };
            this.srq.set(srq)
        })
    }

    /// # Safety
    ///
    /// `event` must be valid, and `context` must be the `srq_context` of an SRQ that exists.
    unsafe extern "C" fn handle_event(event: *mut bindings::ib_event, context: *mut c_void) {
        // SAFETY: `event` is valid. The tree keeps the object allocated until its SRQ is destroyed
        // or has no handler.
        let (kind, this) = unsafe { ((*event).event, &*context.cast::<Self>()) };
        // The only other event needs a limit, which ibal does not set.
        if kind == bindings::IB_EVENT_SRQ_ERR {
            this.fail(EIO, "its device reports an error");
        }
    }

    #[cold]
    fn fail(&self, error: Error, why: &str) {
        if self.node.is_live() {
            log_err!(error, "{} ends: {}", &*self.node, why);
            self.failed.set(true);
            self.node.destroy_async();
        }
    }

    /// Ends the SRQ, before one of its QPs is destroyed without a drain. Sleeps.
    ///
    /// Nothing tells which receives that QP took, and no later completion can be trusted to name a
    /// QP that exists.
    pub(super) fn abandon(&self) {
        self.abandoned.set(true);
        rcu::synchronize_rcu();
        self.fail(EIO, "one of its QPs does not drain");
    }

    /// Reserves one entry. Any context. Fails with `ENODEV` or `EAGAIN`.
    #[inline]
    pub(crate) fn reserve(&self) -> Result<SrqGuard<'_>> {
        let guard = self.node.enter()?;
        Ok(SrqGuard {
            srq: self,
            reservation: self.tracker.reserve(&self.tracker.rq, 1)?,
            _guard: guard,
        })
    }

    /// # Safety
    ///
    /// `wc` must be the completion of one of the SRQ's receives, whose handler is running.
    unsafe fn received(&self, wc: &WorkCompletion) -> Result<Received> {
        let _rcu = rcu::read_lock();
        if self.abandoned.get() || wc.0.qp.is_null() {
            return Err(ECANCELED);
        }
        // SAFETY: The QP is not destroyed: it waits for this handler with its drain, or else for
        // the RCU read section. Its context is its tracker, which outlives it.
        let tracker = unsafe { &*(*wc.0.qp).qp_context.cast::<WrTracker>() };
        wc.status()
            .inspect_err(|_| tracker.recv_failed(wc.0.status))?;
        Ok(Received::new(wc, tracker))
    }
}

/// A reserved entry of an SRQ, like a [`PostGuard`](super::PostGuard).
pub(crate) struct SrqGuard<'a> {
    srq: &'a SrqInner,
    reservation: WrReservation<'a>,
    _guard: ActiveGuard<'a>,
}

impl SrqGuard<'_> {
    /// Posts a receive. `done` gets its result, possibly before this returns.
    ///
    /// # Safety
    ///
    /// The SRQ must allow that many `sges`. Until `done` is called, they must stay valid, and no
    /// reference to their bytes may exist.
    #[inline]
    pub(crate) unsafe fn receive(
        self,
        sges: &[Sge],
        done: impl FnOnce(Result<Received>) + Send + 'static,
    ) {
        // SAFETY: The tree keeps the SRQ allocated until it has stopped, which waits for `done`.
        let srq: &'static SrqInner = unsafe { &*core::ptr::from_ref(self.srq) };
        // SAFETY: The tracker passes the completion of this receive.
        let done = move |wc: &WorkCompletion| done(unsafe { srq.received(wc) });
        let cqe = self.reservation.fill(done, OnFailure::Call);
        // SAFETY: The SRQ is valid while `self` holds its active reference, and the caller keeps
        // the SGEs valid until `done`.
        let errno = post_recv_with(sges, cqe, |wr, bad| unsafe {
            bindings::ibal_helper_ib_post_srq_recv(self.srq.srq.get(), wr, bad)
        });
        if errno != 0 {
            let error = Error::from_errno(errno);
            self.srq.fail(error, "its device refused a post");
        }
    }
}

impl Resource for SrqInner {
    fn kind() -> Kind {
        kinds::SRQ
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn try_close(&self) -> bool {
        self.tracker.in_flight.try_close()
    }

    /// An SRQ has no flush. Its QPs are destroyed by now, and its receives end once it is too.
    fn stop(&self) {
        let Some(srq) = self.srq.try_get() else {
            return self.cq.unreserve(self.cq_entries.get());
        };
        // SAFETY: The object owns `srq`, and nothing posts to it any more.
        match to_result(unsafe { bindings::ib_destroy_srq_user(srq, null_mut()) }) {
            Ok(()) => {
                if self.abandoned.get() {
                    self.cq.defer_free(self.tracker.clone());
                } else {
                    self.cq.unreserve(self.cq_entries.get());
                }
                // SAFETY: The SRQ is destroyed.
                unsafe { self.tracker.cancel_all() };
            }
            Err(error) => {
                // SAFETY: The SRQ still exists. Providers test the handler before they call it.
                unsafe { (&raw mut (*srq).event_handler).write_volatile(None) };
                let receives = self.tracker.leak_all();
                leak_on_purpose(self.tracker.clone());
                self.domain.adapter.count_leaked_queue(receives);
                log_err!(
                    error,
                    "{} leaks its SRQ and {receives} receives",
                    &*self.node
                );
            }
        }
        self.tracker.in_flight.drain();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (depth, posted) = (self.tracker.rq.depth, self.tracker.in_flight.users());
        write!(f, " depth={depth} in_flight={posted}")
    }
}

/// A shared receive queue: one set of receives for any number of reliable queues.
///
/// A queue takes its messages from it after [`QueueBuilder::srq`](crate::QueueBuilder::srq). When
/// a queue ends, the receives that it has not taken stay posted. Tearing the SRQ down ends its
/// queues, and completes its receives with `ECANCELED`.
///
/// # Examples
///
/// Two queues share one receive, and the completion tells which took it:
///
/// ```
/// # let (device, domain, port, timeout) = (&rig.device, &rig.domain, PORT, limit());
/// let cq = Cq::new(device, 256, Poll::Workqueue)?;
/// let srq = Srq::new(domain, &cq, 16, 1)?;
/// let _first = Queue::builder(domain).srq(&srq).loopback(port)?;
/// let second = Queue::builder(domain).srq(&srq).loopback(port)?;
///
/// let (promise, arrival) = Pending::new()?;
/// srq.recv(Buffer::new(64)?, |received, _| promise.keep(received))?;
/// second.send(Buffer::new(8)?, |_, _| ())?;
/// assert_eq!(arrival.wait(timeout)??.queue_number(), second.number());
/// ```
#[derive(Clone)]
pub struct Srq(pub(crate) Handle<SrqInner>);

impl_destroy!(Srq);

impl Srq {
    /// Creates an SRQ for `depth` receives of up to `sges` parts each. Sleeps.
    ///
    /// The SRQ and its queues complete on `cq`, of which it reserves `depth` entries. Fails with
    /// `EOPNOTSUPP` if [`Limits::max_srq_depth`](crate::Limits::max_srq_depth) is 0,
    /// `EINVAL` for a size past its limits or a CQ of
    /// another device, `ENOSPC` if the CQ has too few entries left, `ENOMEM` or `ENODEV`.
    pub fn new(domain: &Domain, cq: &Cq, depth: u32, sges: u32) -> Result<Self> {
        SrqInner::create(domain.0.arc(), cq, depth, sges).map(Self)
    }
}
