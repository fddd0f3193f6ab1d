// SPDX-License-Identifier: GPL-2.0

//! A C ULP's QP on which ibal posts too, and that ULP's callbacks, for the request API.
//!
//! [`ConnQp`] lends the QP and its PD to the tree, and posts to it. A [`Cqe`] brings the completion
//! of a work request to a [`CqeHandler`].

use super::{
    cq::poller_of,
    queue::{check_can_drain, prepare_drain, RecvCounter},
    wr::{post_send, UlpWrChain, UlpWrs, WorkCompletion},
    ClientInner, DomainInner, QueueInner,
};
use crate::{
    bindings,
    object::Handle,
    sys::{context, log_err},
};
use core::{mem::MaybeUninit, ptr::null};
use kernel::{prelude::*, sync::Arc, types::Opaque};

/// The function of a [`Cqe`].
pub(crate) trait CqeHandler {
    /// # Safety
    ///
    /// `wc` is the device's completion of a work request that was posted with `cqe`.
    unsafe fn done(cqe: *mut Cqe, wc: &WorkCompletion);
}

/// A `struct ib_cqe`. All zeroes is a valid value.
#[repr(transparent)]
pub(crate) struct Cqe(Opaque<bindings::ib_cqe>);

// SAFETY: The function pointer is written only by `set`, whose caller excludes all other accesses.
unsafe impl Sync for Cqe {}
// SAFETY: A function pointer is not tied to a thread.
unsafe impl Send for Cqe {}

impl Cqe {
    #[inline]
    pub(crate) fn new<H: CqeHandler>() -> Self {
        /// # Safety
        ///
        /// `wc` is the completion of a work request that was posted with this `Cqe`.
        unsafe extern "C" fn done<H: CqeHandler>(
            _: *mut bindings::ib_cq,
            wc: *mut bindings::ib_wc,
        ) {
            // SAFETY: The core passes a completion that is valid during this call.
            let wc = unsafe { WorkCompletion::from_raw(wc) };
            // SAFETY: The core found this function through the completion's `wr_cqe`.
            unsafe { H::done(wc.cqe().cast(), wc) }
        }
        Self(Opaque::new(bindings::ib_cqe {
            done: Some(done::<H>),
        }))
    }

    /// # Safety
    ///
    /// No work request with this `Cqe` is outstanding, and nobody else accesses it.
    #[inline]
    pub(crate) unsafe fn set<H: CqeHandler>(&self) {
        // SAFETY: The caller has exclusive access, and `Self` is a transparent `ib_cqe`.
        unsafe { self.as_raw().cast::<Self>().write(Self::new::<H>()) }
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::ib_cqe {
        self.0.get()
    }
}

/// What follows ibal's work requests in a chain.
#[derive(Clone, Copy)]
pub(crate) enum ChainEnd<'a> {
    Ulp(UlpWrs),
    /// Nothing, and the last one is signalled.
    Signal(&'a Cqe),
}

pub(crate) struct PostError {
    pub(crate) error: Error,
    /// Some of the work requests may have been posted.
    pub(crate) partial: bool,
}

/// # Invariants
///
/// `qp` is an RC QP whose CQs the core polls. It is valid, and any thread may call the callbacks in
/// `attr`, until the connection is closed.
pub(crate) struct ConnQp {
    qp: *mut bindings::ib_qp,
    attr: bindings::ibal_conn_attr,
}

// SAFETY: Neither the QP nor the callbacks are tied to a thread.
unsafe impl Send for ConnQp {}
// SAFETY: The fields never change, and both the verbs and the callbacks may run concurrently.
unsafe impl Sync for ConnQp {}

impl ConnQp {
    /// # Safety
    ///
    /// `qp` is valid, and any thread may call the callbacks in `attr`, until the connection is
    /// closed. No method is called after that.
    pub(crate) unsafe fn new(
        qp: *mut bindings::ib_qp,
        attr: bindings::ibal_conn_attr,
    ) -> Result<Self> {
        if attr.done.is_none() || attr.failed.is_none() {
            return Err(log_err!(EINVAL, "a connection needs `done` and `failed`"));
        }
        // SAFETY: `qp` is valid.
        unsafe { check_can_drain(qp, "a connection's QP") }?;
        Ok(Self { qp, attr })
    }

    pub(crate) fn has_integrity(&self) -> bool {
        // SAFETY: The QP is valid, and the field never changes.
        unsafe { (*self.qp).integrity_en }
    }

    fn cqs(&self) -> [*mut bindings::ib_cq; 2] {
        // SAFETY: The QP is valid, and the fields never change.
        unsafe { [(*self.qp).send_cq, (*self.qp).recv_cq] }
    }

    /// Any number of tasks may poll a direct CQ at once.
    fn receives_in_order(&self) -> bool {
        let [_, recv] = self.cqs();
        // SAFETY: The QP holds its CQs, and the field never changes.
        unsafe { (*recv).poll_ctx != bindings::IB_POLL_DIRECT }
    }

    /// `None` if the send queue's completions tell more, or if the receives are in no order.
    pub(crate) fn recv_counter(&self) -> Option<RecvCounter> {
        let [send, recv] = self.cqs();
        // SAFETY: The QP holds its CQs, and the field never changes.
        let entries = unsafe { (*recv).cqe } as u32;
        (send != recv && self.receives_in_order()).then(|| RecvCounter::new(entries))
    }

    /// Creates a domain of `client` on the QP's PD.
    ///
    /// # Safety
    ///
    /// The domain is released before the connection is closed.
    pub(crate) unsafe fn lend_pd(&self, client: &ClientInner) -> Result<Handle<DomainInner>> {
        // SAFETY: The QP is valid.
        let (device, pd) = unsafe { ((*self.qp).device, (*self.qp).pd) };
        // SAFETY: The QP holds its PD until the connection is closed.
        unsafe { DomainInner::lent(&*client.device_for(device)?, pd) }
    }

    /// Creates a queue for the QP. Stopping it drains the send queue alone, since the ULP may still
    /// be posting receives.
    ///
    /// # Safety
    ///
    /// The queue stops before the connection is closed, and [`ConnQp::post`] is not called once it
    /// begins to. A remote invalidation is reported only from the handler of its receive.
    pub(crate) unsafe fn lend(&self, domain: &Arc<DomainInner>) -> Result<Handle<QueueInner>> {
        /// # Safety
        ///
        /// `qp` is a valid RC QP whose CQs the core polls.
        unsafe extern "C" fn drain_sq(qp: *mut c_void) {
            // SAFETY: The context is the QP, which is valid until its queue has stopped.
            unsafe { bindings::ib_drain_sq(prepare_drain(qp.cast())) }
        }
        let attr = bindings::ibal_queue_attr {
            qp: self.qp,
            stop: Some(drain_sq),
            context: self.qp.cast(),
            flags: bindings::IBAL_QUEUE_IN_ORDER * u32::from(self.receives_in_order()),
        };
        // SAFETY: The QP outlives the queue. After `drain_sq` no work request that names an MR is
        // queued or posted. The core runs the handlers of a CQ that it polls one at a time.
        unsafe { QueueInner::lend(domain, &attr) }
    }

    /// Posts up to `N` work requests from `fill`, and then `end`, with one doorbell. Any context.
    ///
    /// # Safety
    ///
    /// The queue has not begun to stop. `unsignalled`, and all that the work requests name, stay
    /// valid until they complete or the queue has stopped.
    #[inline(always)]
    pub(crate) unsafe fn post<const N: usize>(
        &self,
        unsignalled: &Cqe,
        fill: impl FnOnce(&mut UlpWrChain<'_>),
        end: ChainEnd<'_>,
    ) -> Result<(), PostError> {
        let mut wrs = [const { MaybeUninit::uninit() }; N];
        let mut chain = UlpWrChain::on(&mut wrs, unsignalled.as_raw());
        fill(&mut chain);
        let (count, next) = match end {
            ChainEnd::Ulp(next) => (chain.continue_with(next.as_raw()), next.as_raw()),
            ChainEnd::Signal(cqe) => (chain.signal(cqe.as_raw()), core::ptr::null_mut()),
        };
        let first = if count == 0 {
            next
        } else {
            wrs.as_mut_ptr().cast()
        };
        if first.is_null() {
            return Ok(());
        }
        let mut bad = null();
        // SAFETY: The QP is valid, the chain is linked, and what it names outlives its completion.
        match unsafe { post_send(self.qp, first, &mut bad) } {
            0 => Ok(()),
            errno => Err(PostError {
                error: Error::from_errno(errno),
                partial: bad != first,
            }),
        }
    }

    /// Whether the caller is the work item that polls one of the CQs.
    pub(crate) fn is_polled_by_caller(&self) -> bool {
        self.cqs().map(poller_of).contains(&context::work())
    }

    /// `ib_drain_qp()`. Sleeps.
    pub(crate) fn drain(&self) {
        // SAFETY: The QP is valid, is RC, and the core polls its CQs.
        unsafe { bindings::ib_drain_qp(prepare_drain(self.qp)) }
    }

    /// # Safety
    ///
    /// `io` is the ULP's `struct ibal_io`, and is owed this call.
    #[inline]
    pub(crate) unsafe fn done(&self, io: *const c_void, result: Result) {
        let errno = result.map_or_else(Error::to_errno, |()| 0);
        // SAFETY: `new` has checked that there is a `done`, which any thread may call.
        unsafe { self.attr.done.unwrap_unchecked()(io.cast_mut().cast(), errno) }
    }

    /// Calls the ULP's `failed` with `wc`, or with a completion that stands for any other cause.
    pub(crate) fn failed(&self, wc: Option<&WorkCompletion>) {
        let general = || bindings::ib_wc {
            status: bindings::IB_WC_GENERAL_ERR,
            qp: self.qp,
            ..pin_init::zeroed()
        };
        // SAFETY: An `ib_wc` is plain data, so it can be copied.
        let mut wc = wc.map_or_else(general, |wc| unsafe { core::ptr::read(&wc.0) });
        if let Some(failed) = self.attr.failed {
            // SAFETY: The QP and its CQs are valid, and any thread may call `failed`.
            unsafe { failed((*self.qp).send_cq, &mut wc) }
        }
    }

    pub(crate) fn has_wake(&self) -> bool {
        self.attr.wake.is_some()
    }

    pub(crate) fn wake(&self) {
        if let Some(wake) = self.attr.wake {
            // SAFETY: Any thread may call `wake` with its context.
            unsafe { wake(self.attr.context) }
        }
    }
}
