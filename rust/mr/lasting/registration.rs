// SPDX-License-Identifier: GPL-2.0

//! One MR that stays valid, and the two ways to make it.
//!
//! A provider that is known to cope pins user memory itself, whatever its size. All else is
//! fast-registered through a private queue.

use super::{
    backing::Backing,
    terms::{DmaOrdering, Extent, Permissions},
};
use crate::{
    mr::{cursor::MAX_LEN, reg_qp::RegQp},
    object::{Handle, Resource},
    sys::{
        address_space::{explain_fault, Changed, SpaceId, Watch},
        hint::Hint,
        log::explain,
        memory::leak_on_purpose,
        pinning::{check_pinnable, check_size, make_room, prepare_for_provider, UserPages},
        random,
        span::Span,
    },
    verbs::{
        domain::DomainInner,
        mr::{CoherentList, Fragment, Keys, MrLimits, PageList, Provider, RawMr, RELAXED_ORDERING},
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
    provider: Provider,
    permissions: Permissions,
    relaxed: bool,
}

/// A working key. It is leaked, with its memory, unless [`Registration::end`] is called.
#[must_use]
pub(crate) struct Registration {
    pub(crate) extent: Extent,
    mr: RawMr,
    /// `None` if the provider made the DMA mapping.
    mapping: ManuallyDrop<Option<CoherentList>>,
    /// `None` if only the provider knows the pages.
    backing: ManuallyDrop<Option<Arc<Backing>>>,
}

// SAFETY: `&Registration` gives no access to `mapping`, and the rest is `Sync`.
unsafe impl Sync for Registration {}

impl Changed for Hint<bool> {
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
        let provider = Provider::of(domain)?;
        Ok(Self {
            domain,
            provider,
            permissions,
            relaxed: relaxed && !domain.forbids_relaxed.get(),
        })
    }

    /// The most pages in a fast registration. Fails with `EOPNOTSUPP` or `ENODEV`.
    pub(crate) fn max_pages(domain: &DomainInner) -> Result<u32> {
        let limits = MrLimits::of(domain)?;
        if limits.page_sizes & PAGE_SIZE as u64 == 0 {
            return Err(explain(
                EOPNOTSUPP,
                fmt!("the device lacks the CPU's page size"),
            ));
        }
        Ok(limits.pages.min(MAX_LEN / PAGE_SIZE as u32))
    }

    /// Refuses user memory with `E2BIG`, before it is pinned, if no way could register it.
    pub(crate) fn check_user_size(domain: &DomainInner, span: Span) -> Result {
        let provider = Provider::of(domain)?;
        let fits = provider.pins_user_memory || span.pages() <= Self::max_pages(domain)? as usize;
        (fits && span.size() as u64 <= provider.max_size)
            .then_some(())
            .ok_or(E2BIG)?;
        check_size(span)
    }

    /// Registers whatever `span` of the calling process has now. Sleeps.
    pub(crate) fn register_user(&self, span: Span, queue: QueueSource<'_>) -> Result<Registration> {
        if self.provider.pins_user_memory {
            return self.by_provider(span);
        }
        self.by_queue(&Backing::user(span, self.permissions.writes())?, queue)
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
        if backing.span().size() as u64 > self.provider.max_size {
            return Err(E2BIG);
        }
        let callers = |pages: &&UserPages| SpaceId::current() == Ok(pages.space());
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
        let span = backing.span();
        for _ in 0..ATTEMPTS {
            let watch = Watch::new(span, Hint::new(false))?;
            if !pages.are_at(span, self.permissions.writes())? {
                break;
            }
            pages.payer_joins();
            let mut made = self
                .by_provider(span)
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

    fn by_provider(&self, span: Span) -> Result<Registration> {
        let write = self.permissions.writes();
        make_room(span, write)?;
        prepare_for_provider(span, write)?;
        let (order, ordering) = match self.relaxed {
            true => (RELAXED_ORDERING, DmaOrdering::Relaxed),
            false => (0, DmaOrdering::Strong),
        };
        let _pass = self.domain.node().enter()?;
        // SAFETY: By the invariant, and the callers have checked the provider.
        let made = unsafe { RawMr::of_user(self.domain, span, self.permissions.flags() | order) };
        let (mr, keys) = made.map_err(|error| match error == EFAULT {
            true => explain_fault(span, write),
            // cxgb4 gives `ENOMEM` for any pin that fails, which would pass for a shortage.
            false => check_pinnable(span, write).err().unwrap_or(error),
        })?;
        Ok(Registration {
            extent: extent(span, keys, ordering),
            mr,
            mapping: ManuallyDrop::new(None),
            backing: ManuallyDrop::new(None),
        })
    }

    fn by_queue(&self, backing: &Arc<Backing>, queue: QueueSource<'_>) -> Result<Registration> {
        let span = backing.span();
        if span.pages() > Self::max_pages(self.domain)? as usize {
            return Err(E2BIG);
        }
        let ordering = match self.provider.orders_fast_registration {
            true => DmaOrdering::Strong,
            false if !self.domain.forbids_relaxed.get() => DmaOrdering::DeviceDefined,
            false => {
                let why = "the domain forbids relaxed ordering, which this driver may choose";
                return Err(explain(EOPNOTSUPP, fmt!("{}", why)));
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
        let (span, _pass) = (backing.span(), self.domain.node().enter()?);
        let mapping = self.map(backing)?;
        // SAFETY: By the invariant.
        let mr = unsafe { RawMr::allocate(self.domain, span.pages() as u32, false) }?;
        // SAFETY: The MR is new.
        let loaded = unsafe { mr.load(mapping.list(), PAGE_SIZE as u32) };
        // SAFETY: As above.
        let keys = unsafe { mr.aim(span.start() as u64, random::next_u32() as u8) };
        let request = mr.register(keys, self.permissions.flags());
        let registered = loaded.and_then(|(taken, _)| match taken == span.size() as u64 {
            // SAFETY: The MR is of the queue's domain, and we keep it.
            true => unsafe { queue.run(request, retries) },
            false => Err(explain(EIO, fmt!("an MR took only {taken} bytes"))),
        });
        let made = Registration {
            extent: extent(span, keys, ordering),
            mr,
            mapping: ManuallyDrop::new(Some(mapping)),
            backing: ManuallyDrop::new(Some(backing.clone())),
        };
        match registered {
            Ok(()) => Ok(made),
            // SAFETY: The queue has finished with the request, and nobody has seen the keys.
            Err(error) => unsafe { made.end(self.domain) }.and(Err(error)),
        }
    }

    /// The caller keeps `backing` for as long as the result.
    fn map(&self, backing: &Backing) -> Result<CoherentList> {
        let (adapter, span) = (&self.domain.adapter, backing.span());
        let mut list = PageList::new(adapter, span.pages() as u32, GFP_KERNEL, NumaNode::NO_NODE)?;
        for (frame, offset, part) in backing.shares(0..span.size()) {
            let (address, len) = (frame.physical() + offset as u64, part.len());
            // SAFETY: The fragment is within one page.
            unsafe { list.push(Fragment { address, len }) }?;
        }
        let direction = match self.permissions.writes() {
            true => DataDirection::Bidirectional,
            false => DataDirection::ToDevice,
        };
        // SAFETY: The caller keeps the pages, and by the invariant the adapter stays.
        unsafe { CoherentList::map(list, direction) }
    }
}

fn extent(span: Span, keys: Keys, ordering: DmaOrdering) -> Extent {
    Extent {
        address: span.start() as u64,
        size: span.size() as u64,
        lkey: keys.lkey,
        rkey: keys.rkey,
        ordering,
    }
}

impl Registration {
    pub(crate) fn backing(&self) -> Option<&Arc<Backing>> {
        self.backing.as_ref()
    }

    /// Kills the keys, then unmaps, then lets go of the pages. Sleeps.
    ///
    /// Fails with `ENOTRECOVERABLE` if the device refuses; the memory then stays for good.
    ///
    /// # Safety
    ///
    /// No work request of ours that names the keys can still be posted or run.
    pub(crate) unsafe fn end(self, domain: &DomainInner) -> Result {
        // SAFETY: `self` is consumed, and the caller vouches for the requests.
        let destroyed = unsafe { self.mr.destroy() };
        let mapping = ManuallyDrop::into_inner(self.mapping);
        let backing = ManuallyDrop::into_inner(self.backing);
        if let Err(error) = destroyed {
            mapping.into_iter().for_each(CoherentList::abandon);
            backing.into_iter().for_each(leak_on_purpose);
            domain.leaked.add(1, Relaxed);
            explain(error, fmt!("a key cannot be killed, so its memory stays"));
            return Err(ENOTRECOVERABLE);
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
