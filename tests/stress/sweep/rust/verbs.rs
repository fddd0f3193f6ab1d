// SPDX-License-Identifier: GPL-2.0

//! Stories of queues, messages and connections.

use crate::{rig::*, sweeper::*};
use core::net::SocketAddr;
use kernel::sync::new_mutex;

const GRH_BYTES: usize = 40;

pub(crate) fn sweep_all() {
    sweep(c"rust_queues", c"mock_bounce", queues);
    sweep(c"rust_messages", c"mock_bounce", messages);
    sweep(c"rust_datagrams", c"mock_bounce", datagrams);
    sweep(c"rust_listeners", env().device(), listeners);
    sweep(c"rust_cm_options", env().device(), cm_options);
    sweep(c"rust_ports", c"mock_bounce", ports);
    sweep(c"rust_connections", env().device(), connections);
    sweep(c"rust_softirq", c"mock_bounce", softirq);
}

/// Sends a message from one queue to the other, and fails if either end does.
fn carry(from: &Queue, to: &Queue) -> Result {
    ensure!(carries(from, to, &[FILL; 8])?);
    Ok(())
}

fn queues(rig: &Rig) -> Result {
    let cq = swept(c"Cq::new", c"memory create_cq", || {
        Cq::new(&rig.device, 4, Poll::Workqueue)
    })?;
    // The CQ has room for just one, so a failure must give its entries back.
    let builder = || rig.queue().cq(&cq);
    let faults = c"memory query_port create_qp modify_qp";
    let queue = swept(c"QueueBuilder::loopback", faults, || builder().loopback(1))?;
    carry(&queue, &queue)?;
    queue.recv(Buffer::new(8)?, |_, _| ())?;
    swept_end(c"Queue::destroy", c"modify_qp destroy_qp", || {
        queue.destroy()
    });
    Ok(())
}

/// The softirq that gave the last completion is still at the CQ when that goes. KASAN watches.
fn softirq(rig: &Rig) -> Result {
    extern "C" {
        fn ibal_mock_delay_next_arming();
    }
    let cq = Cq::new(&rig.device, 4, Poll::Softirq)?;
    let builder = rig.queue();
    let queue = builder.cq(&cq).loopback(1)?;
    // SAFETY: It only sets a flag.
    unsafe { ibal_mock_delay_next_arming() };
    carry(&queue, &queue)?;
    swept_end(c"Cq::destroy", c"modify_qp destroy_qp", || cq.destroy());
    Ok(())
}

/// A refused post ends its queue, so each try has a new one.
fn messages(rig: &Rig) -> Result {
    let faults = c"dma_map send_wr recv_wr";
    swept_after(
        c"Queue::send+recv",
        faults,
        || deep_loopback(rig),
        |queue| carry(&queue, &queue),
    )
}

fn datagrams(rig: &Rig) -> Result {
    let path = swept(c"Path::loopback", c"query_port", || rig.path())?;
    let address = swept(c"Address::new", c"memory create_ah", || {
        Address::new(&rig.domain, &path)
    })?;
    let new_queue = || rig.queue().datagram(1, QKEY);
    let faults = c"memory create_cq create_qp modify_qp";
    let mut first = Some(swept(c"QueueBuilder::datagram", faults, new_queue)?);
    let prepare = || {
        let queue = first.take().map_or_else(new_queue, Ok)?;
        let arrival = receive(&queue, 64)?;
        Ok((queue, arrival, filled(8, FILL)?))
    };
    let received = swept_after(
        c"Queue::send_to",
        c"dma_map send_wr",
        prepare,
        |(queue, arrival, message)| {
            let to = destination(&address, queue.number());
            wait(|promise| queue.send_to(message, &to, move |sent, _| promise.keep(sent)))??;
            arrival.wait(limit())?
        },
    )?;
    ensure!(received.get(GRH_BYTES..).is_some_and(is_filled));
    Ok(())
}

fn fresh_address(rig: &Rig) -> Result<SocketAddr> {
    Ok((rig.own_ip()?, fresh_port()).into())
}

/// A failure leaves the port free, and the listener that follows takes it.
fn listeners(rig: &Rig) -> Result {
    let address = fresh_address(rig)?;
    let bind = || Listener::bind(&rig.client, address, |_| Ok(()));
    let _listener = swept(c"Listener::bind", c"memory", bind)?;
    ensure!(bind().err() == Some(EADDRINUSE));
    let id = swept(c"CmId::resolve", c"memory", || {
        CmId::resolve(&rig.client, address)
    })?;
    ensure!(swept(c"CmId::device", c"none", || id.device())? == rig.device);
    swept(c"CmId::path", c"none", || id.path()).map(drop)
}

fn ports(rig: &Rig) -> Result {
    let query = || rig.device.query_port(PORT);
    let port = swept(c"Device::query_port", c"memory query_port", query)?;
    ensure!(port.gids.len() == 1 && port.pkeys.len() == 3);
    Ok(())
}

/// A failure leaves both ports free. A rejection that is lost still ends the request.
fn cm_options(rig: &Rig) -> Result {
    let net = swept(c"NetNamespace::current", c"none", NetNamespace::current)?;
    let (address, source) = (fresh_address(rig)?, fresh_address(rig)?);
    let (options, requests) = (|| CmId::builder(&rig.client).net(&net), Mailbox::new()?);
    let _listener = swept(c"CmBuilder::listen", c"memory", || {
        let post = requests.sender();
        options().listen(address, move |request| {
            post(request);
            Ok(())
        })
    })?;
    let resolve = || options().source(source).resolve(address);
    swept(c"CmBuilder::resolve", c"memory", resolve)?.destroy();

    let prepare = || {
        let queue = rig
            .queue()
            .connected(&CmId::resolve(&rig.client, address)?)?;
        let peer = queue.clone();
        let outcome = spawn(move || peer.connect(&[]))?;
        Ok((requests.take()?, queue, outcome))
    };
    let mut last = None;
    let reject = |(request, queue, outcome): (CmId, Queue, _)| {
        let rejected = request.reject(b"no");
        ensure!(!request.is_live());
        // The peer would repeat a request whose rejection it has not seen.
        rejected.inspect_err(|_| queue.destroy_async())?;
        last = Some(outcome);
        Ok(())
    };
    swept_after(c"CmId::reject", c"memory", prepare, reject)?;
    ensure!(last.ok_or(EINVAL)?.take()? == Err(ECONNREFUSED));
    Ok(())
}

fn connections(rig: &Rig) -> Result {
    let address = fresh_address(rig)?;
    // Unlike a mailbox, it needs no memory to take the queue.
    let accepted = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
    let (domain, post) = (rig.domain.clone(), accepted.clone());
    let cq = Cq::new(&rig.device, 64, Poll::Workqueue)?;
    let its_cq = cq.clone();
    // The handler runs in the background, so that those faults also reach the accept.
    let _listener = Listener::bind(&rig.client, address, move |request| {
        let builder = Queue::builder(&domain)
            .send_depth(1)
            .recv_depth(1)
            .cq(&its_cq);
        let queue = builder.connected(&request)?;
        queue.accept(&[])?;
        *post.lock() = Some(queue);
        Ok(())
    })?;
    let builder = || {
        Queue::builder(&rig.domain)
            .send_depth(1)
            .recv_depth(1)
            .cq(&cq)
    };
    let id = CmId::resolve(&rig.client, address)?;
    let mut first = Some(swept(c"QueueBuilder::connected", c"memory", || {
        builder().connected(&id)
    })?);
    let prepare = || {
        first.take().map_or_else(
            || builder().connected(&CmId::resolve(&rig.client, address)?),
            Ok,
        )
    };
    let ours = swept_after(
        c"Queue::connect+accept",
        c"memory background",
        prepare,
        |queue| queue.connect(&[]).map(|()| queue),
    )?;
    eventually(|| accepted.lock().is_some());
    let theirs = accepted.lock().take();
    carry(&ours, &theirs.ok_or(ENOTCONN)?)
}
