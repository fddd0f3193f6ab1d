// SPDX-License-Identifier: GPL-2.0

//! Getting MRs by callback.

use super::{
    chain::MrChain, inner::FastRegInner, mr::MrOps, options::Demand, set::MrSet, FastRegPool,
};
use crate::{
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    pool::Waiter,
    sys::callback::Callback,
    verbs::kinds,
};
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

/// Takes the answer to a request that had to wait.
type Available = Arc<dyn Fn(Result<MrChain>) + Send + Sync>;

#[pin_data]
pub(crate) struct MrWaiterInner {
    node: Arc<Node>,
    pool: Arc<FastRegInner>,
    #[pin]
    handler: SpinLockIrq<Option<Available>>,
    #[pin]
    place: Waiter<MrOps>,
}

impl MrWaiterInner {
    pub(crate) fn create(pool: &Handle<FastRegInner>, handler: Available) -> Result<Handle<Self>> {
        let init = |node| {
            try_pin_init!(Self {
                node,
                place <- Waiter::new(pool.free_lists.engine.clone()),
                pool: pool.arc().clone(),
                handler <- new_spinlock_irq!(Some(handler)),
            })
        };
        NodeBuilder::under(pool.node()).create(init, |_| Ok(()))
    }

    pub(crate) fn get(self: &Arc<Self>, demand: Demand) -> Result<Option<MrChain>> {
        let _guard = self.node.enter()?;
        let free_list = self.pool.free_list_for(demand.pages)?;
        // SAFETY: The tree keeps the waiter until `stop` has cancelled or waited out the call.
        let answer = unsafe { Callback::from_c(Self::answer, Arc::as_ptr(self).cast_mut().cast()) };
        // SAFETY: The place is pinned in the waiter's `Arc`.
        let place = unsafe { Pin::new_unchecked(&self.place) };
        let now = place.get_or_call(free_list, demand.count as usize, answer)?;
        Ok(now.map(MrChain::from_batch))
    }

    /// # Safety
    ///
    /// `context` is a waiter that has not stopped.
    unsafe extern "C" fn answer(context: *mut c_void) {
        // SAFETY: By this function's contract.
        let this = unsafe { &*context.cast::<Self>() };
        // There is nothing to collect if `stop` has just withdrawn the request.
        let mrs = this.place.collect().unwrap_or(Err(ENODEV));
        this.node
            .callback(|| this.tell(mrs.map(MrChain::from_batch)));
    }

    fn tell(&self, mrs: Result<MrChain>) {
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
        let unanswered = self.place.cancel();
        // The request may come from a call that is still running.
        self.place.flush();
        if unanswered {
            self.tell(Err(ENODEV));
        }
        let handler = self.handler.lock().take();
        drop(handler);
    }
}

/// A place in a [`FastRegPool`]'s line, for a caller that cannot sleep.
#[derive(Clone)]
pub struct MrWaiter(pub(crate) Handle<MrWaiterInner>);

impl_destroy!(MrWaiter);

impl MrWaiter {
    /// Sleeps. `available` is called exactly once for each request that had to wait: with its MRs,
    /// or with `ENODEV` if the waiter or the pool is torn down first. It may sleep, and ask again.
    ///
    /// It runs in a callback thread of the client's, or for `ENODEV` in the teardown. Calls for one
    /// waiter do not overlap; those for others may.
    pub fn new(
        pool: &FastRegPool,
        available: impl Fn(Result<MrSet>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let available = move |mrs: Result<MrChain>| available(mrs.map(MrSet));
        MrWaiterInner::create(&pool.0, Arc::new(available, GFP_KERNEL)?).map(Self)
    }

    /// Gets all the MRs of `demand` now, or returns `None` and has them passed to the callback.
    ///
    /// Any context. Fails like [`FastRegPool::get_many`], or with `EBUSY` while a request waits.
    pub fn get(&self, demand: Demand) -> Result<Option<MrSet>> {
        Ok(self.0.arc().get(demand)?.map(MrSet))
    }
}
