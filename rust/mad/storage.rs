// SPDX-License-Identifier: GPL-2.0

//! An element's buffer and its DMA mapping, as the pool engine sees them.

use super::element::Private;
use crate::{
    object::Node,
    pool::{entry_bytes, Compatibility, PoolOps, ENTRY_OVERHEAD},
    sys::read_once::ReadOnce,
    verbs::{dma::Dma, wr::Sge},
};
use kernel::{
    alloc::Flags,
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
    types::Opaque,
};

pub(super) const GRH_BYTES: usize = 40;
pub(super) const MAD_BYTES: usize = 256;
pub(super) const BUFFER_BYTES: usize = GRH_BYTES + MAD_BYTES;
const MAPPED_BYTES: u32 = BUFFER_BYTES as u32;

/// An element is one allocation of this size, which `kmalloc` aligns to it.
const ELEMENT_BYTES: usize = 512;
/// Its end holds the buffer alone: whole cache lines, even of 128 bytes.
const TAIL_BYTES: usize = BUFFER_BYTES.next_multiple_of(128);
const GAP_BYTES: usize =
    ELEMENT_BYTES - ENTRY_OVERHEAD - size_of::<Private>() - size_of::<Mapped>() - TAIL_BYTES;

static_assert!(entry_bytes::<Elements>() == ELEMENT_BYTES);

/// What the elements of one key share.
///
/// # Invariants
///
/// The adapter of `dma` is not released before the key's shelf is.
#[pin_data]
pub(super) struct Binding {
    pub(super) node: Arc<Node>,
    pub(super) lkey: u32,
    dma: Dma,
    /// Keeps a holder's sync apart from a revocation. Coherent devices never need it for a transfer.
    #[pin]
    syncing: SpinLockIrq<()>,
}

impl Binding {
    /// # Safety
    ///
    /// The binding labels only a shelf that is released before the adapter of `dma`.
    pub(super) unsafe fn new(node: Arc<Node>, dma: Dma, lkey: u32) -> Result<Arc<Self>> {
        let binding = pin_init!(Self {
            node,
            lkey,
            dma,
            syncing <- new_spinlock_irq!((), "ibal::PoolKey::syncing"),
        });
        Arc::pin_init(binding, GFP_KERNEL)
    }
}

/// The flags of one transfer. A put clears both with a single store.
#[repr(C, align(2))]
struct Transfer {
    /// The device may have written bytes that the CPU cannot see yet.
    awaits_sync: ReadOnce<bool>,
    /// The ULP has the buffer's SGE, and may have posted it on any of its lent queues.
    sge_out: ReadOnce<bool>,
}

/// `address` and `needs_sync` change only while the element is idle or new.
struct Mapped {
    address: Opaque<u64>,
    needs_sync: ReadOnce<bool>,
    present: ReadOnce<bool>,
    transfer: Transfer,
    /// It is posted on a queue of ibal's own. Once that has stopped, this means that it leaked.
    pledged: ReadOnce<bool>,
}

/// # Invariants
///
/// While `mapped.present`, the buffer is mapped at `mapped.address` for the binding of the shelf
/// that the element is on.
#[repr(C)]
pub(super) struct Storage {
    mapped: Mapped,
    _gap: [u8; GAP_BYTES],
    tail: Opaque<[u64; TAIL_BYTES / 8]>,
}

// SAFETY: `address` is written only while the pool has the element to itself, and the buffer is
// reached only by the element's holder, or for a holder that has given it to the device.
unsafe impl Sync for Storage {}

impl Storage {
    /// The GRH, which the MAD follows.
    #[inline]
    pub(super) fn buffer(&self) -> *mut [u8; BUFFER_BYTES] {
        self.tail.get().cast()
    }

    /// # Safety
    ///
    /// The caller holds the element, and no reference to its bytes exists.
    #[inline]
    pub(super) unsafe fn wipe(&self) {
        let words = self.tail.get().cast::<u64>();
        for index in 0..BUFFER_BYTES / 8 {
            // SAFETY: The word is in the buffer. Plain stores would become a slower `memset` call.
            unsafe { words.add(index).write_volatile(0) };
        }
    }

    #[inline]
    fn address(&self) -> u64 {
        // SAFETY: It is initialised, and not written while anybody else can reach the element.
        unsafe { *self.mapped.address.get() }
    }

    /// # Safety
    ///
    /// The element is pinned, unmapped, new or idle, and about to join the shelf of `binding`.
    unsafe fn map(&self, binding: &Binding) -> Result {
        // SAFETY: The buffer is from `kmalloc`. The engine retires or refits the element, and so
        // unmaps it, before it is freed and before the shelf's release ends.
        let mapping = unsafe { binding.dma.map_lasting(self.buffer().cast(), MAPPED_BYTES) };
        let (address, needs_sync) = mapping?;
        // SAFETY: Nobody else can reach the element.
        unsafe { *self.mapped.address.get() = address };
        self.mapped.needs_sync.set(needs_sync);
        self.mapped.present.set(true);
        Ok(())
    }

    /// # Safety
    ///
    /// `binding` is that of the element's shelf, and no work request names the element.
    unsafe fn unmap(&self, binding: &Binding) {
        let _syncing = binding.syncing.lock();
        // SAFETY: By this function's contract, and the lock is held.
        unsafe { self.catch_up(binding) };
        if self.mapped.present.get() {
            self.mapped.present.set(false);
            // SAFETY: By the invariant, and this function's contract.
            unsafe { binding.dma.unmap_lasting(self.address(), MAPPED_BYTES) };
        }
    }

    /// # Safety
    ///
    /// `binding` is that of the element's shelf, and is locked.
    unsafe fn catch_up(&self, binding: &Binding) {
        if self.mapped.transfer.awaits_sync.get() {
            self.mapped.transfer.awaits_sync.set(false);
            // SAFETY: The flag is set only while the buffer is mapped and with the device, when
            // no reference to it exists.
            unsafe { binding.dma.sync_for_cpu(self.address(), MAPPED_BYTES) };
        }
    }

    /// Gives the buffer to the device, and returns its segment from `offset` on.
    ///
    /// # Safety
    ///
    /// The caller holds the element, and `binding` is that of its shelf. No reference to the bytes
    /// exists until [`Storage::reclaim`] or [`Storage::forget_transfer`].
    #[inline]
    pub(super) unsafe fn lend(&self, binding: &Binding, offset: u32) -> Result<Sge> {
        if !binding.node.is_live() {
            return Err(ENODEV);
        }
        if self.mapped.needs_sync.get() {
            let _syncing = binding.syncing.lock();
            if !self.mapped.present.get() {
                return Err(ENODEV);
            }
            // All of it, so that no earlier user's bytes can come back from a bounce buffer.
            // SAFETY: By the invariant; the lock keeps the mapping.
            unsafe { binding.dma.sync_for_device(self.address(), MAPPED_BYTES) };
            self.mapped.transfer.awaits_sync.set(true);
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
    /// The caller holds the element, and `binding` is that of its shelf.
    #[inline]
    pub(super) unsafe fn reclaim(&self, binding: &Binding) {
        if self.mapped.needs_sync.get() {
            let _syncing = binding.syncing.lock();
            // SAFETY: By this function's contract, and the lock is held.
            unsafe { self.catch_up(binding) };
        }
    }

    #[inline]
    pub(super) fn is_sge_out(&self) -> bool {
        self.mapped.transfer.sge_out.get()
    }

    #[inline]
    pub(super) fn set_sge_out(&self, out: bool) {
        self.mapped.transfer.sge_out.set(out);
    }

    pub(super) fn set_pledged(&self, pledged: bool) {
        self.mapped.pledged.set(pledged);
    }

    /// For a put: what the device wrote is of no more interest, and must not reach the next holder.
    #[inline]
    pub(super) fn forget_transfer(&self) {
        let flags = core::ptr::from_ref(&self.mapped.transfer).cast::<u16>();
        // SAFETY: `Transfer` is two aligned bytes, all in cells with only volatile accesses, and
        // zero is `false` in each.
        unsafe { flags.cast_mut().write_volatile(0) };
    }
}

/// The stock of a MAD pool. The shelf without a binding holds the unmapped elements.
pub(super) struct Elements;

impl PoolOps for Elements {
    type Item = Storage;
    type Private = Private;
    type Class = Option<Arc<Binding>>;

    const ALLOCS_ATOMICALLY: bool = true;

    fn alloc(&self, class: &Self::Class, _flags: Flags) -> impl PinInit<Storage, Error> {
        let storage = try_init!(Storage {
            mapped: Mapped {
                address: Opaque::new(0),
                needs_sync: ReadOnce::new(false),
                present: ReadOnce::new(false),
                transfer: Transfer {
                    awaits_sync: ReadOnce::new(false),
                    sge_out: ReadOnce::new(false),
                },
                pledged: ReadOnce::new(false),
            },
            _gap: [0; GAP_BYTES],
            tail: Opaque::zeroed(),
        });
        storage.pin_chain(move |storage| match class {
            // SAFETY: The element is pinned and new, and is being made for this shelf.
            Some(binding) => unsafe { storage.map(binding) },
            None => Ok(()),
        })
    }

    fn destroy(&self, storage: &Storage, class: &Self::Class) {
        if let Some(binding) = class.as_ref().filter(|_| !storage.mapped.pledged.get()) {
            // SAFETY: The label is the element's. It is idle, or its key has stopped every queue
            // that may name it.
            unsafe { storage.unmap(binding) };
        }
    }

    fn compatibility(&self, _from: &Self::Class, _to: &Self::Class) -> Compatibility {
        Compatibility::Convert
    }

    fn convert(&self, storage: &Storage, from: &Self::Class, to: &Self::Class) -> Result {
        self.destroy(storage, from);
        match to {
            // SAFETY: The element is idle and now unmapped, and the engine moves it to `to`.
            Some(binding) => unsafe { storage.map(binding) },
            None => Ok(()),
        }
    }

    fn drained(&self, free_list: Option<&Self::Class>) {
        if let Some(Some(binding)) = free_list {
            binding.node.destroy_async();
        }
    }
}
