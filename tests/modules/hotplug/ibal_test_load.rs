// SPDX-License-Identifier: GPL-2.0

//! A ULP that keeps devices busy, ignores removal, and holds all its handles until it unloads.
//!
//! It takes the device under test and the siw link, or every device if none is under test.
//! On each, a loopback queue carries checked messages, and a thread makes and destroys
//! objects. The thread logs its figures once calls have begun to fail.

#[path = "../common/rig.rs"]
mod rig;

use rig::*;

test_module!(
    "ibal_test_load",
    "A busy ULP for ibal's hot-plug tests",
    Load = Load::new()
);

const IN_FLIGHT: usize = 2;

static THREADS_STARTED: Counter = Counter::new();

struct Traffic {
    queue: Queue,
    messages: Counter,
    wrong: Counter,
    /// Operations accepted, and closures called.
    posted: Counter,
    completed: Counter,
}

fn exchange(traffic: Arc<Traffic>, mut message: Buffer, inbox: Buffer) {
    message.fill(0x5a);
    let (receiver, sender) = (traffic.clone(), traffic.clone());
    let received = traffic.queue.recv(inbox, move |outcome, mut inbox| {
        receiver.completed.bump();
        if outcome.is_err() {
            return;
        }
        if *inbox != [0x5a; 64] {
            receiver.wrong.bump();
        }
        receiver.messages.bump();
        inbox.fill(0);
        // Leaves the guest's CPUs some time for the test itself.
        sleep_ms(20);
        if let Ok(message) = Buffer::new(64) {
            exchange(receiver, message, inbox);
        }
    });
    let sent = traffic.queue.send(message, move |_, _| {
        sender.completed.bump();
    });
    for () in [received, sent].iter().flatten() {
        traffic.posted.bump();
    }
}

fn start_traffic(domain: &Domain) -> Result<Arc<Traffic>> {
    let traffic = Traffic {
        queue: Queue::builder(domain)
            .send_depth(16)
            .recv_depth(4)
            .loopback(1)?,
        messages: Counter::new(),
        wrong: Counter::new(),
        posted: Counter::new(),
        completed: Counter::new(),
    };
    let traffic = Arc::new(traffic, GFP_KERNEL)?;
    for _ in 0..IN_FLIGHT {
        exchange(traffic.clone(), Buffer::new(64)?, Buffer::new(64)?);
    }
    Ok(traffic)
}

fn churn(device: &Device, random: &mut Random) -> Result {
    let domain = [Domain::new, Domain::shared][random.below(2)](device)?;
    let cq = Cq::new(device, 2, Poll::Softirq)?;
    // iWARP has no such queue, and a removal takes the port's addresses away.
    let _queue = Queue::builder(&domain)
        .cq(&cq)
        .send_depth(1)
        .recv_depth(1)
        .datagram(PORT, 1);
    match random.below(4) {
        0 => domain.destroy(),
        1 => cq.destroy(),
        2 => domain.destroy_async(),
        _ => {}
    }
    Ok(())
}

fn work(device: Device, kept: &Mailbox<(Domain, Option<Arc<Traffic>>)>) -> Result {
    let domain = Domain::new(&device)?;
    let mut traffic = None;
    // The port gets its addresses some time after the device arrives.
    eventually(|| match start_traffic(&domain) {
        Ok(started) => traffic.insert(started).queue.is_live(),
        Err(error) => error == EOPNOTSUPP || error == ENODEV,
    });
    let mut random = Random(THREADS_STARTED.get() as u64);
    let mut rounds = 0;
    let error = loop {
        if let Err(error) = churn(&device, &mut random) {
            break error;
        }
        rounds += 1;
        if rounds >= 3 && traffic.iter().all(|traffic| traffic.messages.get() != 0) {
            pr_info!("busy on {}\n", device);
            rounds = i32::MIN;
        }
        sleep_ms(60);
    };
    domain.destroy();
    let settled = traffic.iter().all(|traffic| {
        traffic.wrong.get() == 0 && eventually(|| traffic.posted.get() == traffic.completed.get())
    });
    pr_info!(
        "ended on {} with {}, settled={}\n",
        device,
        error.to_errno(),
        settled
    );
    kept.post((domain, traffic));
    Ok(())
}

struct Worker(Mailbox<(Domain, Option<Arc<Traffic>>)>);

impl ClientOps for Worker {
    fn add(&self, device: &Device) {
        let chosen = [env().device(), env().siw_device()];
        if !env().device().is_empty() && !chosen.iter().any(|name| is_named(device, name)) {
            return;
        }
        let (device, kept) = (device.clone(), self.0.clone());
        let started = spawn(move || {
            if let Err(error) = work(device, &kept) {
                pr_err!("cannot work: {}\n", error.to_errno());
            }
        });
        if started.is_ok() {
            THREADS_STARTED.bump();
        }
    }
}

struct Load(Option<Client>);

impl Load {
    fn new() -> Result<Self> {
        Ok(Self(Some(open_client(c"load", Worker(Mailbox::new()?))?)))
    }
}

/// The threads end once their calls fail.
impl Drop for Load {
    fn drop(&mut self) {
        if let Some(client) = self.0.take() {
            client.close();
        }
    }
}
