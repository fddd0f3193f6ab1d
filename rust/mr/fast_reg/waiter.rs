// SPDX-License-Identifier: GPL-2.0

//! Getting MRs by callback.

use super::{
    set::{Demand, MrSet},
    stock::MrStock,
    FastRegInner, FastRegPool,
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
pub(crate) trait Available: Send + Sync + 'static {
    fn available(&self, mrs: Result<MrSet>);
}

impl<F: Fn(Result<MrSet>) + Send + Sync + 'static> Available for F {
    fn available(&self, mrs: Result<MrSet>) {
        self(mrs);
    }
}

#[pin_data]
pub(crate) struct MrWaiterInner {
    node: Arc<Node>,
    pool: Arc<FastRegInner>,
    #[pin]
    handler: SpinLockIrq<Option<Arc<dyn Available>>>,
    #[pin]
    place: Waiter<MrStock>,
}

impl MrWaiterInner {
    pub(crate) fn create(
        pool: &Handle<FastRegInner>,
        handler: Arc<dyn Available>,
    ) -> Result<Handle<Self>> {
        let init = |node| {
            try_pin_init!(Self {
                node,
                place <- Waiter::new(pool.shelves.engine.clone()),
                pool: pool.arc().clone(),
                handler <- new_spinlock_irq!(Some(handler)),
            })
        };
        NodeBuilder::under(pool.node()).create(init, |_| Ok(()))
    }

    pub(crate) fn get(self: &Arc<Self>, demand: Demand) -> Result<Option<MrSet>> {
        let _guard = self.node.enter()?;
        let free_list = self.pool.shelf_for(demand.pages)?;
        // SAFETY: The tree keeps the waiter until `stop` has cancelled or waited out the call.
        let answer = unsafe { Callback::from_c(Self::answer, Arc::as_ptr(self).cast_mut().cast()) };
        // SAFETY: The place is pinned in the waiter's `Arc`.
        let place = unsafe { Pin::new_unchecked(&self.place) };
        let now = place.get_or_call(free_list, demand.count as usize, answer)?;
        now.map(MrSet::from_batch).transpose()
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
            .callback(|| this.tell(mrs.and_then(MrSet::from_batch)));
    }

    fn tell(&self, mrs: Result<MrSet>) {
        let handler = self.handler.lock().clone();
        if let Some(handler) = handler {
            handler.available(mrs);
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
        MrWaiterInner::create(&pool.0, Arc::new(available, GFP_KERNEL)?).map(Self)
    }

    /// Gets all the MRs of `demand` now, or returns `None` and has them passed to the callback.
    ///
    /// Any context. Fails like [`FastRegPool::get_many`], or with `EBUSY` while a request waits.
    pub fn get(&self, demand: Demand) -> Result<Option<MrSet>> {
        self.0.arc().get(demand)
    }
}
