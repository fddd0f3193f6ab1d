// SPDX-License-Identifier: GPL-2.0

//! One MR that stays valid, and the two ways to make it.
//!
//! A provider that is known to cope pins user memory itself, whatever its size. All else is
//! fast-registered through a private queue.

mod rekey;

use super::{
    backing::Backing,
    terms::{DmaOrdering, Extent, Permissions},
};
use crate::{
    mr::{cursor::MAX_LEN, reg_qp::RegQp},
    object::{Handle, Resource},
    sys::{
        addr_range::AddrRange,
        address_space::{classify_fault, IntervalNotifier, IntervalOps, MmId},
        log::log_err,
        memory::leak_on_purpose,
        pinning::{check_pinnable, check_size, make_room, prepare_for_provider, UserPages},
        read_once::ReadOnce,
        reclaim::NoIo,
    },
    verbs::{
        domain::DomainInner,
        mr::{
            CoherentList, DriverQuirks, MrCaps, MrKeys, PhysRange, RawMr, SgTable, RELAXED_ORDERING,
        },
    },
};
use core::mem::ManuallyDrop;
use kernel::{
    alloc::NumaNode,
    dma::DataDirection,
    page::PAGE_SIZE,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// How often memory that changes meanwhile is registered. The first pin alone may change it.
pub(crate) const ATTEMPTS: usize = 3;

/// Gives the queue for a fast registration, and is not called if none is needed.
pub(crate) type QueueSource<'a> = &'a mut dyn FnMut() -> Result<Handle<RegQp>>;

/// Where and how to register.
///
/// # Invariants
///
/// The domain is not released until each [`Registration`] made from the target has ended.
pub(crate) struct Target<'a> {
    domain: &'a DomainInner,
    provider: DriverQuirks,
    permissions: Permissions,
    relaxed: bool,
}

/// A working key. It is leaked, with its memory, unless [`Registration::end`] is called.
#[must_use]
pub(crate) struct Registration {
    pub(crate) extent: Extent,
    /// `None` once it is destroyed.
    mr: Option<RawMr>,
    /// How many more keys a fast-registration MR has that it has not had before.
    keys_left: u16,
    /// A key of `mr` may work.
    valid: bool,
    /// The device refused to destroy an MR whose key may work, so the memory stays for good.
    leaked: bool,
    /// `None` if the provider made the DMA mapping.
    mapping: ManuallyDrop<Option<CoherentList>>,
    /// `None` if only the provider knows the pages.
    backing: ManuallyDrop<Option<Arc<Backing>>>,
}

// SAFETY: `&Registration` gives no access to `mapping`, and the rest is `Sync`.
unsafe impl Sync for Registration {}

impl IntervalOps for ReadOnce<bool> {
    fn changed(&self) {
        self.set(true);
    }
}

impl<'a> Target<'a> {
    /// Fails with `ENODEV`.
    ///
    /// # Safety
    ///
    /// The caller upholds the type's invariant.
    pub(crate) unsafe fn new(
        domain: &'a DomainInner,
        permissions: Permissions,
        relaxed: bool,
    ) -> Result<Self> {
        let provider = DriverQuirks::of(domain)?;
        Ok(Self {
            domain,
            provider,
            permissions,
            relaxed: relaxed && !domain.forbids_relaxed.get(),
        })
    }

    /// The most pages in a fast registration. Fails with `EOPNOTSUPP` or `ENODEV`.
    pub(crate) fn max_pages(domain: &DomainInner) -> Result<u32> {
        let limits = MrCaps::of(domain)?;
        if limits.page_sizes & PAGE_SIZE as u64 == 0 {
            return Err(log_err!(EOPNOTSUPP, "the device lacks the CPU's page size"));
        }
        Ok(limits.pages.min(MAX_LEN / PAGE_SIZE as u32))
    }

    /// Refuses user memory with `E2BIG`, before it is pinned, if no way could register it.
    pub(crate) fn check_user_size(domain: &DomainInner, range: AddrRange) -> Result {
        let provider = DriverQuirks::of(domain)?;
        let fits = provider.pins_user_memory || range.pages() <= Self::max_pages(domain)? as usize;
        (fits && range.size() as u64 <= provider.max_size)
            .then_some(())
            .ok_or(E2BIG)?;
        check_size(range)
    }

    /// Whether the provider can pin and register user memory itself.
    pub(crate) fn provider_pins(&self) -> bool {
        self.provider.pins_user_memory
    }

    /// Whether [`Target::by_queue`] takes `range`, if there is a queue.
    pub(crate) fn can_fast_register(&self, range: AddrRange) -> bool {
        (self.provider.orders_fast_registration || !self.domain.forbids_relaxed.get())
            && Self::max_pages(self.domain).is_ok_and(|pages| range.pages() <= pages as usize)
    }

    /// Registers exactly the pages of `backing`. Sleeps.
    pub(crate) fn register(
        &self,
        backing: &Arc<Backing>,
        queue: QueueSource<'_>,
    ) -> Result<Registration> {
        if self.permissions.writes() {
            backing.check_writable()?;
        }
        if backing.range().size() as u64 > self.provider.max_size {
            return Err(E2BIG);
        }
        let callers = |pages: &&UserPages| MmId::current() == Ok(pages.space());
        let pages = backing.user_pages().filter(callers);
        let Some(pages) = pages.filter(|_| self.provider.pins_user_memory) else {
            return self.by_queue(backing, queue);
        };
        if let Some(made) = self.by_provider_if_same(backing, pages)? {
            return Ok(made);
        }
        self.by_queue(backing, queue)
            .map_err(|error| match error == E2BIG || error == EOPNOTSUPP {
                true => ESTALE,
                false => error,
            })
    }

    /// The provider hides the pages that it pins. They are `pages` if the process had those at
    /// some point, and nothing changed from before that until after the provider's pin.
    fn by_provider_if_same(
        &self,
        backing: &Arc<Backing>,
        pages: &UserPages,
    ) -> Result<Option<Registration>> {
        let range = backing.range();
        for _ in 0..ATTEMPTS {
            let watch = IntervalNotifier::new(range, ReadOnce::new(false))?;
            if !pages.are_at(range, self.permissions.writes())? {
                break;
            }
            pages.payer_joins();
            let mut made = self
                .by_provider(range)
                .inspect_err(|_| pages.payer_leaves())?;
            *made.backing = Some(backing.clone());
            if !watch.target().get() {
                return Ok(Some(made));
            }
            // SAFETY: Nobody has seen the keys.
            unsafe { made.end(self.domain) }?;
        }
        Ok(None)
    }

    /// Has the provider pin and register whatever `range` of the calling process has now. Sleeps.
    ///
    /// Fails with `EOPNOTSUPP` unless [`Target::provider_pins`].
    pub(crate) fn by_provider(&self, range: AddrRange) -> Result<Registration> {
        self.provider_pins().then_some(()).ok_or(EOPNOTSUPP)?;
        let write = self.permissions.writes();
        make_room(range, write)?;
        prepare_for_provider(range, write)?;
        let (order, ordering) = match self.relaxed {
            true => (RELAXED_ORDERING, DmaOrdering::Relaxed),
            false => (0, DmaOrdering::Strong),
        };
        let _guard = self.domain.node().enter()?;
        // SAFETY: By the invariant, and the provider was checked above.
        let made = unsafe { RawMr::of_user(self.domain, range, self.permissions.flags() | order) };
        let (mr, keys) = made.map_err(|error| match error == EFAULT {
            true => classify_fault(range, write),
            // cxgb4 gives `ENOMEM` for any pin that fails, which would pass for a shortage.
            false => check_pinnable(range, write).err().unwrap_or(error),
        })?;
        Ok(Registration {
            extent: extent(range, keys, ordering),
            mr: Some(mr),
            valid: true,
            keys_left: 0,
            leaked: false,
            mapping: ManuallyDrop::new(None),
            backing: ManuallyDrop::new(None),
        })
    }

    /// Fast-registers `backing`, which is writable if the permissions are. Sleeps.
    pub(crate) fn by_queue(
        &self,
        backing: &Arc<Backing>,
        queue: QueueSource<'_>,
    ) -> Result<Registration> {
        let range = backing.range();
        if range.pages() > Self::max_pages(self.domain)? as usize {
            return Err(E2BIG);
        }
        let ordering = match self.provider.orders_fast_registration {
            true => DmaOrdering::Strong,
            false if !self.domain.forbids_relaxed.get() => DmaOrdering::DeviceDefined,
            false => {
                return Err(log_err!(
                    EOPNOTSUPP,
                    "the domain forbids relaxed ordering, which this driver may choose"
                ));
            }
        };
        let queue = queue()?;
        let mut retries = 0;
        loop {
            match self.try_by_queue(backing, queue.arc(), ordering, retries) {
                Err(error) if error == ECANCELED => retries += 1,
                outcome => return outcome,
            }
        }
    }

    /// Each try has a new MR, since a flush leaves the last one in an unknown state.
    fn try_by_queue(
        &self,
        backing: &Arc<Backing>,
        queue: &Arc<RegQp>,
        ordering: DmaOrdering,
        retries: u32,
    ) -> Result<Registration> {
        let (range, _guard) = (backing.range(), self.domain.node().enter()?);
        let mapping = self.map(backing)?;
        let mut made = Registration {
            extent: extent(range, MrKeys::default(), ordering),
            mr: None,
            valid: false,
            keys_left: 0,
            leaked: false,
            mapping: ManuallyDrop::new(Some(mapping)),
            backing: ManuallyDrop::new(Some(backing.clone())),
        };
        // SAFETY: We are inside the domain's gate, and `made` has no MR.
        match unsafe { self.register_next_key(&mut made, queue, retries) } {
            Ok(()) => Ok(made),
            // SAFETY: The queue has finished with the request, and nobody has seen the keys.
            Err(error) => unsafe { made.end(self.domain) }.and(Err(error)),
        }
    }

    /// The caller keeps `backing` for as long as the result.
    fn map(&self, backing: &Backing) -> Result<CoherentList> {
        let (adapter, range) = (&self.domain.adapter, backing.range());
        let mut list = SgTable::new(adapter, range.pages() as u32, GFP_KERNEL, NumaNode::NO_NODE)?;
        for (frame, offset, part) in backing.shares(0..range.size()) {
            let (address, len) = (frame.physical() + offset as u64, part.len());
            // SAFETY: The fragment is within one page.
            unsafe { list.push(PhysRange { address, len }) }?;
        }
        let direction = match self.permissions.writes() {
            true => DataDirection::Bidirectional,
            false => DataDirection::ToDevice,
        };
        // SAFETY: The caller keeps the pages, and by the invariant the adapter stays.
        unsafe { CoherentList::map(list, direction) }
    }
}

fn extent(range: AddrRange, keys: MrKeys, ordering: DmaOrdering) -> Extent {
    Extent {
        address: range.start() as u64,
        size: range.size() as u64,
        lkey: keys.lkey,
        rkey: keys.rkey,
        ordering,
    }
}

impl Registration {
    pub(crate) fn backing(&self) -> Option<&Arc<Backing>> {
        self.backing.as_ref()
    }

    /// Whether its MR came from `ib_reg_user_mr`. No work request invalidates such a key.
    pub(crate) fn is_pinned_by_provider(&self) -> bool {
        self.mapping.is_none()
    }

    /// # Safety
    ///
    /// The device has completed our own invalidation of the present key.
    pub(crate) unsafe fn set_invalidated(&mut self) {
        self.valid = false;
    }

    /// Kills the keys, whatever state they are in, and keeps ibal's own pins and mapping. Sleeps.
    ///
    /// Fails with `ENOTRECOVERABLE` if the device keeps a key that may work, or has done so before.
    ///
    /// # Safety
    ///
    /// No work request of ours that names the keys can still be posted or run.
    pub(crate) unsafe fn destroy_mr(&mut self, domain: &DomainInner) -> Result {
        // Writeback may be waiting for the key to die.
        let _no_io = (!self.is_pinned_by_provider()).then(NoIo::new);
        // SAFETY: `take` makes this the only call, and the caller vouches for the requests.
        let destroyed = self.mr.take().map_or(Ok(()), |mr| unsafe { mr.destroy() });
        match (destroyed, core::mem::take(&mut self.valid)) {
            (Ok(()), _) => {}
            (Err(error), false) => _ = log_err!(error, "an invalid MR cannot be destroyed"),
            (Err(error), true) => {
                self.leaked = true;
                domain.leaked.add(1, Relaxed);
                log_err!(error, "a key cannot be killed, so its memory stays");
            }
        }
        (!self.leaked).then_some(()).ok_or(ENOTRECOVERABLE)
    }

    /// Kills the keys, then unmaps, then lets go of the pages. Sleeps.
    ///
    /// Fails as [`Registration::destroy_mr`] does; the memory then stays for good.
    ///
    /// # Safety
    ///
    /// As for [`Registration::destroy_mr`].
    pub(crate) unsafe fn end(mut self, domain: &DomainInner) -> Result {
        // SAFETY: The caller vouches for the work requests.
        let destroyed = unsafe { self.destroy_mr(domain) };
        let mapping = ManuallyDrop::into_inner(self.mapping);
        let backing = ManuallyDrop::into_inner(self.backing);
        if destroyed.is_err() {
            mapping.into_iter().for_each(CoherentList::leak);
            backing.into_iter().for_each(leak_on_purpose);
            return destroyed;
        }
        let pinned_twice = backing.as_ref().filter(|_| mapping.is_none());
        if let Some(pages) = pinned_twice.and_then(|backing| backing.user_pages()) {
            pages.payer_leaves();
        }
        drop(mapping);
        drop(backing);
        Ok(())
    }
}
