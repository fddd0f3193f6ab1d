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
//! mapped, and the slot is then in [`SlotList::Revoking`].

use super::{CacheSlot, CacheState, RawLease, SlotData};
use crate::{
    mr::{
        access::Permissions,
        cache::{entry::CacheEntry, query::LeaseRequest},
        slots::{SlotList, SlotState},
        umem::Umem,
        umem_reg::UmemReg,
    },
    sys::{address_space::MmId, inline_fn::InlineFn, work::DelayedWork},
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode, RBTreeNodeReservation},
    sync::Arc,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyState {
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
pub(crate) struct RemoteKey {
    slot: u32,
    pub(crate) outcome: Result,
    pub(crate) done: InlineFn<Result>,
    /// The owner's work item that calls `done`, until it has been scheduled.
    to_wake: Option<DelayedWork>,
}

/// The memory for a [`RemoteKey`], so that no release has to allocate.
pub(crate) type KeyMemory = RBTreeNodeReservation<KeyId, RemoteKey>;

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

/// What a thread may wait for in [`CacheState::oldest_revocation`].
#[derive(Clone, Copy)]
pub(crate) enum Revocations {
    All,
    /// Those of entries that have left the cache.
    Removed,
    Of(MmId),
    /// The same, without those that wait for a work request.
    DestructionsOf(MmId),
}

impl SlotData {
    pub(super) fn has_key_of(&self, owner: u64) -> bool {
        matches!(self.key, KeyState::Lazy | KeyState::Leased) && self.owner == owner
    }
}

impl CacheState {
    pub(crate) fn key_state(&self, index: u32) -> Option<KeyState> {
        Some(self.slots.get(index)?.key)
    }

    pub(crate) fn entry(&mut self, index: u32) -> Option<&mut CacheEntry> {
        self.slots.get_mut(index)?.entry.as_mut()
    }

    /// The pins of a cached entry for exactly `request`, if they are ibal's own.
    pub(crate) fn pins_for(&self, request: &LeaseRequest) -> Option<Arc<Umem>> {
        let pins = |slot: &CacheSlot| slot.entry.as_ref()?.pins.clone();
        let index = self.find_exact(request.query(), |_, slot| pins(slot).is_some())?;
        pins(self.slots.get(index)?)
    }

    /// An idle slot that could serve `request` with a fresh key.
    pub(crate) fn find_invalid(&self, request: &LeaseRequest) -> Option<u32> {
        self.search(request, None, |slot| {
            slot.key == KeyState::Invalid && slot.users() == 0
        })
    }

    /// Whether [`CacheState::find_invalid`] is about to have an answer.
    pub(crate) fn is_invalidating(&self, request: &LeaseRequest) -> bool {
        self.slots.count(SlotList::Revoking) != 0
            && self
                .search(request, None, |slot| slot.key == KeyState::Invalidating)
                .is_some()
    }

    /// Gives a slot from [`CacheState::find_invalid`] its first hold, and lends its registration,
    /// with the rights that it has.
    pub(crate) fn begin_rekey(&mut self, index: u32) -> Option<(UmemReg, Permissions)> {
        self.slots.acquire(index, 1)?;
        let slot = self.slots.renew_serial(index)?;
        slot.key = KeyState::Registering;
        let reg = slot.entry.as_mut()?.reg.take()?;
        Some((reg, slot.request.permissions))
    }

    /// Takes back the registration that a slot lent.
    pub(crate) fn restore(&mut self, index: u32, reg: UmemReg) {
        if let Some(slot) = self.slots.get_mut(index) {
            slot.extent = reg.extent;
            if let Some(entry) = &mut slot.entry {
                entry.reg = Some(reg);
            }
        }
    }

    /// Makes the key that a held slot was just given that of `owner`, and leases `request` of it.
    pub(crate) fn issue_key(
        &mut self,
        index: u32,
        request: &LeaseRequest,
        owner: u64,
        memory: KeyMemory,
    ) -> Option<RawLease> {
        let slot = self.slots.get_mut(index)?;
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
        let node = memory.into_node((owner, slot.serial()), key);
        self.keys.live.insert(node);
        Some(RawLease::new(index, slot, Some(request.range)))
    }

    /// A hold on a slot has ended. If it was the last on a key that does not outlive its leases,
    /// this begins the revocation, unless the owner's teardown has, and tells what is left to do.
    pub(crate) fn leave_key(&mut self, index: u32) -> Option<Revocation> {
        let slot = self.slots.get(index)?;
        let revocation = match (slot.key, slot.users()) {
            (KeyState::Leased, 1) if slot.is_user_mr => {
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
        self.slots.release(index);
        revocation
    }

    fn set_revoking(&mut self, index: u32, key: KeyState) -> Option<()> {
        let slot = self.slots.get_mut(index)?;
        if !core::mem::replace(&mut slot.key, key).is_being_revoked() {
            self.keys.started = self.keys.started.wrapping_add(1);
            slot.revocation = self.keys.started;
            self.slots.begin_revoking(index);
        }
        Some(())
    }

    /// Removes a slot that is idle or held, and marks its MR to be destroyed.
    pub(crate) fn queue_destruction(&mut self, index: u32) {
        self.set_revoking(index, KeyState::Queued);
        self.remove(index);
    }

    /// Like [`CacheState::queue_destruction`], but only for a key that works and is not doomed already.
    pub(crate) fn take_key_away(&mut self, index: u32, owner: u64) {
        let suits = |slot: &CacheSlot| {
            slot.has_key_of(owner) && (slot.state() == SlotState::Cached || slot.users() != 0)
        };
        if self.slots.get(index).is_some_and(suits) {
            self.queue_destruction(index);
        }
    }

    /// Lends the registration of a slot whose key is [`KeyState::Queued`].
    pub(crate) fn begin_destruction(&mut self, index: u32) -> Option<UmemReg> {
        let slot = self.slots.get_mut(index);
        let slot = slot.filter(|slot| slot.key == KeyState::Queued)?;
        slot.key = KeyState::Destroying;
        slot.entry.as_mut()?.reg.take()
    }

    /// Ends the revocation of a slot's key. Returns the work item that now has a callback due.
    pub(crate) fn end_revocation(&mut self, index: u32, outcome: Result) -> Option<DelayedWork> {
        let slot = self.slots.get_mut(index)?;
        slot.key = KeyState::Invalid;
        let id = (slot.owner, slot.serial());
        self.slots.end_revoking(index);
        let key = self.keys.live.get_mut(&id)?;
        key.outcome = outcome;
        let work = key.to_wake.take();
        let node = self.keys.live.remove_node(&id)?;
        if work.is_some() {
            self.keys.dead.insert(node);
        }
        work
    }

    /// Forgets the key of a slot that is being freed. Only a lazy one can have lasted until then.
    pub(super) fn forget_key(&mut self, index: u32) {
        if let Some(slot) = self.slots.get_mut(index) {
            if core::mem::replace(&mut slot.key, KeyState::Local) != KeyState::Local {
                self.keys.live.remove_node(&(slot.owner, slot.serial()));
            }
        }
    }

    /// Takes `done`, for `work` to call once the key is dead.
    pub(crate) fn call_when_dead(
        &mut self,
        id: KeyId,
        work: &DelayedWork,
        done: &mut InlineFn<Result>,
    ) {
        if let Some(key) = self.keys.live.get_mut(&id) {
            core::mem::swap(&mut key.done, done);
            key.to_wake = Some(work.clone());
        }
    }

    /// Takes a key of `owner` whose callback is due.
    pub(crate) fn take_dead_key(&mut self, owner: u64) -> Option<RBTreeNode<KeyId, RemoteKey>> {
        let (serial, _) = first_of(&self.keys.dead, owner, 0)?;
        self.keys.dead.remove_node(&(owner, serial))
    }

    /// The serial and slot of the first key of `owner`, from serial `from` on, that may still work.
    pub(crate) fn live_key(&self, owner: u64, from: u64) -> Option<(u64, u32)> {
        first_of(&self.keys.live, owner, from)
    }

    pub(crate) fn revocations_started(&self) -> u64 {
        self.keys.started
    }

    /// The slots whose keys are being revoked, in the order in which that began.
    fn revoking(&self) -> impl Iterator<Item = (u32, &CacheSlot)> {
        let indices = self.slots.iter(SlotList::Revoking);
        indices.filter_map(|index| Some((index, self.slots.get(index)?)))
    }

    /// The slot of the oldest of `which` that has not ended, among the first `started`.
    pub(crate) fn oldest_revocation(&self, which: Revocations, started: u64) -> Option<u32> {
        self.revoking()
            .take_while(|(_, slot)| slot.revocation <= started)
            .find(|(_, slot)| match which {
                Revocations::All => true,
                Revocations::Removed => slot.state() == SlotState::Removed,
                Revocations::Of(space) => slot.request.space == space,
                Revocations::DestructionsOf(space) => {
                    slot.request.space == space && slot.key != KeyState::Invalidating
                }
            })
            .map(|(index, _)| index)
    }

    /// The oldest slot whose key is [`KeyState::Queued`], among those of one kind.
    pub(crate) fn oldest_queued(&self, is_user_mr: bool) -> Option<u32> {
        self.revoking()
            .find(|(_, slot)| slot.key == KeyState::Queued && slot.is_user_mr == is_user_mr)
            .map(|(index, _)| index)
    }
}

/// What the release of a key's last lease has to do about it.
#[derive(Clone, Copy)]
pub(crate) enum Revocation {
    Invalidate {
        rkey: u32,
    },
    /// The MR is queued for destruction.
    Destroy,
    /// The owner's teardown is at it already.
    UnderWay,
}
