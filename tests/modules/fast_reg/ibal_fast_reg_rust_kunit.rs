// SPDX-License-Identifier: GPL-2.0

//! Fast registration from safe Rust, on rxe, siw and both devices of the mock provider.

#[path = "../common/rig.rs"]
mod rig;
#[path = "../common/user_mapping.rs"]
mod user_mapping;

use core::net::Ipv4Addr;
use ibal::{
    Access, Buffer, Client, CmId, Demand, Destroy, Device, Domain, Exposed, FastRegPool, Listener,
    MapOptions, Mapped, Memory, MrWaiter, Object, Queue, Received, Remote,
};
use kernel::{page::Page, prelude::*};
use rig::{eventually, Mailbox};

module! {
    type: FastRegTest,
    name: "ibal_fast_reg_rust_kunit",
    description: "Tests of ibal's fast registration from Rust",
    license: "GPL",
}

struct FastRegTest;

impl kernel::Module for FastRegTest {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

const SIW_ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const SEND_DEPTH: u32 = 12;
/// It takes three MRs. A bounce buffer could part a tail of less than a page from the rest.
const LONG: usize = 10 * 4096;

/// Fails the test for one device, and says where.
macro_rules! ensure {
    ($condition:expr) => {
        if !$condition {
            pr_err!("line {}: {}\n", line!(), stringify!($condition));
            return Err(EPROTO);
        }
    };
}

mod integrity;
mod user_memory;

/// What a peer is told of one MR.
type Extent = (Remote, u32);

/// A queue of ours, and the peer's end of it.
struct Link {
    ours: Queue,
    peer: Queue,
}

struct Rig<'a> {
    client: &'a Client,
    domain: Domain,
    pool: FastRegPool,
}

/// The outcome of an operation, once its closure has been called.
fn wait<T: Unpin + Send + 'static>(start: impl FnOnce(Mailbox<T>) -> Result) -> Result<T> {
    let outcome = Mailbox::new()?;
    start(outcome.clone())?;
    outcome.take()
}

fn pattern(len: usize, seed: u8) -> Result<Buffer> {
    let mut buffer = Buffer::paged(len)?;
    buffer
        .iter_mut()
        .enumerate()
        .for_each(|(at, byte)| *byte = (at % 251) as u8 ^ seed);
    Ok(buffer)
}

impl Rig<'_> {
    fn link(&self) -> Result<Link> {
        let builder = |domain| Queue::builder(domain).send_depth(SEND_DEPTH).recv_depth(8);
        match builder(&self.domain).loopback(1) {
            Err(EOPNOTSUPP) => {}
            queue => {
                return queue.map(|ours| Link {
                    peer: ours.clone(),
                    ours,
                })
            }
        }
        static PORTS: rig::Counter = rig::Counter::new();
        let address = (SIW_ADDRESS, 7300 + PORTS.bump() as u16).into();
        let accepted = Mailbox::new()?;
        let (domain, post) = (self.domain.clone(), accepted.clone());
        let _listener = Listener::bind(self.client, address, move |id| {
            let peer = Queue::builder(&domain).connected(&id)?;
            peer.accept(&[]).map(|()| post.post(peer))
        })?;
        let ours = builder(&self.domain).connected(&CmId::resolve(self.client, address)?)?;
        ours.connect(&[])?;
        Ok(Link {
            ours,
            peer: accepted.take()?,
        })
    }

    fn map<M: Memory>(&self, memory: M, options: impl Into<MapOptions>) -> Result<Mapped<M>> {
        Ok(self.pool.map_wait(memory, options, None, None)?)
    }

    /// Returns what the peer was told, beside the memory.
    fn expose<M: Memory + Unpin>(
        &self,
        link: &Link,
        memory: M,
        access: Access,
    ) -> Result<(Exposed<M>, KVec<Extent>)> {
        self.expose_mapped(link, self.map(memory, access)?)
    }

    fn expose_mapped<M: Send + Unpin + 'static>(
        &self,
        link: &Link,
        mapped: Mapped<M>,
    ) -> Result<(Exposed<M>, KVec<Extent>)> {
        let mut remotes = KVec::new();
        mapped
            .remotes()
            .try_for_each(|remote| remotes.push(remote, GFP_KERNEL))?;
        link.peer.recv(Buffer::new(8)?, |_, _| ())?;
        let exposed = wait(|done| {
            Ok(link
                .ours
                .send_exposing(mapped, Buffer::new(1)?, move |outcome, _| {
                    done.post(outcome)
                })?)
        })?;
        Ok((exposed?, remotes))
    }

    fn peer_reads(&self, link: &Link, (from, len): Extent) -> Result<Buffer> {
        let sink = self.map(Buffer::paged(len as usize)?, Access::ReadInto)?;
        Ok(wait(|done| {
            Ok(link
                .peer
                .read_into(sink, from, move |read| done.post(read))?)
        })??)
    }

    /// On a link of its own, since a refusal ends one.
    fn is_dead(&self, remote: Extent) -> Result<bool> {
        let link = self.link()?;
        self.peer_replies(&link, None)?;
        Ok(self.peer_reads(&link, remote).is_err())
    }

    /// After a message from us, as iWARP wants, the peer sends one that may invalidate `rkey`.
    fn peer_replies(&self, link: &Link, rkey: Option<u32>) -> Result<Received> {
        wait(|done| {
            link.peer
                .recv(Buffer::new(8)?, move |received, _| done.post(received))?;
            Ok(link.ours.send(Buffer::new(1)?, |_, _| ())?)
        })??;
        wait(|done| {
            link.ours
                .recv(Buffer::new(8)?, move |received, _| done.post(received))?;
            Ok(match rkey {
                Some(rkey) => link
                    .peer
                    .send_and_invalidate(Buffer::new(1)?, rkey, |_, _| ()),
                None => link.peer.send(Buffer::new(1)?, |_, _| ()),
            }?)
        })?
    }
}

fn finish<M: Send + Unpin + 'static>(exposed: Exposed<M>) -> Result<M> {
    Ok(wait(|done| {
        Ok(exposed.finish(move |memory| done.post(memory))?)
    })??)
}

fn on_each_device(test: impl Fn(&Rig<'_>) -> Result) -> Result {
    let client = Client::open(
        kernel::module::this_module::<FastRegTest>(),
        c"fast_reg_test",
        (),
    )?;
    let run = |device: &Device| {
        let domain = Domain::new(device)?;
        let pool = FastRegPool::builder(&domain)
            .min(8)
            .max(8)
            .max_pages(4)
            .build()?;
        test(&Rig {
            client: &client,
            domain,
            pool,
        })
    };
    let failed = |device: &Device, error: &Error| pr_err!("on {}: {:?}\n", device, error);
    let passed = client
        .devices()
        .filter(|device| {
            run(device)
                .inspect_err(|error| failed(device, error))
                .is_ok()
        })
        .count();
    client.close();
    (passed == 4).then_some(()).ok_or(EPROTO)
}

#[kunit_tests(ibal_fast_reg)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_reads_and_writes_until_the_invalidation() -> Result {
        on_each_device(|rig| {
            let link = rig.link()?;
            let (exposed, remotes) = rig.expose(&link, pattern(LONG, 1)?, Access::PeerReadWrite)?;
            let (old, new, mut at) = (pattern(LONG, 1)?, pattern(LONG, 2)?, 0);
            ensure!(remotes.len() == 3);
            for &(remote, len) in &remotes {
                ensure!(*rig.peer_reads(&link, (remote, len))? == old[at..][..len as usize]);
                let part = MapOptions::from(Access::WriteFrom)
                    .offset(at)
                    .size(len as usize);
                let source = rig.map(pattern(LONG, 2)?, part)?;
                wait(|done| {
                    Ok(link
                        .peer
                        .write_from(source, remote, move |written| done.post(written))?)
                })??;
                at += len as usize;
            }
            rig.peer_replies(&link, None)?;
            ensure!(*finish(exposed)? == *new);
            ensure!(rig.is_dead(remotes[2])?);
            Ok(())
        })
    }

    #[test]
    fn map_wait_gets_the_mrs_that_bouncing_adds() -> Result {
        const OFFSET: usize = 100;
        let past_demand = rig::Counter::new();
        on_each_device(|rig| {
            let options = MapOptions::from(Access::PeerRead).offset(OFFSET);
            let mut pages = KVec::new();
            for _ in 0..2 {
                pages.push(Page::alloc_page(GFP_KERNEL)?, GFP_KERNEL)?;
            }
            // Neighbours bounce as one, so both orders are tried.
            for _ in 0..2 {
                ensure!(rig.pool.demand(&pages, options)?.count == 1);
                let mapped = rig.map(pages, options)?;
                ensure!(mapped.size() == 2 * 4096 - OFFSET);
                if mapped.remotes().count() > 1 {
                    past_demand.bump();
                }
                pages = mapped.cancel();
                pages.reverse();
            }
            Ok(())
        })?;
        assert!(past_demand.get() != 0);
        Ok(())
    }

    #[test]
    fn f7_only_a_fresh_invalidation_of_its_own_key_counts() -> Result {
        on_each_device(|rig| {
            let link = rig.link()?;
            let (mut a, of_a) = rig.expose(&link, pattern(64, 1)?, Access::PeerRead)?;
            let (mut b, of_b) = rig.expose(&link, pattern(64, 2)?, Access::PeerRead)?;
            let reply = rig.peer_replies(&link, Some(of_b[0].0.rkey))?;
            ensure!(a.note(&reply) == Err(ENOKEY) && b.note(&reply).is_ok());
            let at_once = Mailbox::new()?;
            let post = at_once.clone();
            b.finish(move |memory| post.post(memory.is_ok()))?;
            let is_iwarp = link.ours.number() != link.peer.number();
            ensure!((is_iwarp || at_once.count() == 1) && at_once.take()?);
            ensure!(rig.peer_reads(&link, of_a[0]).is_ok());
            finish(a)?;

            // Brings the same key round again, and replays the old message.
            let (mut again, mut others) = (None, KVec::new());
            while again.is_none() {
                let mapped = rig.pool.get(0)?.map(Buffer::new(8)?, Access::PeerRead)?;
                let difference = mapped
                    .remotes()
                    .next()
                    .map(|(remote, _)| remote.rkey ^ of_b[0].0.rkey);
                match difference {
                    Some(0) => again = Some(mapped),
                    Some(256..) => others.push(mapped, GFP_KERNEL)?,
                    _ => {}
                }
            }
            let mapped = again.ok_or(EPROTO)?;
            link.peer.recv(Buffer::new(8)?, |_, _| ())?;
            let mut c = wait(|done| {
                Ok(link
                    .ours
                    .send_exposing(mapped, Buffer::new(1)?, move |outcome, _| {
                        done.post(outcome)
                    })?)
            })??;
            ensure!(c.note(&reply) == Err(ENOKEY));
            finish(c).map(drop)
        })
    }

    #[test]
    fn f8_revoking_or_dropping_kills_the_key_and_spares_the_queue() -> Result {
        on_each_device(|rig| {
            let link = rig.link()?;
            let (exposed, first) = rig.expose(&link, pattern(64, 1)?, Access::PeerRead)?;
            ensure!(*exposed.revoke()? == *pattern(64, 1)?);
            let mut pages = KVec::new();
            pages.push(Page::alloc_page(GFP_KERNEL)?, GFP_KERNEL)?;
            let (exposed, second) = rig.expose(&link, pages, Access::PeerRead)?;
            wait(|done| Ok(exposed.revoke_then(move |memory| done.post(memory))?))??;
            let (exposed, third) = rig.expose(&link, pattern(64, 1)?, Access::PeerRead)?;
            drop(exposed);
            // All eight are there only once the dropped one has been destroyed and replaced.
            drop(
                rig.pool
                    .get_wait(Demand { count: 8, pages: 0 }, None, None)?,
            );
            ensure!(rig.is_dead(first[0])? && rig.is_dead(second[0])? && rig.is_dead(third[0])?);
            rig.peer_replies(&link, None).map(drop)
        })
    }

    #[test]
    fn f6_a_full_queue_pushes_back_and_never_holds_up_an_invalidation() -> Result {
        on_each_device(|rig| {
            let link = rig.link()?;
            let mut open = KVec::new();
            for _ in 0..2 {
                open.push(
                    rig.expose(&link, pattern(LONG, 1)?, Access::PeerRead)?.0,
                    GFP_KERNEL,
                )?;
            }
            if let Ok(tiny) = Queue::builder(&rig.domain).send_depth(2).loopback(1) {
                let mapped = rig.map(Buffer::new(8)?, Access::PeerRead)?;
                let refused = tiny.send_exposing(mapped, Buffer::new(1)?, |_, _| ()).err();
                ensure!(refused.map(|refused| refused.error) == Some(ENOSPC));
            }
            // Six of the twelve slots are kept for the invalidations, and this takes seven.
            let other = FastRegPool::builder(&rig.domain).max_pages(4).build()?;
            let demand = Demand { count: 3, pages: 0 };
            let mapped = other
                .get_many(demand)?
                .map(pattern(LONG, 1)?, Access::PeerRead)?;
            let refused = link
                .ours
                .send_exposing(mapped, Buffer::new(1)?, |_, _| ())
                .err()
                .ok_or(EPROTO)?;
            ensure!(refused.error == EAGAIN);
            open.into_iter()
                .try_for_each(|exposed| finish(exposed).map(drop))?;

            let (mapped, message) = refused.memory;
            link.peer.recv(Buffer::new(8)?, |_, _| ())?;
            let retried = wait(|done| {
                Ok(link
                    .ours
                    .send_exposing(mapped, message, move |outcome, _| done.post(outcome))?)
            })?;
            finish(retried?).map(drop)
        })
    }

    #[test]
    fn the_keys_of_a_destroyed_queue_are_dead_under_their_handles() -> Result {
        on_each_device(|rig| {
            let link = rig.link()?;
            let (exposed, remotes) = rig.expose(&link, pattern(64, 1)?, Access::PeerRead)?;
            link.ours.destroy();
            ensure!(rig.is_dead(remotes[0])?);
            let refused = exposed.finish(drop).err().ok_or(EPROTO)?;
            ensure!(refused.error == ENODEV && refused.memory.revoke().is_ok());
            Ok(())
        })
    }

    #[test]
    fn a_reserve_is_kept_from_others_and_a_waiter_is_called() -> Result {
        on_each_device(|rig| {
            let pool = FastRegPool::builder(&rig.domain)
                .min(1)
                .max(2)
                .max_pages(1)
                .build()?;
            let (reserve, one) = (pool.reserve(1)?, Demand { count: 1, pages: 0 });
            let answers = Mailbox::new()?;
            let post = answers.clone();
            let waiter = MrWaiter::new(&pool, move |mrs| post.post(mrs))?;
            let shared = waiter.get(one)?;
            ensure!(shared.is_some() && waiter.get(one)?.is_none());
            let own = reserve.get(0)?;
            drop(shared);
            ensure!(answers.take()??.count() == 1);

            let gone = Mailbox::new()?;
            let post = gone.clone();
            reserve.when_released(move || post.post(()))?;
            drop(reserve);
            ensure!(own.map(Buffer::new(8)?, Access::WriteFrom).is_ok());
            ensure!(eventually(|| gone.count() == 1));
            Ok(())
        })
    }
}
