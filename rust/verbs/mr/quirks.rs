// SPDX-License-Identifier: GPL-2.0

//! What no verb tells about a provider's MRs, and is known only from reading its driver.

use crate::{bindings, object::Resource, verbs::domain::DomainInner};
use kernel::{page::PAGE_SIZE, prelude::*};

/// rxe lists an MR's pages in one `kmalloc`, at 16 bytes each, and that warns beyond 1,024 pages.
/// An MR that is not aligned touches one page more than its size.
const RXE_MAX_SIZE: u64 = (1024 * PAGE_SIZE as u64 / 16 - 1) * PAGE_SIZE as u64;

#[derive(Clone, Copy)]
pub(crate) struct DriverQuirks {
    /// `ib_reg_user_mr` works although it passes no user data, and is strongly ordered by default.
    pub(crate) pins_user_memory: bool,
    /// A fast registration is strongly ordered.
    pub(crate) orders_fast_registration: bool,
    /// `ib_map_mr_sg` allocates with `GFP_KERNEL`.
    pub(crate) map_sleeps: bool,
    /// The most bytes in any MR.
    pub(crate) max_size: u64,
}

impl DriverQuirks {
    /// Fails with `ENODEV`.
    pub(crate) fn of(domain: &DomainInner) -> Result<Self> {
        use bindings::{
            RDMA_DRIVER_BNXT_RE as BNXT_RE, RDMA_DRIVER_CXGB4 as CXGB4, RDMA_DRIVER_MLX4 as MLX4,
            RDMA_DRIVER_MLX5 as MLX5, RDMA_DRIVER_RXE as RXE, RDMA_DRIVER_SIW as SIW,
        };
        let _guard = domain.node().enter()?;
        let device = domain.adapter.as_raw();
        // SAFETY: The device is valid inside the domain's gate.
        let (driver, max_size) = unsafe { ((*device).ops.driver_id, (*device).attrs.max_mr_size) };
        let known = matches!(driver, BNXT_RE | CXGB4 | MLX4 | MLX5 | RXE | SIW);
        Ok(Self {
            pins_user_memory: known && cfg!(CONFIG_INFINIBAND_USER_MEM),
            orders_fast_registration: known && driver != MLX5,
            map_sleeps: driver == bindings::RDMA_DRIVER_HNS,
            max_size: match driver {
                RXE => max_size.min(RXE_MAX_SIZE),
                _ => max_size,
            },
        })
    }
}
