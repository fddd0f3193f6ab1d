// SPDX-License-Identifier: GPL-2.0

//! What no verb reports, and only a driver's source tells. [`DriverQuirks::of`] has the one table.
//!
//! `Documentation/hardware.rst` says what each row means for a ULP.

use crate::bindings;
use kernel::page::PAGE_SIZE;

const CPU_PAGE: u64 = PAGE_SIZE as u64;

/// rxe keeps an MR's page list in one `kmalloc()`, at 16 bytes an entry, which warns if it needs
/// more than 1,024 pages. An unaligned MR touches one page more than its size.
const RXE_MAX_SIZE: u64 = (1024 * CPU_PAGE / 16 - 1) * CPU_PAGE;

#[derive(Clone, Copy)]
pub(crate) struct DriverQuirks {
    // MRs.
    /// `ib_reg_user_mr()` works despite its null `udata`, and is strongly ordered by default.
    pub(crate) has_user_mrs: bool,
    /// A fast registration is strongly ordered.
    pub(crate) fast_reg_is_ordered: bool,
    /// A fast registration can grant atomic operations, if the device has them.
    pub(crate) fast_reg_has_atomics: bool,
    /// A larger MR page takes less work.
    pub(crate) has_large_pages: bool,
    /// The MR page sizes that work, if advertised.
    pub(crate) page_sizes: u64,
    /// The most pages in a fast registration, and the most bytes in any MR, if as many are
    /// advertised.
    pub(crate) max_pages: u32,
    pub(crate) max_size: u64,
    /// `ib_map_mr_sg()` fills the page list up to a power of two, whatever was allocated.
    pub(crate) rounds_up_pages: bool,
    /// `ib_map_mr_sg()` leaves `sg_offset` alone when it maps a part of the first entry.
    pub(crate) ignores_sg_offset: bool,
    /// An MR works only at the I/O address that `ib_map_mr_sg()` gave it.
    pub(crate) keeps_iova: bool,

    // Invalidation.
    pub(crate) has_local_inv: bool,
    /// Each registration must be followed by a completion on its send queue before the MR is freed,
    /// since the driver touches the MR when it polls that. So ibal always invalidates the key.
    pub(crate) must_invalidate: bool,
    /// A registration overtakes a fenced invalidation, and replaces a key that is still valid. So
    /// no deferred invalidation is posted.
    pub(crate) reg_replaces_key: bool,

    // Queues.
    /// A UD QP can be made, and posted to from several CPUs at once.
    pub(crate) has_datagrams: bool,
    /// A kernel QP can post atomic operations, if the device has them.
    pub(crate) posts_atomics: bool,
    /// An RDMA read may have no SGE.
    pub(crate) has_empty_reads: bool,
    /// The most inline data that any post takes, whatever the QP was granted.
    pub(crate) max_inline: u32,
    /// A QP hangs if it resends a request with `IB_SEND_FENCE`: rxe then also waits for the reads
    /// behind it, which it has yet to resend. See `FenceMr`.
    pub(crate) fence_hangs: bool,
    /// The device can still read the memory of an unsignalled request after a later one has
    /// completed: siw splices those pages into its socket, and copies only for a signalled request.
    pub(crate) must_signal_all: bool,
    /// The length in a completion of QP1 leaves out the room for the GRH.
    pub(crate) mad_len_lacks_grh: bool,

    // Teardown.
    /// A failed QP takes and flushes a post, which `ib_drain_qp()` relies on.
    pub(crate) drains_qps: bool,
    /// A failed QP shows when it has completed the last receive that it took from an SRQ.
    pub(crate) drains_srqs: bool,
    /// A QP refuses the error state with `EINVAL` while it sends or gets an iWARP Terminate.
    pub(crate) delays_error_state: bool,
    /// A completion can outlast its QP, which the driver then follows when it polls that.
    pub(crate) cqes_outlast_qp: bool,
}

impl DriverQuirks {
    /// For a driver that is not in the table: no more than the kernel's own ULPs ask of any.
    const UNKNOWN: Self = Self {
        has_user_mrs: false,
        fast_reg_is_ordered: false,
        fast_reg_has_atomics: false,
        has_large_pages: false,
        page_sizes: 2 * CPU_PAGE - 1,
        max_pages: u32::MAX,
        max_size: u64::MAX,
        rounds_up_pages: false,
        ignores_sg_offset: false,
        keeps_iova: false,
        has_local_inv: true,
        must_invalidate: false,
        reg_replaces_key: false,
        has_datagrams: true,
        posts_atomics: false,
        has_empty_reads: false,
        max_inline: 0,
        fence_hangs: false,
        must_signal_all: false,
        mad_len_lacks_grh: false,
        drains_qps: true,
        drains_srqs: false,
        delays_error_state: false,
        cqes_outlast_qp: false,
    };

    /// For a driver that does what its device advertises. Each row says how it differs.
    const KNOWN: Self = Self {
        fast_reg_has_atomics: true,
        page_sizes: u64::MAX,
        posts_atomics: true,
        has_empty_reads: true,
        max_inline: u32::MAX,
        ..Self::UNKNOWN
    };

    /// One that also registers user memory for the kernel, and never relaxes the ordering unasked.
    const ORDERED: Self = Self {
        has_user_mrs: true,
        fast_reg_is_ordered: true,
        ..Self::KNOWN
    };

    /// # Safety
    ///
    /// `device` is registered.
    pub(crate) unsafe fn of(device: *const bindings::ib_device) -> Self {
        // SAFETY: A registered device's operations and attributes do not change.
        let (driver, attrs) = unsafe { ((*device).ops.driver_id, &(*device).attrs) };
        let mut this = Self::row(driver);
        this.has_user_mrs &= cfg!(CONFIG_INFINIBAND_USER_MEM);
        this.page_sizes &= attrs.page_size_cap;
        this.max_pages = this.max_pages.min(attrs.max_fast_reg_page_list_len);
        this.max_size = this.max_size.min(attrs.max_mr_size);
        this
    }

    /// # Safety
    ///
    /// `qp` is valid.
    pub(crate) unsafe fn of_qp(qp: *const bindings::ib_qp) -> Self {
        // SAFETY: `qp` is valid, so its device is registered.
        unsafe { Self::of((*qp).device) }
    }

    fn row(driver: bindings::rdma_driver_id) -> Self {
        match driver {
            // It may not report a failed QP's last receive.
            bindings::RDMA_DRIVER_BNXT_RE => Self {
                rounds_up_pages: true,
                max_inline: 96,
                ..Self::ORDERED
            },
            // It can complete an SRQ's receive after the send queue is flushed. Its path for a
            // write and a send in one post ignores the inline flag.
            bindings::RDMA_DRIVER_CXGB4 => Self {
                has_large_pages: true,
                max_inline: 0,
                delays_error_state: true,
                ..Self::ORDERED
            },
            // It programs the CPU's page size, whichever it was given.
            bindings::RDMA_DRIVER_ERDMA => Self {
                page_sizes: CPU_PAGE,
                has_empty_reads: false,
                ..Self::KNOWN
            },
            // It checks an lkey against the address at map time. An empty read within one port
            // keeps a reference to the MR for ever.
            bindings::RDMA_DRIVER_HFI1 => Self {
                has_user_mrs: true,
                keeps_iova: true,
                reg_replaces_key: true,
                has_empty_reads: false,
                ..Self::KNOWN
            },
            // Its `ib_map_mr_sg()` also sleeps, which a region can afford. It ignores the inline
            // flag of a datagram.
            bindings::RDMA_DRIVER_HNS => Self {
                has_local_inv: false,
                max_inline: 0,
                drains_srqs: true,
                ..Self::KNOWN
            },
            // It overwrites the operands of an atomic operation.
            bindings::RDMA_DRIVER_IONIC => Self {
                posts_atomics: false,
                ..Self::KNOWN
            },
            // A longer page list can get two levels, which a fast registration posts as one.
            bindings::RDMA_DRIVER_IRDMA => Self {
                max_pages: 512,
                fast_reg_has_atomics: false,
                ..Self::KNOWN
            },
            // It takes no lock to post.
            bindings::RDMA_DRIVER_MANA => Self {
                has_datagrams: false,
                ..Self::UNKNOWN
            },
            bindings::RDMA_DRIVER_MLX4 => Self {
                has_large_pages: true,
                drains_srqs: true,
                ..Self::ORDERED
            },
            // It has atomic operations only for user space and for peers.
            bindings::RDMA_DRIVER_MLX5 => Self {
                has_user_mrs: true,
                has_large_pages: true,
                posts_atomics: false,
                drains_srqs: true,
                ..Self::KNOWN
            },
            // It refuses a kernel QP that asks for inline data.
            bindings::RDMA_DRIVER_MTHCA => Self {
                max_inline: 0,
                drains_srqs: true,
                ..Self::KNOWN
            },
            // It takes the first page's offset from the I/O address less that page's DMA address,
            // masks each page with `PAGE_MASK`, and reads past a full page list.
            bindings::RDMA_DRIVER_OCRDMA => Self {
                has_user_mrs: true,
                keeps_iova: true,
                page_sizes: !(CPU_PAGE - 1),
                max_pages: 511,
                max_inline: 0,
                drains_qps: false,
                ..Self::KNOWN
            },
            bindings::RDMA_DRIVER_QEDR => Self {
                ignores_sg_offset: true,
                must_invalidate: true,
                has_datagrams: false,
                mad_len_lacks_grh: true,
                cqes_outlast_qp: true,
                ..Self::KNOWN
            },
            // It copies up to the end of the CPU's page, even where a smaller MR page ends before.
            bindings::RDMA_DRIVER_RXE => Self {
                page_sizes: !(CPU_PAGE - 1),
                max_size: RXE_MAX_SIZE,
                fence_hangs: true,
                drains_srqs: true,
                ..Self::ORDERED
            },
            bindings::RDMA_DRIVER_SIW => Self {
                has_empty_reads: false,
                must_signal_all: true,
                drains_srqs: true,
                ..Self::ORDERED
            },
            // It programs the CPU's page size, and allocates no more pages whatever it advertises.
            bindings::RDMA_DRIVER_VMW_PVRDMA => Self {
                page_sizes: CPU_PAGE,
                max_pages: 128,
                ..Self::KNOWN
            },
            _ => Self::UNKNOWN,
        }
    }
}
