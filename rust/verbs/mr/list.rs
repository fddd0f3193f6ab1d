// SPDX-License-Identifier: GPL-2.0

//! The RDMA core's own MR lists, and the bare MRs that their callers hold.

use super::RawMr;
use crate::bindings;
use core::ptr::{null_mut, without_provenance_mut, NonNull};
use kernel::{error::from_err_ptr, fmt, prelude::*, str::CStrExt};

/// The arguments of `ib_alloc_mr` or `ib_alloc_mr_integrity`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct MrInitAttr {
    pub(crate) kind: bindings::ib_mr_type,
    pub(crate) entries: u32,
    pub(crate) protection_entries: u32,
}

impl MrInitAttr {
    /// The entries of all its lists.
    pub(crate) fn all_entries(&self) -> usize {
        let protected = self.kind == bindings::IB_MR_TYPE_INTEGRITY;
        let protection = self.protection_entries * u32::from(protected);
        (self.entries as usize).saturating_add(protection as usize)
    }
}

impl fmt::Display for MrInitAttr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            bindings::IB_MR_TYPE_MEM_REG => "mem_reg",
            bindings::IB_MR_TYPE_SG_GAPS => "sg_gaps",
            bindings::IB_MR_TYPE_INTEGRITY => "integrity",
            _ => "other",
        };
        write!(f, "type={kind} max_sg={}", self.entries)
    }
}

/// Tells a list from one that had its address before, in another PD.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ListOwner {
    address: usize,
    /// The device's index and the PD's ID, which unlike their addresses are not soon reused.
    pd: (u32, u32),
}

impl ListOwner {
    pub(crate) fn shares_only_address(self, other: Self) -> bool {
        self.address == other.address && self.pd != other.pd
    }
}

/// A QP and a list head, as the `ib_mr_pool` calls take them.
///
/// # Invariants
///
/// Both are valid, and the list is the QP's to lock, for as long as this value is used.
#[derive(Clone, Copy)]
pub(crate) struct MrList {
    qp: NonNull<bindings::ib_qp>,
    head: NonNull<bindings::list_head>,
}

impl MrList {
    /// # Safety
    ///
    /// Each pointer is null or meets the type's invariant.
    #[inline]
    pub(crate) unsafe fn new(
        qp: *mut bindings::ib_qp,
        head: *mut bindings::list_head,
    ) -> Option<Self> {
        Some(Self {
            qp: NonNull::new(qp)?,
            head: NonNull::new(head)?,
        })
    }

    /// The lists that the core would empty if it destroyed `qp` now.
    ///
    /// # Safety
    ///
    /// `qp` is null, or valid for as long as the lists are used.
    pub(crate) unsafe fn ending_with(qp: *mut bindings::ib_qp) -> impl Iterator<Item = Self> {
        // SAFETY: The QP is valid, and this reads an atomic.
        let unused = |qp: &NonNull<bindings::ib_qp>| unsafe {
            bindings::atomic_read(&raw const (*qp.as_ptr()).usecnt) == 0
        };
        let qp = NonNull::new(qp).filter(unused).map(NonNull::as_ptr);
        qp.into_iter().flat_map(|qp| {
            // SAFETY: The QP is valid, and these lists are its own.
            let lists = unsafe {
                [&raw mut (*qp).sig_mrs, &raw mut (*qp).rdma_mrs].map(|head| Self::new(qp, head))
            };
            lists.into_iter().flatten()
        })
    }

    #[inline]
    pub(crate) fn address(self) -> NonNull<c_void> {
        self.head.cast()
    }

    #[inline]
    pub(crate) fn owner(self) -> ListOwner {
        let id = |pd: RawPd| {
            // SAFETY: The QP holds its PD, and that its device.
            unsafe { ((*(*pd.0.as_ptr()).device).index, (*pd.0.as_ptr()).res.id) }
        };
        ListOwner {
            address: self.head.addr().get(),
            // No device has this index.
            pd: self.pd().map_or((u32::MAX, 0), id),
        }
    }

    /// Whether the list head is a field of the QP.
    pub(crate) fn is_in_qp(self) -> bool {
        self.head.addr().get().wrapping_sub(self.qp.addr().get()) < size_of::<bindings::ib_qp>()
    }

    /// The device's index and the QP's number, as the `rdma` tool shows them.
    pub(crate) fn numbers(self) -> (u32, u32) {
        let qp = self.qp.as_ptr();
        // SAFETY: The QP is valid, and so is its device.
        unsafe { ((*(*qp).device).index, (*qp).qp_num) }
    }

    /// The QP's PD, which an XRC target lacks.
    #[inline]
    pub(crate) fn pd(self) -> Option<RawPd> {
        // SAFETY: The QP is valid.
        NonNull::new(unsafe { (*self.qp.as_ptr()).pd }).map(RawPd)
    }

    /// `ib_mr_pool_get()`.
    #[cold]
    pub(crate) fn get(self) -> Option<RawMr> {
        // SAFETY: By the invariant.
        RawMr::from_raw(unsafe { bindings::ib_mr_pool_get(self.qp.as_ptr(), self.head.as_ptr()) })
    }

    /// `ib_mr_pool_put()`.
    ///
    /// # Safety
    ///
    /// `mr` is valid, on no list, and given up.
    #[cold]
    pub(crate) unsafe fn put(self, mr: RawMr) {
        // SAFETY: By the invariant, and this function's contract.
        unsafe { bindings::ib_mr_pool_put(self.qp.as_ptr(), self.head.as_ptr(), mr.as_raw()) }
    }

    /// Counts `count` MRs as taken from the list, so that the core expects them back.
    pub(crate) fn count_as_taken(self, count: usize) {
        // SAFETY: By the invariant.
        unsafe { bindings::ibal_helper_qp_add_mrs_used(self.qp.as_ptr(), count as c_int) }
    }

    /// `ib_mr_pool_destroy()`. Sleeps.
    pub(crate) fn destroy(self) {
        // SAFETY: By the invariant.
        unsafe { bindings::ib_mr_pool_destroy(self.qp.as_ptr(), self.head.as_ptr()) }
    }
}

/// A ULP's PD that is no domain of the tree.
pub(crate) struct RawPd(NonNull<bindings::ib_pd>);

// SAFETY: A PD is not tied to a thread.
unsafe impl Send for RawPd {}
// SAFETY: Any number of threads may allocate in a PD.
unsafe impl Sync for RawPd {}

impl RawPd {
    /// The longest page list that its device admits to.
    ///
    /// # Safety
    ///
    /// The PD is valid.
    pub(crate) unsafe fn max_pages(&self) -> u32 {
        // SAFETY: The PD is valid, and holds its device.
        unsafe {
            (*(*self.0.as_ptr()).device)
                .attrs
                .max_fast_reg_page_list_len
        }
    }

    /// The name of the module that allocated it.
    ///
    /// # Safety
    ///
    /// The PD is valid while the name is used.
    pub(crate) unsafe fn creator(&self) -> Option<&CStr> {
        // SAFETY: The PD is valid.
        let name = unsafe { (*self.0.as_ptr()).res.kern_name };
        // SAFETY: The core keeps a C string there for the PD's life, or null.
        (!name.is_null()).then(|| unsafe { CStr::from_char_ptr(name) })
    }

    /// Sleeps.
    ///
    /// # Safety
    ///
    /// The PD is valid until the MR is destroyed.
    pub(crate) unsafe fn allocate(&self, recipe: MrInitAttr) -> Result<RawMr> {
        let (pd, entries) = (self.0.as_ptr(), recipe.entries);
        // SAFETY: The PD is valid. The core and the provider check the rest.
        let mr = unsafe {
            match recipe.kind {
                bindings::IB_MR_TYPE_INTEGRITY => {
                    bindings::ib_alloc_mr_integrity(pd, entries, recipe.protection_entries)
                }
                kind => bindings::ib_alloc_mr(pd, kind, entries),
            }
        };
        RawMr::from_raw(from_err_ptr(mr)?).ok_or(ENOMEM)
    }
}

impl RawMr {
    /// A guess at what a provider keeps for an MR of `pages` pages.
    pub(crate) fn bytes(pages: usize) -> usize {
        pages.saturating_mul(16).saturating_add(768)
    }

    #[inline]
    pub(crate) fn from_raw(mr: *mut bindings::ib_mr) -> Option<Self> {
        NonNull::new(mr).map(Self)
    }

    #[inline]
    pub(crate) fn as_raw(&self) -> *mut bindings::ib_mr {
        self.0.as_ptr()
    }

    /// A second name for the same MR.
    #[inline]
    pub(crate) fn alias(&self) -> Self {
        Self(self.0)
    }

    /// # Safety
    ///
    /// The MR is not destroyed.
    #[inline]
    unsafe fn link(&self) -> *mut bindings::list_head {
        // SAFETY: By this function's contract.
        unsafe { (&raw mut (*self.0.as_ptr()).__bindgen_anon_1.qp_entry).cast() }
    }

    /// Keeps `mark` in the MR's list link, beside its complement, which no list puts there.
    ///
    /// # Safety
    ///
    /// The MR is not destroyed, is on no list, and nobody else uses it.
    #[inline]
    pub(crate) unsafe fn set_mark<T>(&self, mark: Option<NonNull<T>>) {
        let next = mark.map_or(null_mut(), |mark| {
            mark.as_ptr().cast::<bindings::list_head>()
        });
        let prev = without_provenance_mut(!next.addr());
        // SAFETY: By this function's contract.
        unsafe { self.link().write(bindings::list_head { next, prev }) };
    }

    /// What [`RawMr::set_mark`] left, if anything.
    ///
    /// # Safety
    ///
    /// The MR is not destroyed, and nobody else uses it.
    #[inline]
    pub(crate) unsafe fn mark<T>(&self) -> Option<NonNull<T>> {
        // SAFETY: By this function's contract.
        let link = unsafe { self.link().read() };
        NonNull::new(link.next.cast()).filter(|_| link.prev.addr() == !link.next.addr())
    }
}
