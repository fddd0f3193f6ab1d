// SPDX-License-Identifier: GPL-2.0

//! Resolves peers in the background, and then posts the MADs that have waited.
//!
//! On RoCE an address handle needs the peer's MAC address, and a peer that does not answer takes a
//! second to fail. Each lookup has its own work item, so it delays only the MADs for that peer.
//!
//! Lock order: whatever the caller of [`MadAh::post`] holds, then `RawMadAgent::lookups`.

use super::{MadAh, MadPeer, MadSendBuf, RawMadAgent};
use crate::sys::work;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Release},
        Arc,
    },
};

/// An unresolved [`MadAh`], and the MADs that wait for it, oldest first.
pub(crate) struct AhLookup {
    ah: Arc<MadAh>,
    bufs: KVec<Arc<MadSendBuf>>,
    started: bool,
}

impl RawMadAgent {
    /// Returns the address handle of `peer`, if it is being resolved.
    pub(super) fn find_lookup(&self, peer: &MadPeer) -> Option<Arc<MadAh>> {
        let lookups = self.lookups.lock();
        let lookup = lookups.iter().find(|lookup| lookup.ah.peer == *peer)?;
        Some(lookup.ah.clone())
    }

    /// Posts `buf` once its peer is resolved. On success, `buf` completes once.
    pub(super) fn post_when_resolved(self: &Arc<Self>, buf: &Arc<MadSendBuf>) -> Result {
        let mut lookups = self.lookups.lock();
        if buf.ah.resolved.load(Acquire) {
            return buf.post();
        }
        if let Some(lookup) = lookups.iter_mut().find(|it| Arc::ptr_eq(&it.ah, &buf.ah)) {
            return Ok(lookup.bufs.push(buf.clone(), GFP_KERNEL)?);
        }
        let lookup = AhLookup {
            ah: buf.ah.clone(),
            bufs: KVec::from_elem(buf.clone(), 1, GFP_KERNEL)?,
            started: false,
        };
        // The work holds no `MadAh` until it runs, so a teardown never waits for it to start.
        let agent = self.clone();
        work::background().try_spawn(GFP_KERNEL, move || agent.run_lookup())?;
        Ok(lookups.push(lookup, GFP_KERNEL)?)
    }

    /// Runs the oldest lookup that has not started.
    ///
    /// After a failure the `MadAh` stays unresolved, and its next MAD starts another lookup.
    fn run_lookup(&self) {
        let mut lookups = self.lookups.lock();
        let Some(lookup) = lookups.iter_mut().find(|lookup| !lookup.started) else {
            return;
        };
        lookup.started = true;
        let ah = lookup.ah.clone();
        drop(lookups);
        let created = ah.create_raw();

        let mut lookups = self.lookups.lock();
        let index = lookups.iter().position(|it| Arc::ptr_eq(&it.ah, &ah));
        let Some(mut lookup) = index.and_then(|index| lookups.remove(index).ok()) else {
            return;
        };
        // Post under the lock, so that no later MAD overtakes these. Those that remain have failed.
        if created.is_ok() {
            lookup.bufs.retain(|buf| buf.post().is_err());
            ah.resolved.store(true, Release);
        }
        drop(lookups);
        for buf in lookup.bufs {
            buf.complete(created.and(Err(EIO)));
        }
    }

    /// Drops the MADs that wait, without calling the send handler.
    pub(crate) fn cancel_lookups(&self) {
        let lookups = core::mem::take(&mut *self.lookups.lock());
        drop(lookups);
    }
}
