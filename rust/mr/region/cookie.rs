// SPDX-License-Identifier: GPL-2.0

//! Memory that regions share under a cookie.
//!
//! The first region with a cookie creates its entry, which records the pages and the access that
//! others may have. A later region joins the entry only if it has the same bytes of the same pages.
//! Each region holds a [`CookieRef`], and the entry is freed with the last.

use super::with_tables;
use crate::{
    mr::{access::Permissions, umem::Umem},
    object::Node,
    sys::{log_err, AddrRange, LargeVec, PagePtr},
};
use kernel::{
    prelude::*,
    rbtree::{Entry, RBTreeNodeReservation},
};

const MAX_COOKIE: usize = 40;

/// The ID of a client's device, and a cookie's length and bytes.
pub(super) type CookieIndex = (u64, usize, [u8; MAX_COOKIE]);

pub(super) struct CookieEntry {
    /// Only compared, never accessed. Each region holds the pages itself.
    pages: LargeVec<PagePtr>,
    /// The bytes, counted from the start of the first page.
    bytes: AddrRange,
    allowed: Permissions,
    refs: usize,
}

/// A region's reference to a cookie's entry. Dropping it sleeps.
pub(super) struct CookieRef(CookieIndex);

impl CookieRef {
    /// Joins the entry for `cookie` on `device`. If there is none and `allowed` is given, this
    /// creates it. The caller must keep `umem` for as long as the result. Sleeps.
    ///
    /// Fails with `EINVAL` or `ENAMETOOLONG` for the cookie, `ENOENT` if there is no entry to join,
    /// `EEXIST` if it has other memory, or `EACCES` if it does not allow `wanted`.
    pub(super) fn new(
        device: &Node,
        cookie: &[u8],
        allowed: Option<Permissions>,
        umem: &Umem,
        wanted: Permissions,
    ) -> Result<Self> {
        if cookie.is_empty() {
            return Err(log_err!(EINVAL, "a cookie is empty"));
        }
        let mut padded = [0; MAX_COOKIE];
        let used = padded.get_mut(..cookie.len()).ok_or(ENAMETOOLONG)?;
        used.copy_from_slice(cookie);
        let index = (device.id(), cookie.len(), padded);

        let bytes = AddrRange::new(umem.range().offset(), umem.range().size())?;
        let mut pages = LargeVec::new();
        if allowed.is_some() {
            pages.extend_from_slice(umem.pages(), GFP_KERNEL)?;
        }
        let reservation = RBTreeNodeReservation::new(GFP_KERNEL)?;
        with_tables(|tables| {
            match tables.by_cookie.entry(index) {
                Entry::Vacant(vacant) => {
                    let entry = CookieEntry {
                        pages,
                        bytes,
                        allowed: allowed.ok_or(ENOENT)?,
                        refs: 1,
                    };
                    vacant.insert(entry, reservation);
                }
                Entry::Occupied(occupied) => {
                    let entry = occupied.into_mut();
                    if entry.bytes != bytes || entry.pages[..] != *umem.pages() {
                        return Err(EEXIST);
                    }
                    if !entry.allowed.contains(wanted) {
                        return Err(EACCES);
                    }
                    entry.refs += 1;
                }
            }
            Ok(Self(index))
        })
    }
}

impl Drop for CookieRef {
    fn drop(&mut self) {
        with_tables(|tables| {
            let mut entry = tables.by_cookie.find_mut(&self.0)?;
            entry.get_mut().refs -= 1;
            (entry.get().refs == 0).then(|| entry.remove_node())
        });
    }
}
