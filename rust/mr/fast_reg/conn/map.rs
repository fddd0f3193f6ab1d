// SPDX-License-Identifier: GPL-2.0

//! A request's mappings: getting MRs from the connection's pools, and describing them to the ULP.
//!
//! [`Conn::try_map`] is a shortcut for memory that fits one MR, and [`Conn::map`] takes any.

use super::{io::Io, Conn, ConnPool, Demand, MrChain};
use crate::{
    mr::{
        access::Permissions,
        fast_reg::{inner::FastRegInner, mr::MrDesc, options::MapParams},
    },
    sys::log_err,
    verbs::{IntegrityStatus, PiSgLists, Source},
};
use core::{mem::MaybeUninit, ptr::NonNull};
use kernel::prelude::*;

impl Conn {
    /// The pool for plain mappings.
    pub(crate) fn pool(&self) -> &FastRegInner {
        &self.plain.pool
    }

    pub(crate) fn is_on_iwarp(&self) -> bool {
        self.queue.domain.adapter.is_iwarp()
    }

    /// Maps all of a `range` of `source` into one MR. `E2BIG` means that the caller has to use
    /// [`Conn::map`].
    ///
    /// # Safety
    ///
    /// The caller is the request's only user. The memory stays allocated, with no reference to it,
    /// until the request has ended.
    #[inline(always)]
    pub(crate) unsafe fn try_map(
        &self,
        io: &Io,
        source: &Source<'_>,
        range: (usize, Option<usize>),
        params: MapParams,
    ) -> Result<MrDesc> {
        io.attach(self)?;
        if !params.permissions.is_remote() || !io.status.get().is_null() {
            return Err(E2BIG);
        }
        let mut mr = self.pool().get_fast(0).ok_or(E2BIG)?;
        // SAFETY: The request keeps the MR until it is unmapped, and the memory outlives that.
        unsafe { mr.map_whole(source, range, params.permissions, params.address) }?;
        let desc = mr.desc();
        // SAFETY: The request is the caller's, and `UNSENT`.
        unsafe { io.mrs() }.push(mr);
        Ok(desc)
    }

    /// Has `map` fill at least the MRs of `demand`, adds them to the request, and describes them.
    /// With `params.prefix` it gets at most one for each of `descs`. Returns their number.
    ///
    /// # Safety
    ///
    /// The caller is the request's only user.
    pub(crate) unsafe fn map(
        &self,
        io: &Io,
        (demand, params): (Result<Demand>, MapParams),
        descs: &mut [MaybeUninit<MrDesc>],
        mut map: impl FnMut(&mut MrChain) -> Result<usize>,
    ) -> Result<u32> {
        io.attach(self)?;
        check_remote(params.permissions)?;
        if !io.status.get().is_null() {
            return Err(mixed_mappings());
        }
        let (needed, most) = (demand?.count, descs.len().try_into()?);
        let mut count = if params.prefix {
            needed.min(most)
        } else {
            needed
        };
        let mut mrs = loop {
            if count > most {
                return Err(log_err!(E2BIG, "a mapping needs more than {most} MRs"));
            }
            // SAFETY: The request is the caller's, and `UNSENT`.
            let mut mrs = unsafe { self.plain.get(io, count) }?;
            match map(&mut mrs) {
                // Bounce buffers can add gaps.
                Err(error) if error == E2BIG => count = count.checked_add(1).ok_or(E2BIG)?,
                result => break result.map(|_| mrs)?,
            }
        };
        let mut used = 0;
        for (desc, mr) in descs.iter_mut().zip(core::iter::from_fn(|| mrs.pop())) {
            desc.write(mr.desc());
            // SAFETY: The request is the caller's, and `UNSENT`.
            unsafe { io.mrs() }.push(mr);
            used += 1;
        }
        Ok(used)
    }

    /// Maps `memory` into an integrity MR, whose status will go to `status`.
    ///
    /// # Safety
    ///
    /// The caller is the request's only user. Until the request has ended, `status` is valid for
    /// writes, and the memory stays DMA-mapped with no reference to it.
    pub(crate) unsafe fn map_integrity(
        &self,
        io: &Io,
        memory: &PiSgLists<'_>,
        permissions: Permissions,
        status: NonNull<IntegrityStatus>,
    ) -> Result<MrDesc> {
        // SAFETY: `status` is valid for writes.
        unsafe { status.write(pin_init::zeroed()) };
        io.attach(self)?;
        check_remote(permissions)?;
        let no_pool = || log_err!(EINVAL, "the QP is not for integrity MRs");
        let pool = self.integrity.as_ref().ok_or_else(no_pool)?;
        // A revocation takes a chain to the pool of its first MR.
        // SAFETY: The request is the caller's, and `UNSENT`.
        if !unsafe { io.mrs() }.is_empty() {
            return Err(mixed_mappings());
        }
        io.status.set(status.as_ptr());
        // SAFETY: The request is the caller's, and `UNSENT`.
        let mut mr = unsafe { pool.get(io, 1) }?.pop().ok_or(EINVAL)?;
        // SAFETY: The request keeps the MR until it is unmapped, and the memory outlives that.
        unsafe { mr.map_integrity_sg(memory, permissions) }?;
        let desc = mr.desc();
        // SAFETY: The request is the caller's, and `UNSENT`.
        unsafe { io.mrs() }.push(mr);
        Ok(desc)
    }
}

impl ConnPool {
    /// Gets `count` more MRs for `io`, or notes how many it has to wait for.
    ///
    /// # Safety
    ///
    /// The request is the caller's, and `UNSENT`.
    unsafe fn get(&self, io: &Io, count: u32) -> Result<MrChain> {
        // SAFETY: The request is the caller's, and `UNSENT`.
        let wanted = count.saturating_add(unsafe { io.mrs() }.count());
        let max = self.pool.pool().limits().max;
        if wanted as usize > max {
            return Err(log_err!(
                E2BIG,
                "a request needs {wanted} MRs, and its connection has at most {max}"
            ));
        }
        let mrs = self.pool.get_many(Demand { count, pages: 0 });
        mrs.inspect_err(|error| io.wanted.set(wanted * u32::from(*error == EAGAIN)))
    }
}

/// Only the peer's reply ends a request, and that says nothing of local work requests.
fn check_remote(permissions: Permissions) -> Result {
    if !permissions.is_remote() {
        return Err(log_err!(EINVAL, "a request's mapping needs remote access"));
    }
    Ok(())
}

#[cold]
fn mixed_mappings() -> Error {
    log_err!(
        EINVAL,
        "an integrity mapping must be its request's only one"
    )
}
