// SPDX-License-Identifier: GPL-2.0

//! Memory that regions share under a cookie.

use crate::{
    mr::{access::Permissions, umem::Umem},
    object::Node,
    sys::{addr_range::AddrRange, log::log_err, memory::LargeVec, page::PagePtr},
};
use kernel::{
    prelude::*,
    rbtree::{Entry, RBTree, RBTreeNodeReservation},
    sync::global_lock,
};

const MAX_COOKIE: usize = 40;

/// The ID of a client's device, and a cookie's length and bytes.
type Name = (u64, usize, [u8; MAX_COOKIE]);

global_lock! {
    // SAFETY: The module calls `init` before any other use.
    unsafe(uninit) static ENTRIES: Mutex<Option<RBTree<Name, Shared>>> = None;
}

/// # Safety
///
/// Called once, before any region is made.
pub(super) unsafe fn init() {
    // SAFETY: By this function's contract.
    unsafe { ENTRIES.init() };
}

/// `visit` must not allocate, since a teardown on the reclaim path may wait for it.
fn with_entries<T>(visit: impl FnOnce(&mut RBTree<Name, Shared>) -> T) -> T {
    visit(ENTRIES.lock().get_or_insert_with(RBTree::new))
}

/// A cookie's entry. It holds no pages: each member has its own hold on the same ones.
struct Shared {
    pages: LargeVec<PagePtr>,
    /// The bytes, counted from the start of the first page.
    bytes: AddrRange,
    allowed: Permissions,
    members: usize,
}

/// How a region wants to share its memory.
#[derive(Clone, Copy)]
pub(crate) struct Sharing<'a> {
    pub(crate) cookie: &'a [u8],
    /// What others may have if this region makes the entry, which it may not do without it.
    pub(crate) allowed: Option<Permissions>,
}

/// A place in an entry, which lasts until the last is dropped. Dropping it sleeps.
pub(super) struct Membership(Name);

impl Sharing<'_> {
    /// Fails with `EINVAL` for an empty cookie, and with `ENAMETOOLONG`.
    pub(super) fn name(&self, device: &Node) -> Result<Name> {
        if self.cookie.is_empty() {
            return Err(log_err!(EINVAL, "a cookie is empty"));
        }
        let mut bytes = [0; MAX_COOKIE];
        let used = bytes.get_mut(..self.cookie.len()).ok_or(ENAMETOOLONG)?;
        used.copy_from_slice(self.cookie);
        Ok((device.id(), self.cookie.len(), bytes))
    }

    /// The caller keeps `umem` for as long as the result.
    ///
    /// Fails with `ENOENT` if there is no entry to join, `EEXIST` if it has other memory, or
    /// `EACCES` if it does not allow `wanted`.
    pub(super) fn join(
        &self,
        device: &Node,
        umem: &Umem,
        wanted: Permissions,
    ) -> Result<Membership> {
        let name = self.name(device)?;
        let bytes = AddrRange::new(umem.range().offset(), umem.range().size())?;
        let mut pages = LargeVec::new();
        if self.allowed.is_some() {
            pages.extend_from_slice(umem.pages(), GFP_KERNEL)?;
        }
        let place = RBTreeNodeReservation::new(GFP_KERNEL)?;
        with_entries(|entries| {
            let shared = match entries.entry(name) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let (allowed, members) = (self.allowed.ok_or(ENOENT)?, 1);
                    entry.insert(
                        Shared {
                            pages,
                            bytes,
                            allowed,
                            members,
                        },
                        place,
                    );
                    return Ok(Membership(name));
                }
            };
            if shared.bytes != bytes || shared.pages[..] != *umem.pages() {
                return Err(EEXIST);
            }
            shared
                .allowed
                .contains(wanted)
                .then_some(())
                .ok_or(EACCES)?;
            shared.members += 1;
            Ok(Membership(name))
        })
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        with_entries(|entries| {
            let mut entry = entries.find_mut(&self.0)?;
            entry.get_mut().members -= 1;
            (entry.get().members == 0).then(|| entry.remove_node())
        });
    }
}
