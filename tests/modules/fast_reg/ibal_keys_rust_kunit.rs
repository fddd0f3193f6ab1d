// SPDX-License-Identifier: GPL-2.0

//! Remote invalidations that are handled late, when their keys have come round.

#[path = "../common/rig.rs"]
mod rig;

use rig::*;

test_module!(
    "ibal_keys_rust_kunit",
    "Tests of late invalidations, from Rust"
);

const KEYS: usize = 256;
const IOS: usize = 2;
const CHANNELS: usize = 3;
const BACKLOG: usize = 4;

/// A queue that is its own peer, and whose completions the test can hold up.
struct Channel {
    queue: Queue,
    /// Ends the callback behind which the completions wait.
    resume: Option<Mailbox<()>>,
    received: Mailbox<Result<Received>>,
    /// The keys that the peer invalidated, and that are not yet taken from `received`.
    backlog: KVec<u32>,
}

struct Io {
    exposed: Exposed<Buffer>,
    remote: Remote,
    channel: usize,
}

impl Channel {
    fn new(rig: &Rig) -> Result<Self> {
        Ok(Self {
            queue: rig.queue().send_depth(32).recv_depth(32).loopback(PORT)?,
            resume: None,
            received: Mailbox::new()?,
            backlog: KVec::new(),
        })
    }

    fn stall(&mut self) -> Result {
        if self.resume.is_none() {
            let (resume, entered) = (Mailbox::new()?, Mailbox::new()?);
            let (enter, resumed) = (entered.sender(), resume.clone());
            self.resume = Some(resume);
            self.queue.recv(Buffer::new(8)?, move |_, _| {
                enter(());
                let _ = resumed.take();
            })?;
            self.queue.send(Buffer::new(1)?, |_, _| ())?;
            entered.take()?;
        }
        Ok(())
    }

    fn resume(&mut self) {
        self.resume.take().inspect(|resume| resume.post(()));
    }

    /// The peer invalidates `rkey`, which an MR must hold.
    fn invalidate(&mut self, rkey: u32) -> Result {
        let post = self.received.sender();
        self.queue.recv(Buffer::new(8)?, move |got, _| post(got))?;
        self.queue
            .send_and_invalidate(Buffer::new(1)?, rkey, |_, _| ())?;
        Ok(self.backlog.push(rkey, GFP_KERNEL)?)
    }

    fn next_receive(&mut self) -> Result<Option<Received>> {
        self.resume();
        self.backlog
            .pop()
            .map(|_| self.received.take()?)
            .transpose()
    }

    /// What was held up is handled only once the registration has been posted.
    fn expose(&mut self, mapped: Mapped<Buffer>) -> Result<Exposed<Buffer>> {
        let (done, sent) = Pending::new()?;
        self.queue.recv(Buffer::new(8)?, |_, _| ())?;
        self.queue
            .send_exposing(mapped, Buffer::new(1)?, |sent, _| done.keep(sent))?;
        self.resume();
        Ok(sent.wait(limit())??)
    }

    /// Returns whether that took a local invalidation.
    fn finish(&mut self, exposed: Exposed<Buffer>) -> Result<bool> {
        // With its completions held up, only a call that posts nothing can end at once.
        self.stall()?;
        let done = Mailbox::new()?;
        exposed.finish(done.sender())?;
        let posted = done.count() == 0;
        self.resume();
        done.take()??;
        Ok(posted)
    }

    /// Runs I/Os that the peer invalidates, over that many `keys`. Returns their local invalidations.
    fn answered_ios(&mut self, pool: &FastRegPool, keys: usize) -> Result<usize> {
        let mut local = 0;
        for _ in 0..keys / 16 {
            let (mapped, remote) = map_until(pool, 15, |_| false)?;
            let mut exposed = self.expose(mapped)?;
            self.invalidate(remote.rkey)?;
            exposed.note(&self.next_receive()?.ok_or(EPROTO)?)?;
            local += usize::from(self.finish(exposed)?);
        }
        Ok(local)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.resume();
    }
}

fn pool_of(rig: &Rig, mrs: usize) -> Result<FastRegPool> {
    let pool = FastRegPool::builder(&rig.domain).max_pages(1);
    pool.min(mrs as u32).max(mrs as u32).build()
}

/// Cancels up to `skipped` mappings, which costs less than as many I/Os, until a key is `wanted`.
fn map_until(
    pool: &FastRegPool,
    mut skipped: usize,
    wanted: impl Fn(u32) -> bool,
) -> Result<(Mapped<Buffer>, Remote)> {
    let mut memory = filled(8, 0)?;
    loop {
        let mapped = pool.get(0)?.map(memory, Access::PeerWrite)?;
        let (remote, _) = mapped.remotes().next().ok_or(EPROTO)?;
        if skipped == 0 || wanted(remote.rkey) {
            return Ok((mapped, remote));
        }
        (memory, skipped) = (mapped.cancel(), skipped - 1);
    }
}

fn finish(exposed: Exposed<Buffer>) -> Result<Buffer> {
    Ok(wait(|done| exposed.finish(|memory| done.keep(memory)))??)
}

fn refuses_writes(rig: &Rig, remote: Remote) -> Result<bool> {
    let written = rdma_write(&rig.loopback()?, remote, &[0xee]);
    Ok(written == Err(EACCES) || written == Err(ECANCELED))
}

/// No key works but those of `ios`.
fn try_every_key(ios: &[Option<Io>; IOS]) -> Result {
    type OpenKeys = unsafe extern "C" fn(*mut u32, c_int) -> c_int;
    let mut keys = [0; IOS];
    // SAFETY: That is the function's type, and there is room for that many keys.
    let open = unsafe {
        with_mock(c"ibal_mock_open_keys", |open: OpenKeys| {
            open(keys.as_mut_ptr(), IOS as c_int)
        })
    };
    for key in keys.get(..open.ok_or(ENODEV)? as usize).ok_or(EBADMSG)? {
        ensure!(ios.iter().flatten().any(|io| io.remote.rkey == *key));
    }
    Ok(())
}

/// A peer that delays, repeats and misdirects invalidations, and a ULP that believes them all.
struct Model {
    random: Random,
    pool: FastRegPool,
    channels: [Channel; CHANNELS],
    ios: [Option<Io>; IOS],
    /// The key that each MR holds, or 0.
    held: [u32; IOS],
    /// Every receive so far. Each is shown to each I/O with its key.
    receives: KVec<Received>,
    /// I/Os under a key whose earlier invalidation was still to be handled.
    collisions: usize,
    /// I/Os that took no local invalidation.
    spared: usize,
}

impl Model {
    /// Skips some keys, but none that a waiting message names: that goes to the message's queue.
    fn start(&mut self, slot: usize) -> Result {
        let skipped = match self.random.below(16) {
            0 => KEYS - 1,
            _ => self.random.below(48),
        };
        let awaiting = |rkey| {
            self.channels
                .iter()
                .position(|it| it.backlog.contains(&rkey))
        };
        let (mapped, remote) = map_until(&self.pool, skipped, |rkey| awaiting(rkey).is_some())?;
        let late = awaiting(remote.rkey);
        let mr = usize::from(self.held[0] != 0 && self.held[0] >> 8 != remote.rkey >> 8);
        // The first channel is never held up, so that the others can stay so.
        let free =
            Some(self.random.below(CHANNELS)).filter(|at| self.channels[*at].resume.is_none());
        let channel = late.or(free).unwrap_or(0);
        let early = self.held[mr] == remote.rkey;
        if early {
            self.delay(channel, remote.rkey)?;
        }
        self.collisions += usize::from(early || late.is_some());
        let exposed = self.channels[channel].expose(mapped)?;
        self.held[mr] = remote.rkey;
        self.ios[slot] = Some(Io {
            exposed,
            remote,
            channel,
        });
        self.deliver(channel)
    }

    fn delay(&mut self, channel: usize, rkey: u32) -> Result {
        let channel = &mut self.channels[channel];
        if channel.backlog.len() == BACKLOG {
            return Ok(());
        }
        channel.stall()?;
        channel.invalidate(rkey)
    }

    fn deliver(&mut self, channel: usize) -> Result {
        while let Some(received) = self.channels[channel].next_receive()? {
            self.receives.push(received, GFP_KERNEL)?;
        }
        Ok(())
    }

    fn finish(&mut self, mut io: Io, answered: bool) -> Result {
        if answered {
            self.channels[io.channel].invalidate(io.remote.rkey)?;
        }
        self.deliver(io.channel)?;
        for received in &self.receives {
            if received.invalidated() == Some(io.remote.rkey) {
                let _ = io.exposed.note(received);
            }
        }
        self.spared += usize::from(!self.channels[io.channel].finish(io.exposed)?);
        try_every_key(&self.ios)
    }

    fn step(&mut self, rig: &Rig) -> Result {
        let (roll, slot) = (self.random.below(8), usize::from(self.random.below(4) == 0));
        let any_key = self.held[self.random.below(IOS)];
        if roll == 0 && any_key != 0 {
            let channel = 1 + self.random.below(CHANNELS - 1);
            return self.delay(channel, any_key);
        }
        let Some(io) = self.ios[slot].take() else {
            return self.start(slot);
        };
        let remote = io.remote;
        self.finish(io, roll > 2)?;
        ensure!(self.random.below(32) != 0 || refuses_writes(rig, remote)?);
        Ok(())
    }
}

#[kunit_tests(ibal_fast_reg_keys)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_invalidation_leaves_the_key_to_a_local_one() -> Result {
        on_device_and_mocks(|rig| {
            let pool = pool_of(rig, 1)?;
            let (mut slow, mut other) = (Channel::new(rig)?, Channel::new(rig)?);
            let (mapped, first) = map_until(&pool, 0, |_| false)?;
            finish(slow.expose(mapped)?)?;
            slow.stall()?;
            slow.invalidate(first.rkey)?;
            // Its completion is held up, so a second message shows when the first has been executed.
            let second_pool = pool_of(rig, 1)?;
            let (mapped, witness) = map_until(&second_pool, 0, |_| false)?;
            let exposed = other.expose(mapped)?;
            slow.invalidate(witness.rkey)?;
            ensure!(eventually(|| refuses_writes(rig, witness) == Ok(true)));
            finish(exposed)?;

            ensure!(other.answered_ios(&pool, KEYS - 16)? == 0);
            let (mapped, again) = map_until(&pool, 15, |_| false)?;
            ensure!(again.rkey == first.rkey);
            let mut exposed = slow.expose(mapped)?;
            exposed.note(&slow.next_receive()?.ok_or(EPROTO)?)?;
            let memory = finish(exposed)?;
            ensure!(refuses_writes(rig, again)? && memory[0] == 0);
            Ok(())
        })
    }

    #[test]
    fn a_queue_with_traffic_needs_no_local_invalidation() -> Result {
        on_devices(&[MOCK_IOMMU], &|rig| {
            let pool = pool_of(rig, 1)?;
            let (mut busy, mut idle) = (Channel::new(rig)?, Channel::new(rig)?);
            ensure!(busy.answered_ios(&pool, 2 * KEYS)? == 0);
            ensure!(idle.answered_ios(&pool, 2 * KEYS)? == 2);
            Ok(())
        })
    }

    #[test]
    fn no_delayed_repeated_or_misdirected_invalidation_opens_memory() -> Result {
        on_devices(&[MOCK_IOMMU], &|rig| {
            let mut model = Model {
                random: Random(15),
                pool: pool_of(rig, IOS)?,
                channels: [Channel::new(rig)?, Channel::new(rig)?, Channel::new(rig)?],
                ios: [const { None }; IOS],
                held: [0; IOS],
                receives: KVec::new(),
                collisions: 0,
                spared: 0,
            };
            (0..400).try_for_each(|_| model.step(rig))?;
            pr_info!(
                "{} collisions, {} I/Os spared\n",
                model.collisions,
                model.spared
            );
            ensure!(model.collisions > 10 && model.spared > 10);
            Ok(())
        })
    }
}
