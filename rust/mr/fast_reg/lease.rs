// SPDX-License-Identifier: GPL-2.0

//! What the holder of one MR can do with it. Both languages' calls are made of these steps.

use super::{
    options::{is_remote, Rights},
    state::{IDLE, MAPPED, REGISTERING, SEIZED},
    stock::{Class, Commons, Mr, MrStock},
};
use crate::{
    mr::cursor::{Cursor, MAX_LEN},
    object::Resource,
    pool::Held,
    sys::log::explain,
    verbs::{
        mr::{Keys, PageList},
        queue::QueueInner,
        wr::{Segment, SendWr},
    },
};
use kernel::{prelude::*, sync::atomic::Relaxed};

/// The part of an MR that only its holder sees.
#[derive(Default)]
pub(crate) struct Registration {
    /// The rest of the set that the MR is in.
    pub(super) next: Option<Lease>,
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) keys: Keys,
    /// `ib_access_flags`.
    access: u32,
    /// Counts the MR's mappings.
    serial: u32,
    /// The key of an earlier registration, which the device holds until the next one.
    deferred: Option<u32>,
}

/// An MR that is out. It must be idle, and not destroyed, when it is dropped.
#[repr(transparent)]
pub(crate) struct Lease(pub(crate) Held<MrStock>);

impl Lease {
    #[inline]
    fn mr(&self) -> &Mr {
        self.0.item()
    }

    #[inline]
    pub(super) fn commons(&self) -> &Commons {
        &self.0.shelf().label().commons
    }

    #[inline]
    pub(crate) fn registration(&self) -> &Registration {
        self.0.private()
    }

    #[inline]
    pub(super) fn next_mut(&mut self) -> &mut Option<Lease> {
        &mut self.0.parts().1.next
    }

    /// Covers as much from the front of `cursor` as an idle MR can, under a fresh key and address.
    ///
    /// # Safety
    ///
    /// The memory stays allocated, and no reference to it is made, until the MR is unmapped or
    /// destroyed without an error.
    pub(super) unsafe fn map(&mut self, cursor: &mut Cursor<'_>, rights: Rights) -> Result {
        let (mr, new, class) = self.0.parts();
        let claim = mr.state.claim(IDLE).map_err(|seen| match seen.is(SEIZED) {
            true => ENODEV,
            false => EINVAL,
        })?;
        // SAFETY: We have the claim.
        let pages = unsafe { &mut *mr.pages.get() };
        // SAFETY: The MR is idle and claimed, and the caller vouches for the memory.
        let (len, offset) = match unsafe { load(mr, pages, class, cursor, rights) } {
            Ok(loaded) => loaded,
            Err(error) => {
                pages.clear();
                claim.end(IDLE);
                return Err(error);
            }
        };

        new.serial = new.serial.wrapping_add(1);
        let key_for = |serial: u32| serial.wrapping_add(mr.seed) as u8;
        // Cancelled mappings can bring the key round to the one that the device holds.
        if new.deferred.map(|key| key as u8) == Some(key_for(new.serial)) {
            new.serial = new.serial.wrapping_add(1);
        }
        // Keys repeat after 256 mappings, but the address only after 2^32.
        new.address = (u64::from(new.serial.wrapping_add(mr.seed)) << 32) | u64::from(offset);
        // SAFETY: The MR is idle and claimed.
        new.keys = unsafe { mr.raw.aim(new.address, key_for(new.serial)) };
        (new.len, new.access) = (len, rights.flags);
        claim.end(MAPPED);
        Ok(())
    }

    /// Undoes [`Lease::map`]. Fails with `EINVAL` unless the MR is mapped and not bound.
    #[inline]
    pub(super) fn cancel(&self) -> Result {
        self.mr().unmap(MAPPED, self.commons())
    }

    /// Lets `queue` have the requests of a mapped MR. Fails with `EINVAL` or `ENODEV`.
    #[inline]
    pub(super) fn bind(&self, queue: &QueueInner) -> Result {
        if !self.commons().serves(queue) {
            return Err(explain(EINVAL, fmt!("an MR's queue is of another domain")));
        }
        let mr = self.mr();
        if !mr.state.peek().is(MAPPED) {
            return Err(EINVAL);
        }
        mr.queue.store(queue.node().id(), Relaxed);
        let bound = mr.state.advance(MAPPED, REGISTERING);
        bound.map(drop).map_err(|_| ENODEV)
    }

    /// Undoes [`Lease::bind`], if none of the MR's requests was posted.
    pub(super) fn unbind(&self) {
        let _ = self.mr().state.retreat(REGISTERING, MAPPED);
    }

    /// How many requests registering takes.
    #[inline]
    pub(super) fn registration_requests(&self) -> u32 {
        1 + u32::from(self.registration().deferred.is_some())
    }

    /// The request that has to come before the registration, if an invalidation was deferred.
    #[inline]
    pub(super) fn overdue_invalidation(&self) -> Option<SendWr> {
        self.registration().deferred.map(SendWr::invalidate)
    }

    #[inline]
    pub(super) fn register(&self) -> SendWr {
        let Registration { keys, access, .. } = *self.registration();
        self.mr().raw.register(keys, access)
    }

    #[inline]
    pub(super) fn is_remote(&self) -> bool {
        is_remote(self.registration().access)
    }

    #[inline]
    pub(super) fn segment(&self) -> Segment {
        let now = self.registration();
        Segment {
            address: now.address,
            len: now.len,
            lkey: now.keys.lkey,
        }
    }

    /// Makes a bound MR idle. If its key is `still_valid`, the next registration invalidates it.
    ///
    /// # Safety
    ///
    /// All requests that name the MR have succeeded, and no peer can use its key.
    #[inline]
    pub(super) unsafe fn settle(&mut self, still_valid: bool) -> Result {
        let (mr, now, class) = self.0.parts();
        mr.unmap(REGISTERING, &class.commons)?;
        now.deferred = still_valid.then_some(now.keys.rkey);
        Ok(())
    }

    /// Destroys the MR, whose state is not known, and has it replaced. Sleeps.
    ///
    /// Fails with `EIO` if its memory must never be used again.
    ///
    /// # Safety
    ///
    /// No work request that names the MR can still run.
    pub(super) unsafe fn scrap(self) -> Result {
        // SAFETY: We hold the MR, and the caller vouches for the queue.
        let destroyed = unsafe { self.mr().destroy(self.commons()) };
        self.0.discard();
        destroyed
    }
}

/// Fills `pages` from `cursor`, DMA-maps them and gives them to `mr`. Returns their length, and
/// the offset of the first byte in its page. After an error, `pages` is to be cleared.
///
/// # Safety
///
/// As for [`Lease::map`], and the MR is idle and claimed.
#[inline]
unsafe fn load(
    mr: &Mr,
    pages: &mut PageList,
    class: &Class,
    cursor: &mut Cursor<'_>,
    rights: Rights,
) -> Result<(u32, u32)> {
    let start = cursor.clone();
    let mut limit = MAX_LEN;
    loop {
        // SAFETY: A cursor's fragments have pages, and these are no longer than `MAX_LEN`.
        let piece = cursor.take(class.shape, limit, |fragment| unsafe {
            pages.push(fragment)
        })?;
        // SAFETY: The domain outlasts the MR, whose destruction clears the list, and the caller
        // vouches for the memory.
        unsafe { pages.map(rights.direction) }?;
        // SAFETY: The MR is claimed, so not destroyed, and no request names an idle one.
        let (loaded, offset) = unsafe { mr.raw.load(pages, class.shape.page_size) }?;
        if loaded == u64::from(piece.len) {
            return Ok((piece.len, offset));
        }
        // Bounce buffers can add gaps. Bytes that the MR does not cover must not stay mapped,
        // since the unmapping would overwrite them.
        let shorter = u32::try_from(loaded).ok();
        limit = shorter
            .filter(|len| (1..piece.len).contains(len))
            .ok_or(EIO)?;
        pages.clear();
        *cursor = start.clone();
    }
}
