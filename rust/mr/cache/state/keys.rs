// SPDX-License-Identifier: GPL-2.0

//! The rkey of each slot: which owner has it, and how far its revocation has come.
//!
//! ```text
//! miss -> Leased -> Invalidating -> Invalid -> Registering -> Leased ...
//!           |            |                          |
//!           +------------+--> DeregPending <--------+
//!                               ^      |
//! miss -> Lazy -----------------+      +--> Deregistering -> Invalid, and removed
//! ```
//!
//! From `Invalidating` or `DeregPending` until `Invalid`, the slot is on [`SlotList::Revoking`].
//! That counts as a user, and so keeps the memory pinned and mapped.
//!
//! Each rkey that may be valid also has a [`RemoteKey`] in a tree that is sorted by owner, where
//! the owner's teardown finds it.

use super::{CacheSlot, CacheState, SlotData};
use crate::{
    mr::{
        access::Permissions,
        cache::request::LeaseRequest,
        slots::{SlotList, SlotState},
        umem_reg::UmemReg,
    },
    object::Node,
    sys::{DelayedWork, InlineFn},
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode, RBTreeNodeReservation},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyState {
    /// The entry has no remote access, and serves every owner.
    Local,
    /// Valid until the entry is destroyed or its owner is torn down.
    Lazy,
    /// Valid until its owner releases its last lease on it.
    Leased,
    /// An `IB_WR_LOCAL_INV` is under way.
    Invalidating,
    /// The MR has to be deregistered, by whichever thread comes first.
    DeregPending,
    Deregistering,
    /// Revoked. If the entry is still cached, any owner may register a new key.
    Invalid,
    /// An `IB_WR_REG_MR` for a new key is under way.
    Registering,
}

impl KeyState {
    fn is_being_revoked(self) -> bool {
        use KeyState::{DeregPending, Deregistering, Invalidating};
        matches!(self, Invalidating | DeregPending | Deregistering)
    }
}

/// What the release of an owner's last lease on an rkey has left to do.
#[derive(Clone, Copy)]
pub(crate) enum RevokeAction {
    /// Invalidate this rkey.
    Invalidate(u32),
    /// Deregister the MR, whose key no work request can invalidate.
    Dereg,
    /// Wait for the owner's teardown, which is revoking the key already.
    Wait,
}

/// The callback of an asynchronous release.
pub(crate) type ReleaseFn = InlineFn<Result>;

/// An rkey, from its registration until it is revoked and the callback for that, if any, has run.
pub(crate) struct RemoteKey {
    slot: u32,
    pub(crate) result: Result,
    pub(crate) done: ReleaseFn,
    /// The owner's work item that calls `done`, until it has been scheduled.
    callback_work: Option<DelayedWork>,
}

/// An owner's ID, and the serial of a slot.
type KeyId = (u64, u64);

pub(super) type KeyTree = RBTree<KeyId, RemoteKey>;

/// The memory for a [`RemoteKey`]. A lease allocates it, so that its release need not.
pub(crate) type KeyReservation = RBTreeNodeReservation<KeyId, RemoteKey>;

/// The serial and slot of the first key of `owner` in `tree` whose serial is at least `from`.
fn first_key(tree: &KeyTree, owner: u64, from: u64) -> Option<(u64, u32)> {
    let cursor = tree.cursor_lower_bound(&(owner, from))?;
    let (&(key_owner, serial), key) = cursor.current();
    (key_owner == owner).then_some((serial, key.slot))
}

impl SlotData {
    /// Whether the key is valid, and either shared or that of `owner`.
    #[inline(always)]
    pub(crate) fn is_usable_by(&self, owner: &Node) -> bool {
        let is_owned = matches!(self.key, KeyState::Lazy | KeyState::Leased);
        (is_owned && self.owner == owner.id()) || self.key == KeyState::Local
    }
}

impl CacheState {
    /// An idle slot that could serve `request` with a new key.
    pub(crate) fn find_invalid(&self, request: &LeaseRequest) -> Option<u32> {
        let is_invalid = |slot: &CacheSlot| slot.key == KeyState::Invalid && slot.users() == 0;
        self.find(request, None, is_invalid)
    }

    /// Whether [`CacheState::find_invalid`] will find a slot once an invalidation has completed.
    pub(crate) fn is_invalidating(&self, request: &LeaseRequest) -> bool {
        let wanted = |slot: &CacheSlot| slot.key == KeyState::Invalidating;
        self.slots.count(SlotList::Revoking) != 0 && self.find(request, None, wanted).is_some()
    }

    /// Takes out the registration of a slot from [`CacheState::find_invalid`], which the caller has
    /// acquired, and returns it with its permissions.
    pub(crate) fn begin_rekey(&mut self, index: u32) -> Option<(UmemReg, Permissions)> {
        let slot = self.slots.renew_serial(index)?;
        slot.key = KeyState::Registering;
        Some((slot.entry.as_mut()?.reg.take()?, slot.request.permissions))
    }

    /// Takes out the registration of a slot, if its key is [`KeyState::DeregPending`].
    pub(crate) fn begin_dereg(&mut self, index: u32) -> Option<UmemReg> {
        let slot = self.slots.get_mut(index);
        let slot = slot.filter(|slot| slot.key == KeyState::DeregPending)?;
        slot.key = KeyState::Deregistering;
        slot.entry.as_mut()?.reg.take()
    }

    /// Puts back the registration that was taken out of a slot.
    pub(crate) fn restore(&mut self, index: u32, reg: UmemReg) {
        if let Some(slot) = self.slots.get_mut(index) {
            slot.extent = reg.extent;
            if let Some(entry) = &mut slot.entry {
                entry.reg = Some(reg);
            }
        }
    }

    /// Gives `owner` the rkey that was just registered for a slot.
    pub(crate) fn issue_key(&mut self, index: u32, owner: u64, memory: KeyReservation) {
        let Some(slot) = self.slots.get_mut(index) else {
            return;
        };
        slot.owner = owner;
        slot.key = if self.limits.lazy_remote {
            KeyState::Lazy
        } else {
            KeyState::Leased
        };
        let key = RemoteKey {
            slot: index,
            result: Ok(()),
            done: InlineFn::empty(),
            callback_work: None,
        };
        let node = memory.into_node((owner, slot.serial()), key);
        self.live_keys.insert(node);
    }

    /// Takes one user off a slot. If that was the last lease counter on a key that is not lazy, it
    /// begins the revocation, unless the owner's teardown has, and returns what is left to do.
    pub(crate) fn release_key(&mut self, index: u32) -> Option<RevokeAction> {
        let slot = self.slots.get(index)?;
        let action = match (slot.key, slot.users()) {
            (KeyState::Leased, 1) if slot.is_user_mr => {
                self.mark_for_dereg(index);
                Some(RevokeAction::Dereg)
            }
            (KeyState::Leased, 1) => {
                let rkey = slot.extent.rkey;
                self.set_revoking(index, KeyState::Invalidating);
                Some(RevokeAction::Invalidate(rkey))
            }
            (key, 2) if key.is_being_revoked() => Some(RevokeAction::Wait),
            _ => None,
        };
        self.slots.release(index);
        action
    }

    fn set_revoking(&mut self, index: u32, key: KeyState) {
        let Some(slot) = self.slots.get_mut(index) else {
            return;
        };
        if !core::mem::replace(&mut slot.key, key).is_being_revoked() {
            self.last_revocation = self.last_revocation.wrapping_add(1);
            slot.revocation = self.last_revocation;
            self.slots.begin_revoking(index);
        }
    }

    /// Removes a slot that is cached or has users, and makes its key [`KeyState::DeregPending`].
    pub(crate) fn mark_for_dereg(&mut self, index: u32) {
        self.set_revoking(index, KeyState::DeregPending);
        self.remove(index);
    }

    /// Like [`CacheState::mark_for_dereg`], for the slot of any live key. It does nothing if the
    /// key is being revoked, or if the slot is unused and so about to be destroyed.
    pub(crate) fn force_dereg(&mut self, index: u32) {
        let needs_dereg = |slot: &CacheSlot| {
            !slot.key.is_being_revoked() && (slot.state() == SlotState::Cached || slot.users() != 0)
        };
        if self.slots.get(index).is_some_and(needs_dereg) {
            self.mark_for_dereg(index);
        }
    }

    /// Ends the revocation of a slot's key. Returns the work to schedule, if a callback is due.
    pub(crate) fn end_revocation(&mut self, index: u32, result: Result) -> Option<DelayedWork> {
        let slot = self.slots.get_mut(index)?;
        slot.key = KeyState::Invalid;
        let id = (slot.owner, slot.serial());
        self.slots.end_revoking(index);
        let key = self.live_keys.get_mut(&id)?;
        key.result = result;
        let work = key.callback_work.take();
        let node = self.live_keys.remove_node(&id)?;
        if work.is_some() {
            self.revoked_keys.insert(node);
        }
        work
    }

    /// Forgets the key of a slot that is being freed. Only a lazy one can still be live then.
    pub(super) fn forget_key(&mut self, index: u32) {
        if let Some(slot) = self.slots.get_mut(index) {
            if core::mem::replace(&mut slot.key, KeyState::Local) != KeyState::Local {
                self.live_keys.remove_node(&(slot.owner, slot.serial()));
            }
        }
    }

    /// Takes the closure out of `done`, for `work` to call once the key is revoked.
    pub(crate) fn set_callback(&mut self, id: KeyId, work: &DelayedWork, done: &mut ReleaseFn) {
        if let Some(key) = self.live_keys.get_mut(&id) {
            core::mem::swap(&mut key.done, done);
            key.callback_work = Some(work.clone());
        }
    }

    /// Takes a key of `owner` whose callback is due.
    pub(crate) fn take_revoked_key(&mut self, owner: u64) -> Option<RBTreeNode<KeyId, RemoteKey>> {
        let (serial, _) = first_key(&self.revoked_keys, owner, 0)?;
        self.revoked_keys.remove_node(&(owner, serial))
    }

    /// The serial and slot of the first key of `owner` that may be valid, from serial `from` on.
    pub(crate) fn first_live_key(&self, owner: u64, from: u64) -> Option<(u64, u32)> {
        first_key(&self.live_keys, owner, from)
    }

    /// The slot of a key, while that may be valid.
    pub(crate) fn live_key_slot(&self, id: KeyId) -> Option<u32> {
        Some(self.live_keys.get(&id)?.slot)
    }

    /// The `wanted` slot whose revocation began first, among those with a number up to `last`.
    pub(crate) fn oldest_revocation(
        &self,
        last: u64,
        wanted: impl Fn(&CacheSlot) -> bool,
    ) -> Option<u32> {
        for index in self.slots.iter(SlotList::Revoking) {
            // The list is in the order of those numbers.
            let slot = self.slots.get(index).filter(|it| it.revocation <= last)?;
            if wanted(slot) {
                return Some(index);
            }
        }
        None
    }
}
