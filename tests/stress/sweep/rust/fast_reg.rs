// SPDX-License-Identifier: GPL-2.0

//! Stories of the transfers that use fast registration.

use crate::{
    mr_sets::{pool, BYTES},
    rig::*,
    sweeper::*,
};

pub(crate) fn sweep_all() {
    sweep(c"rust_exposing", BOTH_MOCKS, exposing);
    sweep(
        c"rust_remote_invalidation",
        c"mock_bounce",
        remote_invalidation,
    );
    sweep(c"rust_revoking", c"mock_iommu", revoking);
    sweep(c"rust_transfers", BOTH_MOCKS, transfers);
    sweep(c"rust_integrity", c"mock_bounce", integrity);
}

/// How many [`Counted`] exist.
static ALIVE: Counter = Counter::new();

extern "C" {
    fn ibal_helper_kmemleak_not_leak(start: *const u8);
}

/// Memory that shows whether ibal has let go of it. kmemleak cannot judge that, since a key that
/// the device keeps must keep its memory.
struct Counted(Buffer);

impl Counted {
    fn new() -> Result<Self> {
        let buffer = filled(BYTES, FILL)?;
        // SAFETY: The call only looks the address up, which is the start of an allocation.
        unsafe { ibal_helper_kmemleak_not_leak(buffer.as_ptr()) };
        ALIVE.bump();
        Ok(Self(buffer))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        ALIVE.lower();
    }
}

// SAFETY: It owns the buffer, and describes just that.
unsafe impl Memory for Counted {
    fn source(&self) -> Source<'_> {
        self.0.source()
    }
}

/// Only a kept key may keep the memory of an operation that failed.
fn returned<M>(outcome: Result<M, Failed<M>>) -> Result<M> {
    outcome.or_else(|failed| {
        ensure!(failed.memory.is_some() || failed.error == EIO);
        Err(failed.error)
    })
}

fn map<M: Memory>(pool: &FastRegPool, memory: M, access: Access) -> Result<Mapped<M>> {
    Ok(pool.map_wait(memory, access, None, limit())?)
}

type Exposure<M> = (Exposed<M>, Remote);

fn expose<M: Send + Unpin + 'static>(queue: &Queue, mapped: Mapped<M>) -> Result<Exposure<M>> {
    let (remote, _) = mapped.remotes().last().ok_or(EINVAL)?;
    queue.recv(Buffer::new(8)?, |_, _| ())?;
    let message = filled(8, FILL)?;
    let exposed =
        wait(|promise| queue.send_exposing(mapped, message, move |sent, _| promise.keep(sent)))?;
    ensure!(!exposed
        .as_ref()
        .is_err_and(|failed| failed.memory.is_none()));
    Ok((exposed?, remote))
}

/// A refused post ends its queue, so each try has a new one.
fn exposing(rig: &Rig) -> Result {
    ALIVE.set(0);
    let pool = pool(rig, 2, 2)?;
    let mut first = Some(swept_after(
        c"FastRegPool::map_wait",
        c"dma_map map_mr",
        Counted::new,
        |memory| map(&pool, memory, Access::PeerRead),
    )?);
    let mut prepare = || {
        let mapped = first
            .take()
            .map_or_else(|| map(&pool, Counted::new()?, Access::PeerRead), Ok)?;
        Ok((deep_loopback(rig)?, mapped))
    };
    let mut exposure = Some(swept_after(
        c"Queue::send_exposing",
        c"dma_map send_wr",
        &mut prepare,
        |(queue, mapped)| Ok::<_, Error>((expose(&queue, mapped)?, queue)),
    )?);
    let prepare = || {
        let exposure = exposure.take().map_or_else(
            || prepare().and_then(|(queue, mapped)| Ok((expose(&queue, mapped)?, queue))),
            Ok,
        )?;
        ensure!(works(rig, exposure.0 .1)?);
        Ok(exposure)
    };
    let remote = swept_after(
        c"Exposed::finish",
        c"send_wr",
        prepare,
        |((exposed, remote), _queue)| {
            returned(wait(|promise| {
                exposed.finish(move |memory| promise.keep(memory))
            })?)
            .map(|_| remote)
        },
    )?;
    ensure!(!works(rig, remote)? && eventually(|| ALIVE.get() == 0));
    Ok(())
}

/// A refused post ends its queue, so each try has a new one.
fn remote_invalidation(rig: &Rig) -> Result {
    let pool = pool(rig, 2, 2)?;
    let prepare = || {
        let (queue, (promise, arrival)) = (deep_loopback(rig)?, Pending::new()?);
        let exposure = expose(&queue, map(&pool, filled(64, FILL)?, Access::PeerRead)?)?;
        queue.recv(Buffer::new(8)?, move |received, _| promise.keep(received))?;
        Ok((queue, exposure, arrival, filled(8, FILL)?))
    };
    let (_queue, mut exposed, remote, received) = swept_after(
        c"Queue::send_and_invalidate",
        c"dma_map send_wr",
        prepare,
        |(queue, (exposed, remote), arrival, message)| {
            wait(|promise| {
                queue.send_and_invalidate(message, remote.rkey, move |sent, _| promise.keep(sent))
            })??;
            Ok::<_, Error>((queue, exposed, remote, arrival.wait(limit())??))
        },
    )?;
    swept(c"Exposed::note", c"none", || exposed.note(&received))?;
    ensure!(!works(rig, remote)?);
    returned(wait(|promise| {
        exposed.finish(move |memory| promise.keep(memory))
    })?)
    .map(drop)
}

fn revoking(rig: &Rig) -> Result {
    ALIVE.set(0);
    let (pool, queue) = (pool(rig, 2, 2)?, deep_loopback(rig)?);
    let exposure = || expose(&queue, map(&pool, Counted::new()?, Access::PeerRead)?);
    let revoked = swept_after(
        c"Exposed::revoke",
        c"dereg_mr",
        exposure,
        |(exposed, remote)| returned(exposed.revoke()).map(|_| remote),
    );
    let Some(remote) = unless_kept(revoked)? else {
        return Ok(());
    };
    ensure!(!works(rig, remote)?);

    let (mut exposed, remote) = exposure().map(|(exposed, remote)| (Some(exposed), remote))?;
    let revoked = swept_after(
        c"Exposed::revoke_then",
        c"dereg_mr",
        Pending::new,
        |(promise, pending)| {
            let started = exposed
                .take()
                .ok_or(EINVAL)?
                .revoke_then(move |memory| promise.keep(memory));
            started.map_err(|refused| {
                exposed = Some(refused.memory);
                refused.error
            })?;
            returned(pending.wait(limit())?)
        },
    );
    if unless_kept(revoked)?.map(drop).is_none() {
        return Ok(());
    }
    ensure!(!works(rig, remote)?);

    // One MR has all of this, so the memory may stay only if that key does.
    let pool = FastRegPool::builder(&rig.domain)
        .min(1)
        .max_pages(2)
        .build()?;
    let (exposed, remote) = expose(&queue, map(&pool, Counted::new()?, Access::PeerRead)?)?;
    swept_end(c"Exposed::drop", c"", || drop(exposed));
    pool.destroy();
    ensure!((ALIVE.get() != 0) == works(rig, remote)?);
    Ok(())
}

/// The peer's memory is two pages that one MR covers.
fn transfers(rig: &Rig) -> Result {
    let (pool, peer) = (pool(rig, 2, 2)?, deep_loopback(rig)?);
    let peers = FastRegPool::builder(&rig.domain)
        .min(1)
        .max_pages(4)
        .build()?;
    let (exposed, remote) = expose(
        &peer,
        map(&peers, Buffer::new(BYTES)?, Access::PeerReadWrite)?,
    )?;
    let faults = c"send_wr";
    let prepare = || {
        Ok((
            deep_loopback(rig)?,
            map(&pool, filled(BYTES, FILL)?, Access::WriteFrom)?,
        ))
    };
    swept_after(c"Queue::write_from", faults, prepare, |(queue, source)| {
        returned(wait(|promise| {
            queue.write_from(source, remote, move |memory| promise.keep(memory))
        })?)
    })?;
    let prepare = || {
        Ok((
            deep_loopback(rig)?,
            map(&pool, Buffer::new(BYTES)?, Access::ReadInto)?,
        ))
    };
    let read = swept_after(c"Queue::read_into", faults, prepare, |(queue, sink)| {
        returned(wait(|promise| {
            queue.read_into(sink, remote, move |memory| promise.keep(memory))
        })?)
    })?;
    ensure!(is_filled(&read));

    let faults = c"dma_map send_wr";
    swept_after(
        c"Queue::write",
        faults,
        || Ok((deep_loopback(rig)?, filled(64, FILL)?)),
        |(queue, source)| {
            wait(|promise| queue.write(source, remote, move |written, _| promise.keep(written)))?
        },
    )?;
    let read = swept_after(
        c"Queue::read",
        faults,
        || deep_loopback(rig),
        |queue| rdma_read(&queue, remote, 64),
    )?;
    ensure!(is_filled(&read));
    returned(wait(|promise| {
        exposed.finish(move |memory| promise.keep(memory))
    })?)
    .map(drop)
}

fn integrity(rig: &Rig) -> Result {
    const BLOCK: usize = 512;
    let pool = FastRegPool::builder(&rig.domain)
        .min(1)
        .max(1)
        .max_pages(2)
        .integrity(true)
        .build()?;
    let how = Integrity::new(BLOCK as u16).memory(Dif::default());
    let prepare = || {
        let mr = pool.get_wait(Demand { count: 1, pages: 0 }, None, limit())?;
        Ok((mr, filled(BLOCK, FILL)?, Buffer::new(8)?))
    };
    let map = |(mr, data, tuples): (MrSet, Buffer, Buffer)| {
        mr.map_integrity(data, Some(tuples), Access::PeerRead, how)
    };
    let mut first = Some(swept_after(
        c"MrSet::map_integrity",
        c"dma_map map_mr check_mr",
        prepare,
        map,
    )?);
    let prepare = || {
        let mapped = first
            .take()
            .map_or_else(|| Ok::<_, Error>(map(prepare()?)?), Ok)?;
        let queue = Queue::builder(&rig.domain).integrity(true).loopback(1)?;
        let (exposed, remote) = expose(&queue, mapped)?;
        ensure!(works(rig, remote)?);
        Ok((exposed, queue))
    };
    swept_after(
        c"Exposed::finish",
        c"check_mr",
        prepare,
        |(exposed, _queue)| {
            returned(wait(|promise| {
                exposed.finish(move |memory| promise.keep(memory))
            })?)
            .map(drop)
        },
    )
}
