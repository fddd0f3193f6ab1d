// SPDX-License-Identifier: GPL-2.0

//! Zero-copy transport of elements over a UD QP.
//!
//! Lock order: `EndpointInner::receiving`, then the pool's locks.

use super::{
    element::Mad,
    header::MadHeader,
    key::{PoolKey, PoolKeyInner},
    storage::{Elements, MAD_BYTES},
};
use crate::{
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    pool::Waiter,
    sys::{callback::Callback, log::log_err},
    verbs::{
        address::{Address, AddressInner, Destination},
        domain::DomainInner,
        kinds,
        queue::{QueueBuilder, QueueInner, Refused},
        wr::{SendWr, WorkCompletion},
    },
};
use kernel::{
    fmt,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, ArcBorrow, Mutex,
    },
};

const DEFAULT_DEPTH: u32 = 32;
const BASE_VERSION: u8 = 1;

/// Takes the MADs that an endpoint receives.
pub(crate) trait Receiver: Send + Sync + 'static {
    fn receive(&self, endpoint: &MadEndpoint, mad: Mad);
}

impl<F: Fn(&MadEndpoint, Mad) + Send + Sync + 'static> Receiver for F {
    fn receive(&self, endpoint: &MadEndpoint, mad: Mad) {
        self(endpoint, mad);
    }
}

/// The settings of an endpoint. A depth of 0 means the default.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) port: u32,
    pub(crate) qkey: u32,
    pub(crate) send_depth: u32,
    pub(crate) recv_depth: u32,
}

#[derive(Clone, Copy)]
enum Count {
    Sent,
    Received,
    Short,
    Malformed,
    RanDry,
}

const COUNT_NAMES: [&str; 5] = ["sent", "received", "short", "malformed", "ran_dry"];

struct Receiving {
    /// Cleared when the endpoint has stopped.
    receiver: Option<Arc<dyn Receiver>>,
    /// The waiter has a request, whose callback will go on filling the receive queue.
    starved: bool,
}

#[pin_data]
pub(crate) struct EndpointInner {
    node: Arc<Node>,
    key: Arc<PoolKeyInner>,
    domain: Arc<DomainInner>,
    /// The tree keeps it until the endpoint's release.
    queue: Arc<QueueInner>,
    port: u32,
    counts: [Atomic<u64>; COUNT_NAMES.len()],
    /// The [`ReceiveCharge`]s that exist.
    receives: Atomic<usize>,
    #[pin]
    receiving: Mutex<Receiving>,
    #[pin]
    waiter: Waiter<Elements>,
}

/// One receive of an endpoint, counted against its pool's quota.
struct ReceiveCharge(Arc<EndpointInner>);

impl ReceiveCharge {
    /// An endpoint always gets its first: only an arrival has it try again.
    fn new(endpoint: &Arc<EndpointInner>) -> Option<Self> {
        let is_first = endpoint.receives.load(Relaxed) == 0;
        endpoint.key.receives.charge(is_first).then(|| {
            endpoint.receives.add(1, Relaxed);
            Self(endpoint.clone())
        })
    }

    fn uncharge(self) -> Arc<EndpointInner> {
        self.0.clone()
    }
}

impl Drop for ReceiveCharge {
    fn drop(&mut self) {
        self.0.receives.fetch_sub(1, Relaxed);
        self.0.key.receives.uncharge();
    }
}

impl EndpointInner {
    pub(crate) fn open(
        key: &Handle<PoolKeyInner>,
        settings: Settings,
        receiver: Arc<dyn Receiver>,
    ) -> Result<Handle<Self>> {
        let or_default = |depth| if depth == 0 { DEFAULT_DEPTH } else { depth };
        let domain = &key.domain()?;
        let queue = &QueueBuilder::new(domain)
            .send_depth(or_default(settings.send_depth))
            .recv_depth(or_default(settings.recv_depth))
            .datagram(settings.port, settings.qkey)?;
        let receiving = Receiving {
            receiver: Some(receiver),
            starved: false,
        };
        let init = |node| {
            try_pin_init!(Self {
                node,
                waiter <- Waiter::new(key.free_list().pool().clone()),
                key: key.arc().clone(),
                domain: domain.clone(),
                queue: queue.0.arc().clone(),
                port: settings.port,
                counts: [const { Atomic::new(0) }; COUNT_NAMES.len()],
                receives: Atomic::new(0),
                receiving <- new_mutex!(receiving),
            })
        };
        let place = NodeBuilder::under(domain.node()).using(key.node());
        place.create(init, |endpoint| {
            endpoint.queue.node().keep();
            endpoint.node.share_pollers(endpoint.queue.node())?;
            endpoint.fill()
        })
    }

    fn count(&self, count: Count) {
        self.counts[count as usize].add(1, Relaxed);
    }

    /// Posts receives until the queue is full or the pool's quota is used up, or else has this
    /// called again when the pool has an element.
    fn fill(self: &Arc<Self>) -> Result {
        let _guard = self.node.enter()?;
        let mut receiving = self.receiving.lock();
        loop {
            let ticket = match self.queue.reserve_recv() {
                Err(error) if error == EAGAIN => return Ok(()),
                ticket => ticket?,
            };
            let Some(charge) = ReceiveCharge::new(self) else {
                // An element that the pool has granted meanwhile goes back.
                receiving.starved = receiving.starved && self.waiter.collect().is_none();
                return Ok(());
            };
            let Some(mut mad) = self.next_element(&mut receiving)? else {
                return Ok(());
            };
            // SAFETY: The queue stops before the key, and the closure keeps the element.
            let segment = unsafe { mad.receive_segment() }?;
            mad.pledge();
            let arrived =
                move |completion: &WorkCompletion| charge.uncharge().arrived(mad, completion);
            // SAFETY: The closure owns the element, and the key stops this endpoint before it
            // unmaps anything.
            unsafe { ticket.post(segment, arrived) };
        }
    }

    /// An element for the receive queue, or `None` while the pool is empty.
    fn next_element(self: &Arc<Self>, receiving: &mut Receiving) -> Result<Option<Mad>> {
        let got = if receiving.starved {
            let answer = self.waiter.collect();
            receiving.starved = answer.is_none();
            answer.transpose()?
        } else {
            match self.key.get() {
                Err(error) if error == EAGAIN || error == ENOMEM => {}
                mad => return mad.map(Some),
            }
            let context = Arc::as_ptr(self).cast_mut().cast();
            // SAFETY: The tree keeps the endpoint until `stop` has cancelled or waited out the call.
            let resume = unsafe { Callback::from_c(Self::resume, context) };
            // SAFETY: The waiter is pinned in the endpoint's `Arc`.
            let waiter = unsafe { Pin::new_unchecked(&self.waiter) };
            let got = waiter.get_or_call(self.key.free_list(), 1, resume)?;
            if got.is_none() {
                receiving.starved = true;
                self.count(Count::RanDry);
            }
            got
        };
        Ok(got.and_then(|mut batch| batch.next()).map(Mad::fresh))
    }

    /// # Safety
    ///
    /// `context` is an endpoint in its `Arc`.
    unsafe extern "C" fn resume(context: *mut c_void) {
        // SAFETY: By this function's contract.
        let this = unsafe { ArcBorrow::from_raw(context.cast::<Self>()) };
        Arc::from(this).refill();
    }

    /// An endpoint that cannot receive any more ends, so that its owner can tell.
    fn refill(self: &Arc<Self>) {
        if self.fill().is_err() {
            self.node.destroy_async();
        }
    }

    fn arrived(self: &Arc<Self>, mut mad: Mad, completion: &WorkCompletion) {
        let outcome = mad.complete(Some(completion));
        if outcome == Err(ECANCELED) {
            return self.node.destroy_async();
        }
        let version = MadHeader::of(mad.bytes()).map(MadHeader::base_version);
        if outcome.is_ok() && usize::from(mad.info().received) < MAD_BYTES {
            self.count(Count::Short);
            drop(mad);
        } else if outcome.is_err() || version != Ok(BASE_VERSION) {
            self.count(Count::Malformed);
            drop(mad);
        } else {
            self.count(Count::Received);
            let receiver = self.receiving.lock().receiver.clone();
            if let (Some(receiver), Some(handle)) = (receiver, self.node.handle()) {
                receiver.receive(&MadEndpoint(handle), mad);
            }
        }
        self.refill();
    }
}

impl Resource for EndpointInner {
    fn kind() -> Kind {
        kinds::MAD_ENDPOINT
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn stop(&self) {
        self.waiter.cancel();
        self.waiter.flush();
        self.queue.node().stop();
        let receiver = self.receiving.lock().receiver.take();
        drop(receiver);
    }

    fn release(&self) {
        self.queue.node().destroy();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " port={} qpn={}", self.port, self.queue.number())
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        for (name, count) in COUNT_NAMES.iter().zip(&self.counts) {
            report(name, count.load(Relaxed));
        }
    }
}

/// Sends and receives the elements of one [`PoolKey`] on a UD QP of its own, without copying.
///
/// It keeps its receive queue filled from the pool, and goes on by itself after the pool ran dry.
/// It holds its key, and ends if its QP fails.
///
/// Its callbacks run on a workqueue of the client's, or in the teardown, and may sleep.
#[derive(Clone)]
pub struct MadEndpoint(pub(crate) Handle<EndpointInner>);

impl_destroy!(MadEndpoint);

impl MadEndpoint {
    /// Starts on an endpoint on `port` that takes MADs sent with `qkey`, with depths of 32.
    pub fn builder(key: &PoolKey, port: u32, qkey: u32) -> MadEndpointBuilder<'_> {
        let settings = Settings {
            port,
            qkey,
            send_depth: DEFAULT_DEPTH,
            recv_depth: DEFAULT_DEPTH,
        };
        MadEndpointBuilder { key, settings }
    }

    /// The QP number that peers send to.
    pub fn number(&self) -> u32 {
        self.0.queue.number()
    }

    /// The way back to whoever sent `mad`, which this endpoint received. Sleeps.
    pub fn sender_of(&self, mad: &Mad) -> Result<Address> {
        let arrival = mad.arrival();
        AddressInner::back_to(&self.0.domain, self.0.port, &arrival, mad.grh()).map(Address)
    }

    /// Sends `mad` along `address`, to the QP and Q_Key in its [`MadInfo`](crate::MadInfo).
    ///
    /// Any context. `done` gets the element back exactly once, and may capture up to 64 bytes.
    /// Refuses with `EINVAL` for an element of another key or without a QP, or an address of
    /// another domain; with `EMSGSIZE` above 256 bytes, `EAGAIN` while the queue is full, or
    /// `ENODEV`.
    pub fn send(
        &self,
        mut mad: Mad,
        address: &Address,
        done: impl FnOnce(Result, Mad) + Send + 'static,
    ) -> Result<(), Refused<Mad>> {
        let this = &self.0;
        let prepared = this.node.enter().and_then(|guard| {
            if !mad.is_of(this.key.node()) || !Arc::ptr_eq(&address.0.domain, &this.domain) {
                return Err(log_err!(
                    EINVAL,
                    "a MAD is not of its endpoint's key, or its address not in that domain"
                ));
            }
            if !(1..1 << 24).contains(&mad.info().remote_qpn) {
                return Err(log_err!(
                    EINVAL,
                    "a MAD needs a remote_qpn from 1 to 0xffffff"
                ));
            }
            let ticket = this.queue.reserve_send(1)?;
            // SAFETY: The queue stops before the key, and the closure below keeps the element.
            Ok((unsafe { mad.send_segment() }?, ticket, guard))
        });
        let (segment, ticket, _guard) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Err(Refused::new(error, mad)),
        };
        let to = Destination {
            address,
            queue: mad.info().remote_qpn,
            qkey: mad.info().remote_qkey,
        };
        mad.pledge();
        let (address, node) = (address.clone(), this.node.clone());
        let complete = move |completion: &WorkCompletion| {
            drop(address);
            let outcome = mad.complete(Some(completion));
            // A UD QP goes on receiving after a failed send, but flushes every later one.
            if outcome.is_err() {
                node.destroy_async();
            }
            done(outcome, mad);
        };
        this.count(Count::Sent);
        // SAFETY: The queue is for datagrams, and the closure holds the element and the address.
        unsafe { ticket.post(&mut [SendWr::datagram(segment, &to)], complete) };
        Ok(())
    }
}

/// The settings for a new [`MadEndpoint`].
#[must_use]
pub struct MadEndpointBuilder<'a> {
    key: &'a PoolKey,
    settings: Settings,
}

impl MadEndpointBuilder<'_> {
    /// How many sends may be outstanding.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.settings.send_depth = depth;
        self
    }

    /// How many elements are kept posted, as far as that leaves the pool one for sending.
    pub fn recv_depth(mut self, depth: u32) -> Self {
        self.settings.recv_depth = depth;
        self
    }

    /// Opens the endpoint. Sleeps. Fails with `EINVAL` for a bad port or depth, `EOPNOTSUPP` on
    /// iWARP, `ENOMEM` or `ENODEV`.
    ///
    /// `receive` gets each MAD of 256 bytes and base version 1, one at a time, and may sleep.
    /// Other datagrams are counted and dropped.
    pub fn open(
        self,
        receive: impl Fn(&MadEndpoint, Mad) + Send + Sync + 'static,
    ) -> Result<MadEndpoint> {
        let receiver = Arc::new(receive, GFP_KERNEL)?;
        EndpointInner::open(&self.key.0, self.settings, receiver).map(MadEndpoint)
    }
}
