// SPDX-License-Identifier: GPL-2.0

//! An element that is out of its pool.

use super::storage::{Elements, GRH_BYTES, MAD_BYTES};
use crate::{
    object::Node,
    pool::EntryGuard,
    sys::memory::LargeVec,
    verbs::{
        arrival::{Arrival, Framing},
        wr::{Sge, WorkCompletion},
    },
};
use core::ptr::NonNull;
use kernel::{
    prelude::*,
    sync::{
        barrier::{smp_mb, Full},
        Arc,
    },
};

/// The addressing and outcome of a send or receive, and a word for the element's owner.
///
/// All of it is zero in a fresh element.
// This is also `struct ibal_mad_info`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MadInfo {
    /// The owner's; ibal never looks at it.
    pub context: usize,
    /// How the last transfer ended: 0, or a negative errno.
    pub status: i32,
    /// The QP to send to, or that sent it.
    pub remote_qpn: u32,
    /// The Q_Key to send with.
    pub remote_qkey: u32,
    /// The LID to send to, or that sent it.
    pub remote_lid: u32,
    /// The bytes that the last receive took in, without the GRH.
    pub received: u16,
    /// The index of the partition key.
    pub pkey_index: u16,
    /// The service level.
    pub service_level: u8,
    /// The low bits of the local LID.
    pub path_bits: u8,
    /// Whether the last receive filled in the GRH.
    pub has_grh: bool,
}

/// The part of an element that only its holder reaches.
///
/// # Invariants
///
/// While the element is out, `large` has `size` bytes if `size` is above `MAD_BYTES`, and is
/// `None` otherwise. While it is idle, `large` and `next` are `None`, and `mark` is zero.
#[derive(Default)]
pub(super) struct Private {
    info: MadInfo,
    size: u32,
    mark: u32,
    /// Of the last receive. It means something only with `info.has_grh`.
    framing: Framing,
    large: Option<KBox<LargeVec<u8>>>,
    next: Option<Mad>,
}

/// A management datagram from a [`MadPool`](crate::MadPool), with room for its GRH.
///
/// It starts as 256 zero bytes. It holds its [`PoolKey`](crate::PoolKey), and stays readable and
/// writable if that is destroyed. Dropping it, in any context but NMI, returns it and every
/// element chained behind it.
// While the buffer is with a device, the element belongs to the transfer, out of safe code's reach.
#[repr(transparent)]
pub struct Mad(EntryGuard<Elements>);

impl Mad {
    /// The largest size of an element.
    pub const MAX_SIZE: usize = 16 << 20;

    #[inline]
    pub(super) fn fresh(mut held: EntryGuard<Elements>) -> Self {
        let (storage, private, _) = held.parts();
        private.info = MadInfo::default();
        private.size = MAD_BYTES as u32;
        // SAFETY: We hold the element, and have only just got it.
        unsafe { storage.wipe() };
        Self(held)
    }

    /// The GRH of the last receive. Over IPv4, its last 20 bytes are the IP header.
    #[inline]
    pub fn grh(&self) -> &[u8; GRH_BYTES] {
        // SAFETY: The buffer starts with it, and changes only through `&mut self`.
        unsafe { &*self.0.item().buffer().cast() }
    }

    pub(super) fn grh_mut(&mut self) -> &mut [u8; GRH_BYTES] {
        // SAFETY: The buffer starts with it, and the result borrows `self` exclusively.
        unsafe { &mut *self.0.item().buffer().cast() }
    }

    #[inline]
    fn small_ptr(&self) -> *mut [u8; MAD_BYTES] {
        self.0.item().buffer().wrapping_byte_add(GRH_BYTES).cast()
    }

    /// The MAD, as long as the element's size.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let private = self.0.private();
        if let Some(large) = &private.large {
            return large;
        }
        // SAFETY: It is in the buffer, which changes only through `&mut self`.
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
        // SAFETY: It is in the buffer, which the result borrows along with `self`.
        unsafe { core::slice::from_raw_parts_mut(small.cast(), size) }
    }

    /// Changes the size. The bytes that both sizes cover stay, and the others are zero.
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
            let mut small = [0; MAD_BYTES];
            small
                .iter_mut()
                .zip(kept)
                .for_each(|(to, from)| *to = *from);
            // SAFETY: It is in the buffer, and `self` is borrowed exclusively.
            unsafe { *self.small_ptr() = small };
        }
        let private = self.0.parts().1;
        // INVARIANT: `large` was made to match `size`, which `MAX_SIZE` keeps within 32 bits.
        (private.large, private.size) = (large, size as u32);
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

    /// The place for an element behind this one, which may be of any pool.
    #[inline]
    pub fn next_mut(&mut self) -> &mut Option<Mad> {
        &mut self.0.parts().1.next
    }

    /// Gives the buffer to the key's device, and returns the 256 bytes of the MAD.
    ///
    /// Fails with `ENODEV` once the key is going, or `EMSGSIZE` for a size above 256.
    ///
    /// # Safety
    ///
    /// The segment is posted only on a queue that stops before the key does, or as
    /// [`Mad::sge_for_ulp`] allows. Until that request has ended and [`Mad::complete`] was called,
    /// the bytes are not touched; until it has ended, the element is not dropped.
    #[inline]
    pub(crate) unsafe fn send_segment(&mut self) -> Result<Sge> {
        // SAFETY: The contracts are the same.
        unsafe { self.segment(GRH_BYTES as u32) }
    }

    /// As [`Mad::send_segment`], for the 296 bytes of the GRH and the MAD.
    ///
    /// # Safety
    ///
    /// As for [`Mad::send_segment`].
    #[inline]
    pub(crate) unsafe fn receive_segment(&mut self) -> Result<Sge> {
        // SAFETY: The contracts are the same.
        unsafe { self.segment(0) }
    }

    /// # Safety
    ///
    /// As for [`Mad::send_segment`].
    #[inline]
    unsafe fn segment(&mut self, offset: u32) -> Result<Sge> {
        let (storage, private, binding) = self.0.parts();
        if private.large.is_some() {
            return Err(EMSGSIZE);
        }
        // SAFETY: We hold the element, the binding is its shelf's, and the caller keeps off the bytes.
        unsafe { storage.lend(binding.as_ref().ok_or(ENODEV)?, offset) }
    }

    /// Calls `segment`, whose result may then be posted on any lent queue in the key's domain.
    ///
    /// Until [`Mad::complete`] or the drop, the key's teardown stops those queues.
    #[inline]
    pub(crate) fn sge_for_ulp(
        &mut self,
        segment: impl FnOnce(&mut Self) -> Result<Sge>,
    ) -> Result<Sge> {
        let was_out = self.is_sge_out();
        self.0.item().set_sge_out(true);
        // Pairs with the barrier in `PoolKeyInner::has_sge_out`: either the teardown sees the flag,
        // or `segment` sees that the key is going.
        smp_mb(Full);
        segment(self).inspect_err(|_| self.0.item().set_sge_out(was_out))
    }

    /// Whether [`Mad::sge_for_ulp`] has succeeded since the last [`Mad::complete`].
    #[inline]
    pub(crate) fn is_sge_out(&self) -> bool {
        self.0.item().is_sge_out()
    }

    /// Keeps the buffer mapped until [`Mad::complete`], even if that never comes.
    pub(super) fn pledge(&mut self) {
        self.0.item().set_pledged(true);
    }

    /// Takes the buffer back from the device, and records `completion` if there was one.
    pub(crate) fn complete(&mut self, completion: Option<&WorkCompletion>) -> Result {
        let (storage, private, binding) = self.0.parts();
        storage.set_pledged(false);
        storage.set_sge_out(false);
        if let Some(binding) = binding {
            // SAFETY: We hold the element, and the binding is its shelf's.
            unsafe { storage.reclaim(binding) };
        }
        let Some(completion) = completion else {
            return Ok(());
        };
        let (info, status) = (&mut private.info, completion.status());
        info.status = status.map_or_else(Error::to_errno, |()| 0);
        if let Some(arrival) = completion.arrival() {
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

    /// Where the last receive came from.
    pub(super) fn arrival(&self) -> Arrival {
        let Private { info, framing, .. } = self.0.private();
        Arrival {
            qpn: info.remote_qpn,
            lid: info.remote_lid,
            pkey_index: info.pkey_index,
            service_level: info.service_level,
            path_bits: info.path_bits,
            has_grh: info.has_grh,
            framing: *framing,
        }
    }

    /// Whether the element was got through the key with this node.
    pub(super) fn is_of(&mut self, key: &Arc<Node>) -> bool {
        let binding = self.0.parts().2.as_ref();
        binding.is_some_and(|binding| Arc::ptr_eq(&binding.node, key))
    }

    /// A word in which the C API tracks the element's state. A put clears it.
    #[inline]
    pub(crate) fn mark(&mut self) -> &mut u32 {
        &mut self.0.parts().1.mark
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut c_void {
        self.0.as_raw()
    }

    /// # Safety
    ///
    /// `raw` is from [`Mad::as_raw`]. The result takes the place of that element, so only one of
    /// them may be used at a time, and only one dropped.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: NonNull<c_void>) -> Self {
        // SAFETY: By this function's contract.
        Self(unsafe { EntryGuard::from_raw(raw) })
    }

    /// Whether it has neither a large buffer nor a chain to drop.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        let private = self.0.private();
        private.large.is_none() && private.next.is_none()
    }

    #[cold]
    #[inline(never)]
    fn shed(private: &mut Private) {
        private.large = None;
        // One at a time: a chain may be longer than the stack is deep.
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
            Self::shed(self.0.parts().1);
        }
        let (storage, private, _) = self.0.parts();
        storage.forget_transfer();
        private.mark = 0;
    }
}
