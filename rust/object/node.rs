// SPDX-License-Identifier: GPL-2.0

//! An object's place in the tree, its state, and the count of what holds it.

use super::{background::Background, deadlock::Unframed, AnyHandle, Handle, Kind, Owner, Resource};
use crate::sys::{
    active_ref::{ActiveGuard, ActiveRef},
    callback::Callback,
    module::ModulePin,
    read_once::ReadOnce,
    trace,
};
use core::any::TypeId;
use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        new_condvar, new_spinlock_irq, Arc, CondVar, SetOnce, SpinLockIrq,
    },
};

/// How far an object's life has come. It only moves forward.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Live,
    Closing,
    Stopping,
    Stopped,
    Releasing,
    Dead,
}

impl Phase {
    pub(super) fn name(self) -> &'static CStr {
        match self {
            Self::Live => c"live",
            Self::Closing => c"closing",
            Self::Stopping => c"stopping",
            Self::Stopped => c"stopped",
            Self::Releasing => c"releasing",
            Self::Dead => c"dead",
        }
    }
}

pub(super) struct State {
    pub(super) phase: Phase,
    /// Somebody asked for the release. An object can also be stopped and stay in the tree.
    pub(super) doomed: bool,
    /// The tree itself holds the object.
    pub(super) kept: bool,
    /// The hardware is gone, so it is too late to set `release_cb`.
    pub(super) released: bool,
    pub(super) release_cb: Option<Callback>,
    /// Children, and other objects that use this one, by ID and thus by age.
    pub(super) below: RBTree<u64, Arc<Node>>,
    /// Set from creation until death. It breaks the cycle with the resource's own `Arc<Node>`.
    pub(super) resource: Option<Arc<dyn Resource>>,
    pub(super) pin: Option<ModulePin>,
}

/// The part of an object that the tree looks after.
///
/// # Invariants
///
/// - `state.resource`, `typed` and `erased` are one object, of the type that `type_id` names.
/// - Until it is dead, the node has a hold on each node in `above`.
#[repr(C)]
#[pin_data]
pub(crate) struct Node {
    /// First, so that C can be told of a pointer to anything else.
    tag: u32,
    live: ReadOnce<bool>,
    /// The resource, for C handles, which reach it without the lock.
    typed: ReadOnce<*mut ()>,
    /// The same with its vtable. It is not counted, and dangles once no handle is left.
    erased: SetOnce<Erased>,
    pub(super) depth: u8,
    pub(super) id: u64,
    pub(super) name: &'static CStr,
    pub(super) type_id: TypeId,
    pub(super) owner: Arc<Owner>,
    /// The parent, and then the other objects that this one uses.
    pub(super) above: KVec<Arc<Node>>,
    pub(super) holds: Atomic<usize>,
    #[pin]
    pub(super) active: ActiveRef,
    pub(super) unframed: Unframed,
    #[pin]
    pub(super) state: SpinLockIrq<State>,
    #[pin]
    pub(super) advanced: CondVar,
    pub(super) background: Background,
}

#[derive(Clone, Copy)]
struct Erased(*const dyn Resource);

// SAFETY: A `Resource` is `Sync`.
unsafe impl Send for Erased {}
// SAFETY: As for `Send`.
unsafe impl Sync for Erased {}

static LAST_ID: Atomic<u64> = Atomic::new(0);

impl Node {
    /// Makes a live node with one hold. The caller gives it its holds on `above`.
    pub(super) fn new(
        kind: Kind,
        type_id: TypeId,
        owner: Arc<Owner>,
        above: KVec<Arc<Node>>,
        depth: u8,
    ) -> Result<Arc<Self>> {
        let state = State {
            phase: Phase::Live,
            doomed: false,
            kept: false,
            released: false,
            release_cb: None,
            below: RBTree::new(),
            resource: None,
            pin: owner.module().map(|_| ModulePin::new()),
        };
        let node = pin_init!(Self {
            tag: kind.tag,
            live: ReadOnce::new(true),
            typed: ReadOnce::new(core::ptr::null_mut()),
            erased: SetOnce::new(),
            depth,
            // 64 bits do not run out.
            id: LAST_ID.fetch_add(1, Relaxed).wrapping_add(1),
            name: kind.name,
            type_id,
            owner,
            above,
            holds: Atomic::new(1),
            active <- ActiveRef::new(),
            unframed: Unframed::new(),
            state <- new_spinlock_irq!(state, "ibal::Node"),
            advanced <- new_condvar!(),
            background: Background::new(kind),
        });
        Arc::pin_init(node, GFP_KERNEL)
    }

    /// Gives the node its resource, whose type `new` was told.
    pub(super) fn adopt(&self, resource: Arc<dyn Resource>) {
        self.typed.set(Arc::as_ptr(&resource).cast_mut().cast());
        self.erased.populate(Erased(Arc::as_ptr(&resource)));
        self.state.lock().resource = Some(resource);
        self.trace(Phase::Live);
    }

    pub(crate) fn tag(&self) -> u32 {
        self.tag
    }

    /// Names the object for good.
    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.state.lock().phase >= Phase::Stopped
    }

    /// The object with `id`, if it is directly below this one and not dead.
    pub(crate) fn find_dependent(&self, id: u64) -> Option<Arc<Node>> {
        self.state.lock().below.get(&id).cloned()
    }

    pub(crate) fn owner(&self) -> &Arc<Owner> {
        &self.owner
    }

    pub(crate) fn is_child_of(&self, parent: &Node) -> bool {
        self.above.first().is_some_and(|node| node.id == parent.id)
    }

    /// Whether the object still takes new work. Only [`Node::enter`] keeps it so.
    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        self.live.get()
    }

    /// Keeps the object, and all above it, from stopping. Fails with `ENODEV`. Any context.
    #[inline]
    pub(crate) fn enter(&self) -> Result<ActiveGuard<'_>> {
        self.active.enter()
    }

    pub(crate) fn active(&self) -> &ActiveRef {
        &self.active
    }

    pub(super) fn resource(&self) -> Option<Arc<dyn Resource>> {
        self.state.lock().resource.clone()
    }

    pub(super) fn advance(&self, state: &mut State, phase: Phase) {
        state.phase = phase;
        self.live.set(false);
        self.trace(phase);
    }

    fn trace(&self, phase: Phase) {
        trace::object(self.id, self.name, self.owner.name(), phase.name());
    }

    /// Takes a hold, unless the last one has gone.
    pub(super) fn try_hold(&self) -> bool {
        let mut holds = 1;
        while holds != 0 {
            match self.holds.cmpxchg(holds, holds.saturating_add(1), Relaxed) {
                Ok(_) => return true,
                Err(actual) => holds = actual,
            }
        }
        false
    }

    pub(super) fn drop_hold(self: &Arc<Self>) {
        if self.holds.fetch_sub(1, Full) != 1 {
            return;
        }
        let (resource, live, _pin) = {
            let mut state = self.state.lock();
            let live = state.phase == Phase::Live;
            (state.resource.clone(), live, state.pin.take())
        };
        if resource.is_some_and(|resource| !live || resource.last_put()) {
            self.destroy_async();
        }
    }

    /// Lets the object live without handles, until it or something above it is destroyed.
    pub(crate) fn keep(&self) {
        let mut state = self.state.lock();
        if !state.released && !state.kept {
            state.kept = self.try_hold();
        }
    }

    /// A new handle, if the object is a `T`, is not dead, and is still held.
    pub(crate) fn handle<T: Resource>(&self) -> Option<Handle<T>> {
        let resource = self.downcast()?;
        self.try_hold().then(|| Handle::adopt(resource))
    }

    /// A new handle, if the object is not dead and is still held.
    pub(crate) fn any_handle(&self) -> Option<AnyHandle> {
        let resource = self.resource()?;
        self.try_hold().then(|| Handle::adopt(resource))
    }

    /// The resource, if it is a `T` and not dead.
    pub(crate) fn downcast<T: Resource>(&self) -> Option<Arc<T>> {
        if self.type_id != TypeId::of::<T>() {
            return None;
        }
        let resource = Arc::into_raw(self.resource()?).cast::<T>();
        // SAFETY: The pointer came from an `Arc`, and by the invariant its type is `T`.
        Some(unsafe { Arc::from_raw(resource) })
    }

    /// The resource's address, as [`Arc::as_ptr`] gives it. It may dangle once the object is dead.
    #[inline]
    pub(super) fn resource_ptr(&self) -> *const () {
        self.typed.get()
    }

    /// Like [`Node::resource_ptr`], for a caller that does not know the type.
    pub(super) fn erased_ptr(&self) -> Option<*const dyn Resource> {
        self.erased.copy().map(|erased| erased.0)
    }

    /// The objects directly below this one, newest first. No lock is held between steps.
    pub(crate) fn dependents(&self) -> impl Iterator<Item = Arc<Node>> + '_ {
        let mut before = u64::MAX;
        core::iter::from_fn(move || {
            let state = self.state.lock();
            let node = match state.below.cursor_lower_bound(&before) {
                Some(cursor) => cursor.peek_prev()?.1.clone(),
                None => state.below.cursor_back()?.current().1.clone(),
            };
            before = node.id;
            Some(node)
        })
    }

    /// The objects of type `T` directly below this one, newest first, in any state but dead.
    pub(crate) fn dependents_of<T: Resource>(&self) -> impl Iterator<Item = Arc<T>> + '_ {
        self.dependents().filter_map(|node| node.downcast())
    }

    /// Handles for the live objects of type `T` directly below this one, newest first.
    pub(crate) fn live_dependents<T: Resource>(&self) -> impl Iterator<Item = Handle<T>> + '_ {
        let mut below = self.dependents();
        // Adapters would show in the names of a ULP's symbols, and make those too long.
        core::iter::from_fn(move || below.find_map(|node| node.is_live().then(|| node.handle())?))
    }
}
