// SPDX-License-Identifier: GPL-2.0

//! The object in the tree that owns a [`Pool`] of messages, and its builder.

use super::{Message, MessageOps};
use crate::{
    object::{impl_object, Handle, Kind, Node, NodeBuilder, Resource},
    pool::{FreeList, Pool, PoolLimits},
    sys::{log_err, msecs},
    verbs::{kinds, stop_queues, Buffer, Domain},
};
use kernel::{fmt, prelude::*, sync::Arc, time::Delta};
use pin_init::pin_init_scope;

const DEFAULT_MAX: u32 = 4096;
const GROW: usize = 16;

pub(crate) struct MessagePoolInner {
    node: Arc<Node>,
    domain: Arc<Node>,
    free_list: Arc<FreeList<MessageOps>>,
    size: usize,
}

impl Resource for MessagePoolInner {
    fn kind() -> Kind {
        kinds::MESSAGE_POOL
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn last_put(&self) -> bool {
        self.free_list.pool().close_when_idle()
    }

    fn refuse(&self) {
        self.free_list.pool().refuse();
    }

    fn stop(&self) {
        let pool = self.free_list.pool();
        // With messages out, the domain is being torn down. But dropping the last handle meanwhile
        // starts a teardown of the pool alone, which would not wait for the domain's queues.
        if !pool.try_close() {
            let posts = |node: &Arc<Node>| [kinds::QUEUE.tag, kinds::SRQ.tag].contains(&node.tag());
            let queues = || self.domain.dependents().filter(posts);
            stop_queues(&|visit| queues().for_each(visit), || ());
        }
        pool.stop();
    }

    fn release(&self) {
        self.free_list.pool().release();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PoolLimits { min, max, .. } = self.free_list.pool().limits();
        write!(f, " size={} min={min} max={max}", self.size)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.free_list.pool().stats().report(report);
    }
}

/// A bounded supply of [`Message`]s of one size, shared by all the queues of a [`Domain`].
///
/// It lives until its last handle and its last message are dropped, or its domain is torn down.
///
/// # Examples
///
/// Send one message into another:
///
/// ```
/// # let (domain, queue, timeout) = (&rig.domain, loopback(rig)?, limit());
/// let pool = MessagePool::builder(domain, 64).min(2).max(2).build()?;
///
/// let (promise, arrival) = Pending::new()?;
/// queue.recv(pool.get()?, |received, inbox| promise.keep(received.map(|_| inbox)))?;
///
/// let mut message = pool.get()?;
/// message.extend_from_slice(b"ping")?;
/// assert_eq!(pool.get().err(), Some(EAGAIN));
/// queue.post(wr::send(message), |_sent, _message| ())?;
/// assert_eq!(&*arrival.wait(timeout)??, b"ping");
/// ```
#[derive(Clone)]
pub struct MessagePool(Handle<MessagePoolInner>);

impl_object!(MessagePool);

impl MessagePool {
    /// Returns a builder for a pool in `domain`, whose messages hold up to `size` bytes.
    ///
    /// Each is one `kmalloc()`. To do without high-order allocations, split a message that is
    /// larger than a page into parts.
    pub fn builder(domain: &Domain, size: usize) -> MessagePoolBuilder<'_> {
        MessagePoolBuilder {
            domain,
            size,
            min: 0,
            max: None,
        }
    }

    /// Gets an empty message without waiting. Any context but NMI.
    ///
    /// Fails with `EAGAIN` if the pool is empty and cannot grow now, or with `ENODEV`.
    #[inline]
    pub fn get(&self) -> Result<Message> {
        match self.0.free_list.get_fast() {
            Some(entry) => Ok(Message::new(entry)),
            None => self.get_slow(),
        }
    }

    /// Not inlined, so that the pool's slow path is not compiled into each ULP.
    #[cold]
    #[inline(never)]
    fn get_slow(&self) -> Result<Message> {
        self.0.free_list.get().map(Message::new)
    }

    /// Gets an empty message, and sleeps for one if there is none. Waiters are served in order.
    ///
    /// Fails with `ETIMEDOUT`, `EINTR` on a fatal signal, or `ENODEV`.
    pub fn get_wait(&self, timeout: Option<Delta>) -> Result<Message> {
        let mut one = self
            .0
            .free_list
            .get_wait(1, timeout.map(msecs), || Ok(()))?;
        one.next().map(Message::new).ok_or(EAGAIN)
    }
}

/// The size of a new [`MessagePool`].
#[must_use]
pub struct MessagePoolBuilder<'a> {
    domain: &'a Domain,
    size: usize,
    min: u32,
    max: Option<u32>,
}

impl MessagePoolBuilder<'_> {
    /// How many messages are allocated up front, and kept from the shrinker. 0 by default.
    pub fn min(self, min: u32) -> Self {
        Self { min, ..self }
    }

    /// The limit on allocated messages. By default 4096, or `min` if greater. It is capped at 2^24.
    pub fn max(self, max: u32) -> Self {
        let max = Some(max);
        Self { max, ..self }
    }

    /// Creates the pool. Sleeps.
    ///
    /// Fails with `EINVAL` for a size of 0 or past [`Buffer::MAX_CONTIGUOUS`], a `max` of 0 or a
    /// `min` above it, and with `ENOMEM` or `ENODEV`.
    pub fn build(self) -> Result<MessagePool> {
        let (size, limit) = (self.size, Buffer::MAX_CONTIGUOUS);
        if !(1..=limit).contains(&size) {
            return Err(log_err!(
                EINVAL,
                "a message has 1 to {limit} bytes, not {size}"
            ));
        }
        let limits = PoolLimits {
            min: self.min as usize,
            max: self.max.unwrap_or(DEFAULT_MAX.max(self.min)) as usize,
            grow: GROW,
            extra_bytes: size.next_power_of_two(),
            idle_msecs: 0,
            per_cpu: true,
        };
        let new = |node: Arc<Node>| {
            let ops = MessageOps {
                node: node.clone(),
                domain: self.domain.0.arc().clone(),
                size,
            };
            let pool = Pool::new(ops, limits)?;
            let free_list = pool.add_free_list((), 0).inspect_err(|_| pool.release())?;
            Ok(MessagePoolInner {
                node,
                domain: self.domain.0.node().clone(),
                free_list,
                size,
            })
        };
        // Create the pool after the object is allocated, because only `release` can undo that.
        let init = |node| pin_init_scope(move || Ok(new(node)));
        NodeBuilder::under(self.domain.0.node())
            .create(init, |_| Ok(()))
            .map(MessagePool)
    }
}
