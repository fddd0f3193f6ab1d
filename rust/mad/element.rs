// SPDX-License-Identifier: GPL-2.0

//! [`Mad`], the owner of one element of a MAD pool.
//!
//! An element is a [`MadBuffer`](buffer::MadBuffer), which has the DMA-mapped bytes, and a
//! [`MadPrivate`], which only the owner can reach. [`Mad::sge`] gives the bytes to the device, and
//! [`Mad::complete`] takes them back. In between, safe code has no access to the `Mad`.
//!
//! A get ends in [`Mad::new`], and a put starts in the drop. Both are hot paths.

mod buffer;

pub(super) use buffer::{KeyMapping, MadPoolOps};

use super::zero_padded;
use crate::{
    object::Node,
    pool::EntryGuard,
    sys::LargeVec,
    verbs::{RoceInfo, Sge, UdSource, WorkCompletion, GRH_BYTES, MAD_BYTES},
};
use core::ptr::NonNull;
use kernel::{
    prelude::*,
    sync::{
        barrier::{smp_mb, Full},
        Arc,
    },
};

/// The addressing and status of a send or receive, and a context for the element's owner.
///
/// A get zeroes all of it.
// This is also `struct ibal_mad_info`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MadInfo {
    /// For the owner's use; ibal never reads it.
    pub context: usize,
    /// The status of the last send or receive: 0, or a negative errno.
    pub status: i32,
    /// The QP to send to, or that sent it.
    pub remote_qpn: u32,
    /// The Q_Key to send with.
    pub remote_qkey: u32,
    /// The LID to send to, or that sent it.
    pub remote_lid: u32,
    /// The length of the last receive in bytes, without the GRH.
    pub received: u16,
    /// The P_Key index.
    pub pkey_index: u16,
    /// The service level.
    pub service_level: u8,
    /// The low bits of the local LID.
    pub path_bits: u8,
    /// Whether the last receive filled in the GRH.
    pub has_grh: bool,
}

/// The SGE that a work request needs. The value is its offset in the buffer.
#[derive(Clone, Copy)]
pub(crate) enum SgeKind {
    /// The 296 bytes of the GRH and the MAD.
    Recv = 0,
    /// The 256 bytes of the MAD.
    Send = GRH_BYTES as isize,
}

/// The part of an element that only its owner can reach.
///
/// # Invariants
///
/// While the element is out, `large` has `size` bytes if `size` is above `MAD_BYTES`, and is
/// `None` otherwise. While it is free, `large` and `next` are `None`, and `magic` is zero.
#[derive(Default)]
pub(crate) struct MadPrivate {
    info: MadInfo,
    size: u32,
    magic: u32,
    /// From the last receive. Valid only with `info.has_grh`.
    framing: RoceInfo,
    /// Holds the MAD if it is too large for the buffer. It is not mapped.
    large: Option<KBox<LargeVec<u8>>>,
    next: Option<Mad>,
}

/// A management datagram from a [`MadPool`](crate::MadPool), with room for its GRH.
///
/// It starts as 256 zero bytes. It holds its [`PoolKey`](crate::PoolKey), and stays readable and
/// writable if that is destroyed. Dropping it, in any context but NMI, returns it and every
/// element chained behind it.
///
/// # Examples
///
/// Get an element through the pool key `key`, and enlarge it for an RMPP transfer:
///
/// ```
/// # let key = rig.pool_key()?;
/// let mut mad = key.get()?;
/// assert_eq!(mad.bytes(), [0; 256]);
/// MadHeader::of_mut(mad.bytes_mut())?.set_attribute_id(0x10);
///
/// mad.resize(1000)?;
/// mad.bytes_mut()[40..].fill(0x5a);
/// assert_eq!(mad.bytes().len(), 1000);
/// assert_eq!(MadHeader::of(mad.bytes())?.attribute_id(), 0x10);
/// ```
#[repr(transparent)]
pub struct Mad(EntryGuard<MadPoolOps>);

impl Mad {
    /// The largest size of an element.
    pub const MAX_SIZE: usize = 16 << 20;

    /// Resets an entry that a get has just returned.
    #[inline]
    pub(super) fn new(mut entry: EntryGuard<MadPoolOps>) -> Self {
        let (buffer, private, _) = entry.parts();
        private.info = MadInfo::default();
        private.size = MAD_BYTES as u32;
        // SAFETY: `entry` owns the element, and no `Mad` exists yet to borrow its bytes from.
        unsafe { buffer.clear() };
        Self(entry)
    }

    /// The GRH of the last receive. Over IPv4, its last 20 bytes are the IP header.
    #[inline]
    pub fn grh(&self) -> &[u8; GRH_BYTES] {
        // SAFETY: The buffer starts with the GRH, and is written only through `&mut self`.
        unsafe { &*self.0.item().as_ptr().cast() }
    }

    pub(super) fn grh_mut(&mut self) -> &mut [u8; GRH_BYTES] {
        // SAFETY: The buffer starts with the GRH, and the result borrows `self` exclusively.
        unsafe { &mut *self.0.item().as_ptr().cast() }
    }

    #[inline]
    fn small_ptr(&self) -> *mut [u8; MAD_BYTES] {
        self.0.item().as_ptr().wrapping_byte_add(GRH_BYTES).cast()
    }

    /// The MAD, as long as the element's size.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let private = self.0.private();
        if let Some(large) = &private.large {
            return large;
        }
        // SAFETY: The buffer has `MAD_BYTES` there, which are written only through `&mut self`.
        let small = unsafe { &*self.small_ptr() };
        small.get(..private.size as usize).unwrap_or(small)
    }

    /// The MAD, as long as the element's size.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let small = self.small_ptr();
        let private = self.0.parts().1;
        if let Some(large) = &mut private.large {
            return large;
        }
        let size = (private.size as usize).min(MAD_BYTES);
        // SAFETY: The buffer has `MAD_BYTES` at `small`, and the result borrows `self` exclusively.
        unsafe { core::slice::from_raw_parts_mut(small.cast(), size) }
    }

    /// Changes the size. Bytes up to the smaller size are kept, and any others are zero.
    ///
    /// Sleeps if `size` is above 256. Fails, with nothing changed, with `EINVAL` for 0, `EMSGSIZE`
    /// above [`Mad::MAX_SIZE`], or `ENOMEM`.
    pub fn resize(&mut self, size: usize) -> Result {
        if size == 0 {
            return Err(EINVAL);
        }
        if size > Self::MAX_SIZE {
            return Err(EMSGSIZE);
        }
        let old = self.bytes();
        let kept = old.get(..size).unwrap_or(old);
        let mut large = None;
        if size > MAD_BYTES {
            let mut bytes = LargeVec::with_capacity(size, GFP_KERNEL)?;
            bytes.extend_from_slice(kept, GFP_KERNEL)?;
            bytes.resize(size, 0, GFP_KERNEL)?;
            large = Some(KBox::new(bytes, GFP_KERNEL)?);
        } else {
            // A send always takes 256 bytes, so those past the size are zeroed too.
            let small = zero_padded(kept);
            // SAFETY: The buffer has `MAD_BYTES` there, and `self` is borrowed exclusively.
            unsafe { *self.small_ptr() = small };
        }
        let private = self.0.parts().1;
        // INVARIANT: `large` was made to match `size`, which `MAX_SIZE` keeps within 32 bits.
        private.large = large;
        private.size = size as u32;
        Ok(())
    }

    /// The addressing, status and context.
    #[inline]
    pub fn info(&self) -> &MadInfo {
        &self.0.private().info
    }

    /// The addressing, status and context.
    #[inline]
    pub fn info_mut(&mut self) -> &mut MadInfo {
        &mut self.0.parts().1.info
    }

    /// The element chained behind this one.
    #[inline]
    pub fn next(&self) -> Option<&Mad> {
        self.0.private().next.as_ref()
    }

    /// The link to the next element in the chain, which may be of any pool.
    #[inline]
    pub fn next_mut(&mut self) -> &mut Option<Mad> {
        &mut self.0.parts().1.next
    }

    /// Gives the buffer to the key's device, and returns the SGE to post.
    ///
    /// Fails with `ENODEV` once the key's teardown has begun, or `EMSGSIZE` for a size above 256.
    ///
    /// # Safety
    ///
    /// The SGE must be posted only on a queue that stops before the key is released. The element
    /// must not be dropped until that work request has ended, nor its bytes accessed until
    /// [`Mad::complete`] has been called after that.
    #[inline]
    pub(super) unsafe fn sge(&mut self, kind: SgeKind) -> Result<Sge> {
        let (buffer, private, binding) = self.0.parts();
        if private.large.is_some() {
            return Err(EMSGSIZE);
        }
        // SAFETY: `self` owns the element, and `binding` is that of its free list. The caller does
        // not access the bytes until `complete`.
        unsafe { buffer.give_to_device(binding.as_ref().ok_or(ENODEV)?, kind as u32) }
    }

    /// Like [`Mad::sge`], for an SGE that the ULP posts itself.
    ///
    /// Until [`Mad::complete`] or the drop, the key's teardown stops the lent queues of its domain.
    ///
    /// # Safety
    ///
    /// The SGE must be posted only on such a queue. The element and its bytes must be left alone as
    /// [`Mad::sge`] requires.
    #[inline]
    pub(crate) unsafe fn sge_for_ulp(&mut self, kind: SgeKind) -> Result<Sge> {
        let was_out = self.is_sge_out();
        self.0.item().set_sge_out(true);
        // Pairs with the barrier in `PoolKeyInner::has_sge_out`: either the teardown sees the flag,
        // or `sge` sees that the teardown has begun.
        smp_mb(Full);
        // SAFETY: With the flag set, the key stops every lent queue of its domain before it is
        // released. The caller posts on one of those, and leaves the element alone meanwhile.
        unsafe { self.sge(kind) }.inspect_err(|_| self.0.item().set_sge_out(was_out))
    }

    /// Returns whether [`Mad::sge_for_ulp`] has succeeded since the last [`Mad::complete`].
    #[inline]
    pub(crate) fn is_sge_out(&self) -> bool {
        self.0.item().is_sge_out()
    }

    /// Keeps the buffer mapped until [`Mad::complete`], even if that never comes.
    pub(super) fn mark_posted(&mut self) {
        self.0.item().set_posted(true);
    }

    /// Takes the buffer back from the device, and records `completion` if there was one.
    pub(crate) fn complete(&mut self, completion: Option<&WorkCompletion>) -> Result {
        let (buffer, private, binding) = self.0.parts();
        buffer.set_posted(false);
        buffer.set_sge_out(false);
        if let Some(binding) = binding {
            // SAFETY: `self` owns the element, and `binding` is that of its free list.
            unsafe { buffer.take_from_device(binding) };
        }
        let Some(completion) = completion else {
            return Ok(());
        };
        let (info, status) = (&mut private.info, completion.status());
        info.status = status.map_or_else(Error::to_errno, |()| 0);
        if let Some(arrival) = completion.ud_source() {
            let received = (completion.byte_len() as usize).saturating_sub(GRH_BYTES);
            info.received = received.min(MAD_BYTES) as u16;
            info.remote_qpn = arrival.qpn;
            info.remote_lid = arrival.lid;
            info.pkey_index = arrival.pkey_index;
            info.service_level = arrival.service_level;
            info.path_bits = arrival.path_bits;
            info.has_grh = arrival.has_grh;
            private.framing = arrival.framing;
        }
        status
    }

    /// Returns the source of the last receive.
    pub(super) fn ud_source(&self) -> UdSource {
        let MadPrivate { info, framing, .. } = self.0.private();
        UdSource {
            qpn: info.remote_qpn,
            lid: info.remote_lid,
            pkey_index: info.pkey_index,
            service_level: info.service_level,
            path_bits: info.path_bits,
            has_grh: info.has_grh,
            framing: *framing,
        }
    }

    /// Returns whether the element came from the key whose node is `key`.
    pub(super) fn belongs_to(&mut self, key: &Arc<Node>) -> bool {
        let binding = self.0.parts().2.as_ref();
        binding.is_some_and(|binding| Arc::ptr_eq(&binding.node, key))
    }

    /// The word in which the C API tracks who owns the element. A put clears it.
    #[inline]
    pub(crate) fn magic(&mut self) -> &mut u32 {
        &mut self.0.parts().1.magic
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut c_void {
        self.0.as_raw()
    }

    /// # Safety
    ///
    /// `raw` must come from [`Mad::as_raw`]. The result aliases that `Mad`, so only one of the two
    /// may be used at a time, and only one dropped.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: NonNull<c_void>) -> Self {
        // SAFETY: `as_raw` returns what `EntryGuard::into_raw` does, and the caller uses the result
        // as the element's only owner.
        Self(unsafe { EntryGuard::from_raw(raw) })
    }

    /// Returns whether it has neither a large buffer nor a chain to drop.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        let private = self.0.private();
        private.large.is_none() && private.next.is_none()
    }

    #[cold]
    #[inline(never)]
    fn drop_slow(private: &mut MadPrivate) {
        private.large = None;
        // Iterate: a recursive drop of a long chain would overflow the stack.
        let mut rest = private.next.take();
        while let Some(mut element) = rest {
            rest = element.next_mut().take();
        }
    }
}

impl Drop for Mad {
    #[inline]
    fn drop(&mut self) {
        if !self.is_plain() {
            Self::drop_slow(self.0.parts().1);
        }
        let (buffer, private, _) = self.0.parts();
        buffer.clear_io_flags();
        private.magic = 0;
    }
}
