// SPDX-License-Identifier: GPL-2.0

//! [`MrWaiter`]: getting MRs through a callback, for callers that cannot sleep.
//!
//! A waiter is a child of its pool in the tree, and has at most one request in the pool's wait
//! queue. The handler is called exactly once for each request that had to wait, even in a teardown.

use super::{
    chain::MrChain, inner::FastRegInner, mr::MrOps, options::Demand, set::MrSet, FastRegPool,
};
use crate::{
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    pool::PoolWaiter,
    sys::Callback,
    verbs::kinds,
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

/// Gets the result of a request that had to wait.
type MrHandler = Arc<dyn Fn(Result<MrChain>) + Send + Sync>;

/// The object behind an [`MrWaiter`] or a `struct ibal_mr_waiter`.
#[pin_data]
pub(crate) struct MrWaiterInner {
    node: Arc<Node>,
    parent: Arc<FastRegInner>,
    /// Dropped in `stop`, so that what it captured does not outlive the teardown.
    #[pin]
    handler: SpinLockIrq<Option<MrHandler>>,
    #[pin]
    waiter: PoolWaiter<MrOps>,
}

impl MrWaiterInner {
    pub(crate) fn create(
        parent: &Handle<FastRegInner>,
        handler: MrHandler,
    ) -> Result<Handle<Self>> {
        let init = |node| {
            try_pin_init!(Self {
                node,
                waiter <- PoolWaiter::new(parent.pool().clone()),
                parent: parent.arc().clone(),
                handler <- new_spinlock_irq!(Some(handler)),
            })
        };
        NodeBuilder::under(parent.node()).create(init, |_| Ok(()))
    }

    pub(crate) fn get(self: &Arc<Self>, demand: Demand) -> Result<Option<MrChain>> {
        let _guard = self.node.enter()?;
        let list = self.parent.free_list_for(demand.pages)?;
        // SAFETY: The tree keeps `self` alive until `stop` has cancelled the call or waited for it.
        let wake = unsafe { Callback::from_c(Self::wake, Arc::as_ptr(self).cast_mut().cast()) };
        // SAFETY: `waiter` is structurally pinned, and `self` is pinned in its `Arc`.
        let waiter = unsafe { Pin::new_unchecked(&self.waiter) };
        let batch = waiter.get_or_call(list, demand.count as usize, wake)?;
        Ok(batch.map(MrChain::from_batch))
    }

    /// # Safety
    ///
    /// `context` must point to an `MrWaiterInner` whose `stop` has not returned.
    unsafe extern "C" fn wake(context: *mut c_void) {
        // SAFETY: `context` points to a waiter, which the tree keeps alive until it has stopped.
        let this = unsafe { &*context.cast::<Self>() };
        // There is nothing to collect if `stop` has just cancelled the request.
        let batch = this.waiter.take_result().unwrap_or(Err(ENODEV));
        this.node
            .run_callback(|| this.call_handler(batch.map(MrChain::from_batch)));
    }

    fn call_handler(&self, mrs: Result<MrChain>) {
        let handler = self.handler.lock().clone();
        if let Some(handler) = handler {
            handler(mrs);
        }
    }
}

impl Resource for MrWaiterInner {
    fn kind() -> Kind {
        kinds::MR_WAITER
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn stop(&self) {
        let cancelled = self.waiter.cancel();
        // The request may have come from a call of the handler that is still running.
        self.waiter.flush();
        if cancelled {
            self.call_handler(Err(ENODEV));
        }
        // Drop the handler outside the lock.
        let handler = self.handler.lock().take();
        drop(handler);
    }
}

/// Waits for the MRs of a [`FastRegPool`] with a callback, for a caller that cannot sleep.
///
/// # Examples
///
/// `resume_io` is the ULP's function that goes on with an I/O once it has its MRs.
///
/// ```
/// # let (domain, (resume_io, resumed)) = (&rig.domain, callback()?);
/// let pool = FastRegPool::builder(domain).min(1).max(1).build()?;
/// let waiter = MrWaiter::new(&pool, resume_io)?;
/// let demand = Demand { count: 1, pages: 0 };
///
/// let first = waiter.get(demand)?;
/// assert!(first.is_some());
///
/// // The pool is empty, so this request waits. Dropping `first` passes its MR to `resume_io`.
/// assert!(waiter.get(demand)?.is_none());
/// drop(first);
/// # assert_eq!(resumed.take()??.count(), 1);
/// ```
#[derive(Clone)]
pub struct MrWaiter(pub(crate) Handle<MrWaiterInner>);

impl_destroy!(MrWaiter);

impl MrWaiter {
    /// Creates a waiter on `pool`. Sleeps.
    ///
    /// `available` is called exactly once for each [`MrWaiter::get`] that returned `None`. It gets
    /// the MRs, or `ENODEV` if the waiter or the pool is torn down first. It may sleep, and may
    /// call [`MrWaiter::get`] again.
    ///
    /// It runs in one of the client's callback threads or, with `ENODEV`, in the teardown. Calls
    /// for one waiter do not overlap, but calls for different waiters may.
    pub fn new(
        pool: &FastRegPool,
        available: impl Fn(Result<MrSet>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let handler = move |mrs: Result<MrChain>| available(mrs.map(MrSet));
        MrWaiterInner::create(&pool.0, Arc::new(handler, GFP_KERNEL)?).map(Self)
    }

    /// Gets all the MRs of `demand` at once, or returns `None` and passes them to the callback when
    /// they are available. Any context.
    ///
    /// Fails like [`FastRegPool::get_many`], but never with `EAGAIN`. Fails with `EBUSY` while an
    /// earlier request of this waiter is waiting.
    pub fn get(&self, demand: Demand) -> Result<Option<MrSet>> {
        Ok(self.0.arc().get(demand)?.map(MrSet))
    }
}
