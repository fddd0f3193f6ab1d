// SPDX-License-Identifier: GPL-2.0

//! Mapping the memory of the calling process, whose pins the MRs keep.

use super::{
    mapped::{too_few_mrs, Mapped, Unposted},
    options::{MapOptions, Plan},
    set::{Demand, MrSet},
    FastRegInner, FastRegPool,
};
use crate::{
    mr::cursor::Cursor,
    sys::log::log_err,
    verbs::mr::{Source, UserMemory},
};
use kernel::{page::PAGE_SIZE, prelude::*, task::might_sleep};

impl FastRegInner {
    /// Pins nothing, and so takes no two pages to be neighbours.
    pub(crate) fn demand_user(
        &self,
        memory: UserMemory<'_>,
        offset: usize,
        len: Option<usize>,
    ) -> Result<Demand> {
        // SAFETY: It is only measured.
        let outline = unsafe { Source::outline(memory) };
        Demand::of(Cursor::new(outline, offset, len)?, self.largest_shape())
    }
}

impl FastRegPool {
    /// Like [`FastRegPool::demand`], for [`MrSet::map_user`]. It may ask for more than that needs.
    pub fn demand_user(
        &self,
        memory: UserMemory<'_>,
        options: impl Into<MapOptions>,
    ) -> Result<Demand> {
        let options = options.into();
        self.0.demand_user(memory, options.offset, options.len)
    }
}

impl MrSet {
    /// Like [`MrSet::cover`]. It pins no more than the MRs could cover. Sleeps.
    pub(crate) fn cover_user(
        &mut self,
        memory: UserMemory<'_>,
        offset: usize,
        len: Option<usize>,
        plan: Plan,
    ) -> Result<usize> {
        might_sleep();
        // A ULP can take that risk for its own memory, but unpinned pages may go to anybody.
        if self.iter().any(|mr| mr.commons().features.lazy_remote) {
            return Err(log_err!(
                EINVAL,
                "a pool that leaves keys open to peers cannot map user memory"
            ));
        }
        // SAFETY: It is only measured.
        let wanted = Cursor::new(unsafe { Source::outline(memory) }, offset, len)?.left();
        let shapes = self.iter().map(|mr| mr.0.free_list().class().shape);
        let reach = shapes
            .map(|shape| {
                (shape.pages as usize).saturating_mul(PAGE_SIZE.max(shape.page_size as usize))
            })
            .fold(0, usize::saturating_add);
        if wanted > reach && !plan.prefix {
            return Err(too_few_mrs());
        }
        let pins = memory.pin(offset, wanted.min(reach), plan.rights.lets_device_write())?;
        // SAFETY: Each MR keeps the pins, and the kernel makes no references to user memory.
        unsafe { self.cover(Cursor::new(Source::pinned(&pins), 0, None)?, plan) }
    }

    /// Like [`MrSet::map`], for memory of the calling process. Sleeps.
    ///
    /// Its pages are pinned, as for direct I/O, until no device can reach them. It also fails with
    /// `EFAULT`, and with `EINVAL` if the access would write to an iterator that is a source.
    pub fn map_user(
        mut self,
        memory: UserMemory<'_>,
        options: impl Into<MapOptions>,
    ) -> Result<Mapped<()>> {
        let options = options.into();
        let plan = options.plan(self.is_on_iwarp());
        self.cover_user(memory, options.offset, options.len, plan)?;
        Ok(Mapped {
            mrs: Unposted(self),
            access: options.access,
            memory: (),
        })
    }
}
