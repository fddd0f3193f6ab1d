// SPDX-License-Identifier: GPL-2.0

//! The remote key of each slot: whose it is, and how far its revocation has come.
//!
//! ```text
//! miss -> Leased -> Invalidating -> Invalid -> Registering -> Leased ...
//!           |            |                          |
//!           +------------+--> Queued <--------------+
//!                               |
//! miss -> Lazy -----------------+--> Destroying -> Invalid, and removed
//! ```
//!
//! A key that is being revoked has a hold of its own on the slot, which keeps the memory pinned and
//! mapped, and the slot is then in [`List::Revoking`].

use super::{Grant, Ledger, Slot, State};
use crate::{
    mr::{
        cache::{index::Request, lists::List, miss::Entry, owner::CacheOwnerInner},
        lasting::{backing::Backing, registration::Registration, terms::Permissions},
    },
    sys::{address_space::MmId, inline_fn::InlineFn},
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode, RBTreeNodeReservation},
    sync::Arc,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::mr::cache) enum KeyState {
    /// The entry has no remote rights, and serves every owner.
    Local,
    /// It works until the entry or its owner goes.
    Lazy,
    /// It works until its owner's last lease on it ends.
    Leased,
    Invalidating,
    /// The MR has to be destroyed, by whichever thread comes first.
    Queued,
    Destroying,
    /// It is dead. If the entry is cached, any owner may give it a fresh one.
    Invalid,
    Registering,
}

impl KeyState {
    fn is_being_revoked(self) -> bool {
        matches!(self, Self::Invalidating | Self::Queued | Self::Destroying)
    }
}

/// An owner's ID, and the serial of a slot.
type KeyId = (u64, u64);

/// A remote key, from its registration until it is dead and any callback for that has been called.
pub(in crate::mr::cache) struct RemoteKey {
    slot: u32,
    pub(in crate::mr::cache) outcome: Result,
    pub(in crate::mr::cache) done: InlineFn<Result>,
    /// The owner, while it has yet to be told that `done` is due.
    to_wake: Option<Arc<CacheOwnerInner>>,
}

/// The memory for a [`RemoteKey`], so that no release has to allocate.
pub(in crate::mr::cache) type KeyMemory = RBTreeNodeReservation<KeyId, RemoteKey>;

#[derive(Default)]
pub(super) struct Keys {
    live: RBTree<KeyId, RemoteKey>,
    /// Those whose callbacks are due.
    dead: RBTree<KeyId, RemoteKey>,
    /// Counts the revocations that have begun.
    started: u64,
}

/// The first key of `owner` in `tree` whose serial is at least `from`.
fn first_of(tree: &RBTree<KeyId, RemoteKey>, owner: u64, from: u64) -> Option<(u64, u32)> {
    let cursor = tree.cursor_lower_bound(&(owner, from))?;
    let (&(its, serial), key) = cursor.current();
    (its == owner).then_some((serial, key.slot))
}

/// What a thread may wait for in [`Ledger::oldest_revocation`].
#[derive(Clone, Copy)]
pub(in crate::mr::cache) enum Revocations {
    All,
    /// Those of entries that have left the cache.
    Removed,
    Of(MmId),
    /// The same, without those that wait for a work request.
    DestructionsOf(MmId),
}

impl Slot {
    pub(super) fn has_key_of(&self, owner: u64) -> bool {
        matches!(self.key, KeyState::Lazy | KeyState::Leased) && self.owner == owner
    }
}

impl Ledger {
    pub(in crate::mr::cache) fn key_state(&self, index: u32) -> Option<KeyState> {
        Some(self.slots.get(index as usize)?.key)
    }

    pub(in crate::mr::cache) fn entry(&mut self, index: u32) -> Option<&mut Entry> {
        self.slots.get_mut(index as usize)?.entry.as_mut()
    }

    /// The pins of a cached entry for exactly `request`, if they are ibal's own.
    pub(in crate::mr::cache) fn pins_for(&self, request: &Request) -> Option<Arc<Backing>> {
        let pins = |slot: &Slot| slot.entry.as_ref()?.pins.clone();
        let index = self.find_exact(request.query(), |_, slot| pins(slot).is_some())?;
        pins(self.slots.get(index as usize)?)
    }

    /// An idle slot that could serve `request` with a fresh key.
    pub(in crate::mr::cache) fn find_invalid(&self, request: &Request) -> Option<u32> {
        self.search(request, None, |slot| {
            slot.key == KeyState::Invalid && slot.holds == 0
        })
    }

    /// Whether [`Ledger::find_invalid`] is about to have an answer.
    pub(in crate::mr::cache) fn is_invalidating(&self, request: &Request) -> bool {
        self.lists.len(List::Revoking) != 0
            && self
                .search(request, None, |slot| slot.key == KeyState::Invalidating)
                .is_some()
    }

    /// Gives a slot from [`Ledger::find_invalid`] its first hold, and lends its registration,
    /// with the rights that it has.
    pub(in crate::mr::cache) fn begin_rekey(
        &mut self,
        index: u32,
    ) -> Option<(Registration, Permissions)> {
        let slot = self.slots.get_mut(index as usize)?;
        self.lists.remove(List::Idle, index);
        self.last_serial = self.last_serial.wrapping_add(1);
        (slot.key, slot.holds, slot.serial) = (KeyState::Registering, 1, self.last_serial);
        let registration = slot.entry.as_mut()?.registration.take()?;
        Some((registration, slot.request.permissions))
    }

    /// Takes back the registration that a slot lent.
    pub(in crate::mr::cache) fn restore(&mut self, index: u32, registration: Registration) {
        if let Some(slot) = self.slots.get_mut(index as usize) {
            slot.extent = registration.extent;
            if let Some(entry) = &mut slot.entry {
                entry.registration = Some(registration);
            }
        }
    }

    /// Makes the key that a held slot was just given that of `owner`, and leases `request` of it.
    pub(in crate::mr::cache) fn issue_key(
        &mut self,
        index: u32,
        request: &Request,
        owner: u64,
        memory: KeyMemory,
    ) -> Option<Grant> {
        let slot = self.slots.get_mut(index as usize)?;
        slot.owner = owner;
        slot.key = match self.limits.lazy_remote {
            true => KeyState::Lazy,
            false => KeyState::Leased,
        };
        let key = RemoteKey {
            slot: index,
            outcome: Ok(()),
            done: InlineFn::empty(),
            to_wake: None,
        };
        let node = memory.into_node((owner, slot.serial), key);
        self.keys.live.insert(node);
        Some(slot.grant(index, Some(request.range)))
    }

    /// A hold on a slot has ended. If it was the last on a key that does not outlive its leases,
    /// this begins the revocation, unless the owner's teardown has, and tells what is left to do.
    pub(in crate::mr::cache) fn leave_key(&mut self, index: u32) -> Option<Revocation> {
        let slot = self.slots.get(index as usize)?;
        let revocation = match (slot.key, slot.holds) {
            (KeyState::Leased, 1) if slot.pinned_by_provider => {
                self.queue_destruction(index);
                Some(Revocation::Destroy)
            }
            (KeyState::Leased, 1) => {
                let rkey = slot.extent.rkey;
                self.set_revoking(index, KeyState::Invalidating);
                Some(Revocation::Invalidate { rkey })
            }
            (key, 2) if key.is_being_revoked() => Some(Revocation::UnderWay),
            _ => None,
        };
        self.leave(index);
        revocation
    }

    fn set_revoking(&mut self, index: u32, key: KeyState) -> Option<()> {
        let slot = self.slots.get_mut(index as usize)?;
        if !core::mem::replace(&mut slot.key, key).is_being_revoked() {
            if slot.holds == 0 {
                self.lists.remove(List::Idle, index);
            }
            self.keys.started = self.keys.started.wrapping_add(1);
            (slot.holds, slot.revocation) = (slot.holds.wrapping_add(1), self.keys.started);
            self.lists.push(List::Revoking, index);
        }
        Some(())
    }

    /// Removes a slot that is idle or held, and marks its MR to be destroyed.
    pub(in crate::mr::cache) fn queue_destruction(&mut self, index: u32) {
        self.set_revoking(index, KeyState::Queued);
        self.remove(index);
    }

    /// Like [`Ledger::queue_destruction`], but only for a key that works and is not doomed already.
    pub(in crate::mr::cache) fn take_key_away(&mut self, index: u32, owner: u64) {
        let suits = |slot: &Slot| {
            slot.has_key_of(owner) && (slot.state == State::Cached || slot.holds != 0)
        };
        if self.slots.get(index as usize).is_some_and(suits) {
            self.queue_destruction(index);
        }
    }

    /// Lends the registration of a slot whose key is [`KeyState::Queued`].
    pub(in crate::mr::cache) fn begin_destruction(&mut self, index: u32) -> Option<Registration> {
        let slot = self.slots.get_mut(index as usize);
        let slot = slot.filter(|slot| slot.key == KeyState::Queued)?;
        slot.key = KeyState::Destroying;
        slot.entry.as_mut()?.registration.take()
    }

    /// Ends the revocation of a slot's key. Returns the owner if that now has a callback due.
    pub(in crate::mr::cache) fn end_revocation(
        &mut self,
        index: u32,
        outcome: Result,
    ) -> Option<Arc<CacheOwnerInner>> {
        let slot = self.slots.get_mut(index as usize)?;
        slot.key = KeyState::Invalid;
        let id = (slot.owner, slot.serial);
        self.lists.remove(List::Revoking, index);
        self.leave(index);
        let key = self.keys.live.get_mut(&id)?;
        key.outcome = outcome;
        let owner = key.to_wake.take();
        let node = self.keys.live.remove_node(&id)?;
        if owner.is_some() {
            self.keys.dead.insert(node);
        }
        owner
    }

    /// Forgets the key of a slot that is being freed. Only a lazy one can have lasted until then.
    pub(super) fn forget_key(&mut self, index: u32) {
        if let Some(slot) = self.slots.get_mut(index as usize) {
            if core::mem::replace(&mut slot.key, KeyState::Local) != KeyState::Local {
                self.keys.live.remove_node(&(slot.owner, slot.serial));
            }
        }
    }

    /// Takes `done`, for `owner` to call once its key with `serial` is dead.
    pub(in crate::mr::cache) fn call_when_dead(
        &mut self,
        owner: &Arc<CacheOwnerInner>,
        serial: u64,
        done: &mut InlineFn<Result>,
    ) {
        if let Some(key) = self.keys.live.get_mut(&(owner.node.id(), serial)) {
            core::mem::swap(&mut key.done, done);
            key.to_wake = Some(owner.clone());
        }
    }

    /// Takes a key of `owner` whose callback is due.
    pub(in crate::mr::cache) fn take_dead_key(
        &mut self,
        owner: u64,
    ) -> Option<RBTreeNode<KeyId, RemoteKey>> {
        let (serial, _) = first_of(&self.keys.dead, owner, 0)?;
        self.keys.dead.remove_node(&(owner, serial))
    }

    /// The serial and slot of the first key of `owner`, from serial `from` on, that may still work.
    pub(in crate::mr::cache) fn live_key(&self, owner: u64, from: u64) -> Option<(u64, u32)> {
        first_of(&self.keys.live, owner, from)
    }

    pub(in crate::mr::cache) fn revocations_started(&self) -> u64 {
        self.keys.started
    }

    /// The slots whose keys are being revoked, in the order in which that began.
    fn revoking(&self) -> impl Iterator<Item = (u32, &Slot)> {
        let indices = self.lists.iter(List::Revoking);
        indices.filter_map(|index| Some((index, self.slots.get(index as usize)?)))
    }

    /// The slot of the oldest of `which` that has not ended, among the first `started`.
    pub(in crate::mr::cache) fn oldest_revocation(
        &self,
        which: Revocations,
        started: u64,
    ) -> Option<u32> {
        self.revoking()
            .take_while(|(_, slot)| slot.revocation <= started)
            .find(|(_, slot)| match which {
                Revocations::All => true,
                Revocations::Removed => slot.state == State::Removed,
                Revocations::Of(space) => slot.request.space == space,
                Revocations::DestructionsOf(space) => {
                    slot.request.space == space && slot.key != KeyState::Invalidating
                }
            })
            .map(|(index, _)| index)
    }

    /// The oldest slot whose key is [`KeyState::Queued`], among those of one kind.
    pub(in crate::mr::cache) fn oldest_queued(&self, pinned_by_provider: bool) -> Option<u32> {
        self.revoking()
            .find(|(_, slot)| {
                slot.key == KeyState::Queued && slot.pinned_by_provider == pinned_by_provider
            })
            .map(|(index, _)| index)
    }
}

/// What the release of a key's last lease has to do about it.
#[derive(Clone, Copy)]
pub(in crate::mr::cache) enum Revocation {
    Invalidate {
        rkey: u32,
    },
    /// The MR is queued for destruction.
    Destroy,
    /// The owner's teardown is at it already.
    UnderWay,
}
