// SPDX-License-Identifier: GPL-2.0

//! Resolves peers in the background, and posts the packets that have waited for that.
//!
//! On RoCE an address handle needs the peer's MAC address, and a peer that does not answer takes a
//! second. Each lookup has a work item of its own, so it delays only the packets for that peer.
//!
//! Lock order: whatever the caller of [`Route::post`] holds, then `Wire::lookups`.

use super::{packet::Packet, MadPeer, Route, Wire};
use crate::sys::work;
use kernel::{prelude::*, sync::Arc};

/// A route without an address handle, and its packets, oldest first.
pub(super) struct Lookup {
    route: Arc<Route>,
    packets: KVec<Arc<Packet>>,
    started: bool,
}

impl Wire {
    /// The route to `peer` that is being resolved, if there is one.
    pub(super) fn pending_route(&self, peer: &MadPeer) -> Option<Arc<Route>> {
        let lookups = self.lookups.lock();
        let mut routes = lookups.iter().map(|lookup| &lookup.route);
        routes.find(|route| route.peer == *peer).cloned()
    }

    /// Posts `packet` once its route is resolved. Unless this fails, the packet completes once.
    pub(super) fn post_when_resolved(self: &Arc<Self>, packet: &Arc<Packet>) -> Result {
        let mut lookups = self.lookups.lock();
        let route = packet.route();
        if route.is_resolved() {
            return packet.post();
        }
        if let Some(lookup) = lookups.iter_mut().find(|it| Arc::ptr_eq(&it.route, route)) {
            return Ok(lookup.packets.push(packet.clone(), GFP_KERNEL)?);
        }
        let lookup = Lookup {
            route: route.clone(),
            packets: KVec::from_elem(packet.clone(), 1, GFP_KERNEL)?,
            started: false,
        };
        // The work holds no route until it runs, so a teardown never waits for it to be started.
        let wire = self.clone();
        work::background().try_spawn(GFP_KERNEL, move || wire.resolve_next())?;
        Ok(lookups.push(lookup, GFP_KERNEL)?)
    }

    fn start_next(&self) -> Option<Arc<Route>> {
        let mut lookups = self.lookups.lock();
        let lookup = lookups.iter_mut().find(|lookup| !lookup.started)?;
        lookup.started = true;
        Some(lookup.route.clone())
    }

    /// After a failure the route stays unresolved, and its next packet starts another lookup.
    fn resolve_next(&self) {
        let Some(route) = self.start_next() else {
            return;
        };
        let created = route.create_ah();

        let mut lookups = self.lookups.lock();
        let index = lookups.iter().position(|it| Arc::ptr_eq(&it.route, &route));
        let Some(Lookup { mut packets, .. }) = index.and_then(|index| lookups.remove(index).ok())
        else {
            return;
        };
        // Under the lock, so that no later packet overtakes these.
        if created.is_ok() {
            packets.retain(|packet| packet.post().is_err());
            route.set_resolved();
        }
        drop(lookups);
        for packet in packets {
            packet.complete(created.and(Err(EIO)));
        }
    }

    /// Drops the packets that wait, without telling the sink.
    pub(super) fn cancel_lookups(&self) {
        let lookups = core::mem::take(&mut *self.lookups.lock());
        drop(lookups);
    }
}
