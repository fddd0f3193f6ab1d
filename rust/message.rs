// SPDX-License-Identifier: GPL-2.0

//! Message pools: buffers that stay DMA-mapped for one domain, so that posting one maps nothing.
//!
//! A [`MessagePool`] gives out [`Message`]s, which [`crate::wr`] posts. A message is mapped in both
//! directions from its allocation to its destruction, and is only synced for each work request.
//!
//! Nothing tracks where a message is posted. That is not needed, since only queues of the pool's
//! domain take it, and the pool is released in just two ways: after its last message is back, or
//! with its domain, whose queues have all stopped by then.

mod pool;

pub use pool::{MessagePool, MessagePoolBuilder};

use crate::{
    object::Node,
    pool::{EntryGuard, PoolOps},
    sys::{log_err, ReadOnce},
    verbs::{Buffer, Dma, DomainInner, Sge},
};
use core::ops::{Deref, DerefMut};
use kernel::{alloc::Flags, prelude::*, sync::Arc};

/// # Invariants
///
/// `buffer` is mapped at `address` for the domain at `domain`, until its pool destroys it. Only its
/// [`Message`] accesses the bytes.
pub(crate) struct MessageBuffer {
    buffer: Buffer,
    address: u64,
    dma: Dma,
    /// The pool keeps the domain allocated, so no other has this address.
    domain: usize,
    lkey: u32,
    needs_sync: bool,
    /// A work request names it. If that is still so when it is destroyed, its QP has leaked.
    posted: ReadOnce<bool>,
}

pub(crate) struct MessageOps {
    /// The pool's node.
    node: Arc<Node>,
    domain: Arc<DomainInner>,
    size: usize,
}

impl MessageOps {
    fn new_buffer(&self, flags: Flags) -> Result<MessageBuffer> {
        let (buffer, dma) = (Buffer::with_flags(self.size, flags)?, self.domain.dma());
        // SAFETY: The buffer is in the linear map. The pool unmaps it before freeing it, and before
        // the pool's release and so the adapter's.
        let (address, needs_sync) = unsafe { dma.map_persistent(buffer.start(), buffer.size()) }?;
        // INVARIANT: The mapping was just made.
        Ok(MessageBuffer {
            buffer,
            address,
            dma,
            domain: Arc::as_ptr(&self.domain).addr(),
            lkey: self.domain.dma_lkey(),
            needs_sync,
            posted: ReadOnce::new(false),
        })
    }
}

impl PoolOps for MessageOps {
    type Item = MessageBuffer;
    /// The message's length, which is at most its capacity.
    type Private = u32;
    type Class = ();

    const ALLOCS_ATOMICALLY: bool = true;

    fn alloc(&self, _class: &(), flags: Flags) -> impl PinInit<MessageBuffer, Error> {
        // Map only once the entry is allocated, because only `destroy` can undo that.
        pin_init::pin_init_scope(move || Ok(self.new_buffer(flags)))
    }

    fn destroy(&self, item: &MessageBuffer, _class: &()) {
        if !item.posted.get() {
            // SAFETY: The pool destroys an item once, and no work request names this one.
            unsafe { item.dma.unmap_persistent(item.address, item.buffer.size()) };
        }
    }

    fn drained(&self, _class: Option<&()>) {
        self.node.destroy_async();
    }
}

/// A buffer from a [`MessagePool`], for sends and receives on the queues of that pool's domain.
///
/// It starts empty, so that no earlier holder's bytes are sent by mistake. Dropping it, in any context
/// but NMI, puts it back. It stays readable and writable after its device has gone.
///
/// # Examples
///
/// Build a message, in two ways:
///
/// ```
/// # let domain = &rig.domain;
/// let mut message = MessagePool::builder(domain, 64).build()?.get()?;
/// message.extend_from_slice(b"op")?;
/// message.set_len(4)?;
/// message[3] = 7;
/// assert_eq!(&*message, b"op\0\x07");
/// assert_eq!(message.set_len(65), Err(EMSGSIZE));
/// ```
pub struct Message(EntryGuard<MessageOps>);

impl Message {
    #[inline]
    fn new(mut entry: EntryGuard<MessageOps>) -> Self {
        *entry.parts().1 = 0;
        Self(entry)
    }

    /// The most bytes that it can hold, which is also what a receive accepts.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.item().buffer.size() as usize
    }

    /// Shortens the message, or lengthens it with zeros. Fails with `EMSGSIZE` past the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result {
        match len.checked_sub(self.size() as usize) {
            Some(more) => self.grow(more)?.fill(0),
            None => *self.0.parts().1 = len as u32,
        }
        Ok(())
    }

    /// Appends `bytes`. Fails with `EMSGSIZE` past the capacity, and then changes nothing.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result {
        self.grow(bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    /// Appends `more` stale bytes, for the caller to overwrite.
    #[inline]
    fn grow(&mut self, more: usize) -> Result<&mut [u8]> {
        let old = self.size() as usize;
        if more > self.capacity().wrapping_sub(old) {
            return Err(EMSGSIZE);
        }
        *self.0.parts().1 = old.wrapping_add(more) as u32;
        // SAFETY: The range is within the buffer, and `self` is borrowed exclusively.
        Ok(unsafe { core::slice::from_raw_parts_mut(self.start().add(old), more) })
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        self.0.item().buffer.start()
    }

    /// The length. Unlike `len`, it creates no reference to the bytes.
    #[inline]
    pub(crate) fn size(&self) -> u32 {
        *self.0.private()
    }

    /// The SGE for the first `len` bytes.
    #[inline]
    pub(crate) fn sge(&self, len: u32) -> Sge {
        let MessageBuffer { address, lkey, .. } = *self.0.item();
        Sge { address, len, lkey }
    }

    /// The SGE for a work request with inline data, which has a CPU address.
    #[inline]
    pub(crate) fn inline_sge(&self) -> Sge {
        Sge {
            address: self.start().expose_provenance() as u64,
            ..self.sge(self.size())
        }
    }

    /// Gives the first `len` bytes to the device. Fails with `EINVAL` for another domain.
    ///
    /// # Safety
    ///
    /// `len` must be within the capacity. Until [`Message::take_from_device`], a queue or SRQ of
    /// `domain` must not have stopped, and the bytes must not be accessed.
    #[inline]
    pub(crate) unsafe fn give_to_device(&self, domain: &DomainInner, len: u32) -> Result {
        let item = self.0.item();
        if item.domain != core::ptr::from_ref(domain).addr() {
            return Err(log_err!(EINVAL, "a message is of another domain"));
        }
        if item.needs_sync && len != 0 {
            // SAFETY: The pool is not released, since this message is out and a queue of its domain
            // has not stopped. So the buffer is mapped.
            unsafe { item.dma.sync_for_device(item.address, len) };
        }
        item.posted.set(true);
        Ok(())
    }

    /// Takes the bytes back. If the device has `written` some, that is the new length.
    ///
    /// # Safety
    ///
    /// Must pair with a successful [`Message::give_to_device`] of at least that many bytes. No work
    /// request may name the message any more.
    #[inline]
    pub(crate) unsafe fn take_from_device(&mut self, written: Option<u32>) {
        let (item, len, ()) = self.0.parts();
        item.posted.set(false);
        let Some(written) = written else { return };
        *len = written;
        if item.needs_sync && written != 0 {
            // SAFETY: The buffer is still mapped, and `self` is borrowed exclusively.
            unsafe { item.dma.sync_for_cpu(item.address, written) };
        }
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: The buffer has that many initialised bytes, and `self` is borrowed.
        unsafe { core::slice::from_raw_parts(self.start(), self.size() as usize) }
    }
}

impl DerefMut for Message {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: The buffer has that many initialised bytes, and `self` is borrowed exclusively.
        unsafe { core::slice::from_raw_parts_mut(self.start(), self.size() as usize) }
    }
}
