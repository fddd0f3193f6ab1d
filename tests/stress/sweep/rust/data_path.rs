// SPDX-License-Identifier: GPL-2.0

//! Stories of pooled messages, transfers, SRQs and polled CQs.

use crate::{rig::*, sweeper::*};
use kernel::page::PAGE_SIZE;

const LEN: usize = 2 * PAGE_SIZE;

pub(crate) fn sweep_all() {
    sweep(c"rust_message_pools", c"mock_bounce", message_pools);
    sweep(c"rust_transfers", BOTH_MOCKS, transfers);
    sweep(c"rust_srqs", env().device(), srqs);
}

fn message_pools(rig: &Rig) -> Result {
    let builder = || MessagePool::builder(&rig.domain, 8).min(1).max(3);
    let pool = swept(c"MessagePoolBuilder::build", c"memory dma_map", || {
        builder().build()
    })?;
    let first = swept(c"MessagePool::get_wait", c"none", || pool.get_wait(limit()))?;
    let mut second = swept(c"MessagePool::get", c"", || pool.get())?;
    second.extend_from_slice(&[FILL; 8])?;

    let cq = swept(c"Cq::with_vector", c"memory create_cq", || {
        Cq::with_vector(&rig.device, 4, Poll::Direct, 1)
    })?;
    let (queue, (done, arrival)) = (rig.queue().cq(&cq).loopback(PORT)?, Pending::new()?);
    queue.recv(first, |received, inbox| done.keep(received.map(|_| inbox)))?;
    queue.post(wr::send(second), |_, _| ())?;
    ensure!(swept(c"Cq::poll", c"none", || cq.poll(4))? == 2);
    ensure!(is_filled(&arrival.wait(limit())??));
    Ok(())
}

/// A refused post ends its queue, so each try has a new one.
fn transfers(rig: &Rig) -> Result {
    let disk = swept(c"Storage::new", c"memory", || Storage::new(LEN))?;
    disk.write(LEN - 8, &[FILL; 8])?;
    let builder = || rig.queue().send_depth(8).transfers(1, LEN);
    swept(c"QueueBuilder::cq_entries", c"none", || {
        builder().cq_entries()
    })?;
    swept(c"QueueBuilder::loopback", c"memory", || {
        builder().loopback(PORT)
    })?;

    let (peer, pool) = (
        deep_loopback(rig)?,
        FastRegPool::builder(&rig.domain).min(1).build()?,
    );
    let mapped = pool.map_wait(Buffer::paged(LEN)?, Access::PeerWrite, None, limit())?;
    let (remote, _) = mapped.remotes().next().ok_or(EIO)?;
    let exposed = wait(|done| peer.post(wr::expose(mapped), |_, exposed| done.keep(exposed)))??;
    let prepare = || {
        let queue = builder().loopback(PORT)?;
        let chain = (wr::write(disk.clone(), remote), wr::send(Buffer::new(8)?));
        Ok((receive(&queue, 8)?, queue, chain))
    };
    swept_after(
        c"Queue::post",
        c"send_wr",
        prepare,
        |(arrival, queue, chain)| {
            wait(|done| queue.post(chain, |result, _| done.keep(result)))??;
            arrival.wait(limit())?
        },
    )?;
    ensure!(is_filled(&exposed.revoke()?[LEN - 8..]));
    Ok(())
}

fn srqs(rig: &Rig) -> Result {
    // The CQ has room for just these two, so a failure must give its entries back.
    let cq = Cq::new(&rig.device, 3, Poll::Workqueue)?;
    let srq = swept(c"Srq::new", c"memory", || Srq::new(&rig.domain, &cq, 1, 1))?;
    let queue = swept(c"QueueBuilder::loopback", c"memory", || {
        rig.queue().srq(&srq).loopback(PORT)
    })?;
    let prepare = || Ok((Pending::new()?, Buffer::new(8)?));
    let arrival = swept_after(
        c"Srq::recv",
        c"none",
        prepare,
        |((done, arrival), inbox)| {
            let posted = srq.recv(inbox, |received, inbox| done.keep(received.map(|_| inbox)));
            posted.map(|()| arrival)
        },
    )?;
    queue.send(filled(8, FILL)?, |_, _| ())?;
    ensure!(is_filled(&arrival.wait(limit())??));
    Ok(())
}
