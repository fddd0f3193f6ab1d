// SPDX-License-Identifier: GPL-2.0

//! An element's buffer and its DMA mapping, and the [`PoolOps`] of a MAD pool.
//!
//! A buffer is mapped in both directions when it joins a key's free list, and unmapped when it
//! leaves. For each work request, [`MadBuffer::give_to_device`] and [`MadBuffer::take_from_device`]
//! only sync it, and on a coherent device not even that.

use super::MadPrivate;
use crate::{
    object::Node,
    pool::{entry_bytes, Compatibility, PoolOps, ENTRY_OVERHEAD},
    sys::ReadOnce,
    verbs::{Dma, Sge, GRH_BYTES, MAD_BYTES},
};
use kernel::{
    alloc::Flags,
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
    types::Opaque,
};

const BUFFER_BYTES: usize = GRH_BYTES + MAD_BYTES;
const MAPPED_BYTES: u32 = BUFFER_BYTES as u32;

/// An element is one allocation of this size, which `kmalloc` aligns naturally.
const ELEMENT_BYTES: usize = 512;
/// The buffer is at its end, and shares no cache line with the rest, even one of 128 bytes.
const TAIL_BYTES: usize = BUFFER_BYTES.next_multiple_of(128);
const PAD_BYTES: usize =
    ELEMENT_BYTES - ENTRY_OVERHEAD - size_of::<MadPrivate>() - size_of::<DmaState>() - TAIL_BYTES;

static_assert!(entry_bytes::<MadPoolOps>() == ELEMENT_BYTES);

/// The device and lkey that the elements of one pool key are bound to: the class of its free list.
///
/// # Invariants
///
/// The adapter of `dma` is not released before the key's free list is.
#[pin_data]
pub(crate) struct KeyMapping {
    /// The key's node.
    pub(crate) node: Arc<Node>,
    lkey: u32,
    dma: Dma,
    /// Serialises a sync by an element's owner with an unmap by the key's teardown.
    #[pin]
    syncing: SpinLockIrq<()>,
}

impl KeyMapping {
    /// # Safety
    ///
    /// The result must be the class only of a free list that is released before `dma`'s adapter.
    pub(crate) unsafe fn new(node: Arc<Node>, dma: Dma, lkey: u32) -> Result<Arc<Self>> {
        let binding = pin_init!(Self {
            node,
            lkey,
            dma,
            syncing <- new_spinlock_irq!((), "ibal::PoolKey::syncing"),
        });
        Arc::pin_init(binding, GFP_KERNEL)
    }
}

/// The flags of one work request. A put clears both with a single store.
#[repr(C, align(2))]
struct IoFlags {
    /// The device may have written bytes that the CPU cannot see yet.
    awaits_sync: ReadOnce<bool>,
    /// The ULP has the buffer's SGE, and may have posted it on any of its lent queues.
    sge_out: ReadOnce<bool>,
}

/// `address` and `needs_sync` change only while the element is new or free.
struct DmaState {
    address: Opaque<u64>,
    needs_sync: ReadOnce<bool>,
    mapped: ReadOnce<bool>,
    io: IoFlags,
    /// It is posted on an endpoint's QP. If still set after that has stopped, the element leaked.
    posted: ReadOnce<bool>,
}

/// The part of an element that the pool can reach even while the element is out.
///
/// # Invariants
///
/// While `state.mapped` is set, the buffer is mapped at `state.address` for the [`KeyMapping`] of
/// the element's free list. `state.io.awaits_sync` is set only while `state.mapped` is.
#[repr(C)]
pub(crate) struct MadBuffer {
    state: DmaState,
    _pad: [u8; PAD_BYTES],
    tail: Opaque<[u64; TAIL_BYTES / 8]>,
}

// SAFETY: `address` is written only while the pool has the element to itself. The bytes are
// accessed only by the element's owner, or by a sync while the owner has given them to the device.
unsafe impl Sync for MadBuffer {}

// SAFETY: Every field consists of integers and `bool`s, for which zero is a valid value.
unsafe impl Zeroable for MadBuffer {}

impl MadBuffer {
    /// Returns a pointer to the GRH, which the MAD follows.
    #[inline]
    pub(super) fn as_ptr(&self) -> *mut [u8; BUFFER_BYTES] {
        self.tail.get().cast()
    }

    /// Zeroes the GRH and the MAD.
    ///
    /// # Safety
    ///
    /// The caller must own the element, and no reference to its bytes may exist.
    #[inline]
    pub(super) unsafe fn clear(&self) {
        let words = self.tail.get().cast::<u64>();
        // Plain stores would become a call to `memset`, which is slower.
        for index in 0..BUFFER_BYTES / 8 {
            // SAFETY: `index` is within `tail`, to which the caller has exclusive access.
            unsafe { words.add(index).write_volatile(0) };
        }
    }

    #[inline]
    fn address(&self) -> u64 {
        // SAFETY: Only `map` writes it, and nothing else can reach the element then.
        unsafe { *self.state.address.get() }
    }

    /// Maps the buffer for `binding`, if there is one.
    ///
    /// # Safety
    ///
    /// The element must be pinned, unmapped, new or free, and about to join the free list of
    /// `binding`.
    unsafe fn map(&self, binding: Option<&KeyMapping>) -> Result {
        let Some(binding) = binding else {
            return Ok(());
        };
        // SAFETY: The buffer is pinned in `kmalloc` memory. The pool unmaps it, through `destroy`
        // or `convert`, before freeing it and before the free list's release, and so the adapter's.
        let mapping = unsafe {
            binding
                .dma
                .map_persistent(self.as_ptr().cast(), MAPPED_BYTES)
        };
        let (address, needs_sync) = mapping?;
        // SAFETY: The element is new or free, so nothing else can reach it.
        unsafe { *self.state.address.get() = address };
        self.state.needs_sync.set(needs_sync);
        self.state.mapped.set(true);
        Ok(())
    }

    /// # Safety
    ///
    /// `binding` must be that of the element's free list, and no work request may use the element.
    unsafe fn unmap(&self, binding: &KeyMapping) {
        let _guard = binding.syncing.lock();
        // SAFETY: `binding` is that of the element's free list, and its lock is held.
        unsafe { self.sync_for_cpu(binding) };
        if self.state.mapped.get() {
            self.state.mapped.set(false);
            // SAFETY: `mapped` was set, so this is a mapping of `binding`. No work request uses it.
            unsafe { binding.dma.unmap_persistent(self.address(), MAPPED_BYTES) };
        }
    }

    /// # Safety
    ///
    /// `binding` must be that of the element's free list, and `binding.syncing` must be held.
    unsafe fn sync_for_cpu(&self, binding: &KeyMapping) {
        if self.state.io.awaits_sync.get() {
            self.state.io.awaits_sync.set(false);
            // SAFETY: `awaits_sync` is set only while the buffer is mapped and given to the device,
            // when no reference to its bytes exists.
            unsafe { binding.dma.sync_for_cpu(self.address(), MAPPED_BYTES) };
        }
    }

    /// Gives the buffer to the device, and returns an SGE for its bytes from `offset` on.
    ///
    /// # Safety
    ///
    /// The caller must own the element, and `binding` must be that of its free list. No reference
    /// to the bytes may exist until [`MadBuffer::take_from_device`] or the element's put.
    #[inline]
    pub(super) unsafe fn give_to_device(&self, binding: &KeyMapping, offset: u32) -> Result<Sge> {
        if !binding.node.is_live() {
            return Err(ENODEV);
        }
        if self.state.needs_sync.get() {
            let _guard = binding.syncing.lock();
            if !self.state.mapped.get() {
                return Err(ENODEV);
            }
            // Sync all of it, so that no earlier user's bytes can come back from a bounce buffer.
            // SAFETY: `mapped` is set, so this is a mapping of `binding`. The lock keeps it.
            unsafe { binding.dma.sync_for_device(self.address(), MAPPED_BYTES) };
            self.state.io.awaits_sync.set(true);
        }
        Ok(Sge {
            address: self.address().wrapping_add(offset.into()),
            len: MAPPED_BYTES.saturating_sub(offset),
            lkey: binding.lkey,
        })
    }

    /// Takes the buffer back from the device.
    ///
    /// # Safety
    ///
    /// The caller must own the element, and `binding` must be that of its free list.
    #[inline]
    pub(super) unsafe fn take_from_device(&self, binding: &KeyMapping) {
        if self.state.needs_sync.get() {
            let _guard = binding.syncing.lock();
            // SAFETY: `binding` is that of the element's free list, and its lock is held.
            unsafe { self.sync_for_cpu(binding) };
        }
    }

    #[inline]
    pub(crate) fn is_sge_out(&self) -> bool {
        self.state.io.sge_out.get()
    }

    #[inline]
    pub(super) fn set_sge_out(&self, out: bool) {
        self.state.io.sge_out.set(out);
    }

    pub(super) fn set_posted(&self, posted: bool) {
        self.state.posted.set(posted);
    }

    /// Called on a put, so that no later sync copies what the device wrote to the next owner.
    #[inline]
    pub(super) fn clear_io_flags(&self) {
        let flags = core::ptr::from_ref(&self.state.io).cast::<u16>();
        // SAFETY: `IoFlags` is two aligned bytes, both in cells that have only volatile accesses,
        // and zero is `false` in each.
        unsafe { flags.cast_mut().write_volatile(0) };
    }
}

/// Creates, maps and unmaps a pool's elements. The free list of class `None` has the unmapped ones.
pub(crate) struct MadPoolOps;

impl PoolOps for MadPoolOps {
    type Item = MadBuffer;
    type Private = MadPrivate;
    type Class = Option<Arc<KeyMapping>>;

    const ALLOCS_ATOMICALLY: bool = true;

    fn alloc(&self, class: &Self::Class, _flags: Flags) -> impl PinInit<MadBuffer, Error> {
        let buffer = try_init!(MadBuffer {
            ..Zeroable::init_zeroed()
        });
        // SAFETY: The element is pinned, new and unmapped, and is for the free list of `class`.
        buffer.pin_chain(move |buffer| unsafe { buffer.map(class.as_deref()) })
    }

    fn destroy(&self, buffer: &MadBuffer, class: &Self::Class) {
        if let Some(binding) = class.as_ref().filter(|_| !buffer.state.posted.get()) {
            // SAFETY: `class` is that of the element's free list. The element is free, or its key
            // has stopped every queue on which it may be posted.
            unsafe { buffer.unmap(binding) };
        }
    }

    fn compatibility(&self, _from: &Self::Class, _to: &Self::Class) -> Compatibility {
        Compatibility::Convert
    }

    fn convert(&self, buffer: &MadBuffer, from: &Self::Class, to: &Self::Class) -> Result {
        self.destroy(buffer, from);
        // SAFETY: The element is pinned, free and just unmapped, and the pool moves it to `to`.
        unsafe { buffer.map(to.as_deref()) }
    }

    fn drained(&self, free_list: Option<&Self::Class>) {
        if let Some(Some(binding)) = free_list {
            binding.node.destroy_async();
        }
    }
}
