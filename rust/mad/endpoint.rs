// SPDX-License-Identifier: GPL-2.0

//! MAD endpoints: zero-copy transport of a pool key's elements over a UD QP.
//!
//! [`EndpointInner::open`] creates the QP and fills its receive queue. Each receive completion
//! refills it; if the pool is empty, `waiter` does so once an element is free. While an element is
//! posted, the work request's completion closure owns it. An endpoint whose QP fails is torn down.
//!
//! Lock order: `EndpointInner::receiving`, then the pool's locks.

use super::{
    element::{Mad, MadPoolOps, SgeKind},
    header::MadHeader,
    key::{PoolKey, PoolKeyInner},
};
use crate::{
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    pool::PoolWaiter,
    sys::{log_err, Callback},
    verbs::{
        kinds, Address, AddressInner, Destination, DomainInner, QueueBuilder, QueueInner, Refused,
        SendWr, WorkCompletion, BASE_VERSION, MAD_BYTES,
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

/// The ULP's handler for the MADs that an endpoint receives.
pub(crate) type RecvHandler = Arc<dyn Fn(&MadEndpoint, Mad) + Send + Sync>;

/// The attributes of an endpoint. A depth of zero selects the default.
#[derive(Clone, Copy)]
pub(crate) struct EndpointAttr {
    pub(crate) port: u32,
    pub(crate) qkey: u32,
    pub(crate) pkey: u16,
    pub(crate) send_depth: u32,
    pub(crate) recv_depth: u32,
}

/// An index into [`COUNTER_NAMES`].
#[derive(Clone, Copy)]
enum EndpointCounter {
    Sent,
    Received,
    Short,
    Malformed,
    RanDry,
}

const COUNTER_NAMES: [&str; 5] = ["sent", "received", "short", "malformed", "ran_dry"];

struct RecvState {
    /// Cleared when the endpoint has stopped.
    handler: Option<RecvHandler>,
    /// `waiter` is queued on the pool, and its callback will refill the receive queue.
    waiting: bool,
}

#[pin_data]
pub(crate) struct EndpointInner {
    node: Arc<Node>,
    key: Arc<PoolKeyInner>,
    domain: Arc<DomainInner>,
    /// Destroyed by the endpoint's `release`.
    queue: Arc<QueueInner>,
    port: u32,
    counters: [Atomic<u64>; COUNTER_NAMES.len()],
    /// How many [`ReceiveCharge`]s exist.
    receives: Atomic<usize>,
    #[pin]
    receiving: Mutex<RecvState>,
    #[pin]
    waiter: PoolWaiter<MadPoolOps>,
}

/// One receive of an endpoint, counted against its pool's quota.
struct ReceiveCharge(Arc<EndpointInner>);

impl ReceiveCharge {
    /// An endpoint's first charge always succeeds, since only a completed receive makes it retry.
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
        attr: EndpointAttr,
        handler: RecvHandler,
    ) -> Result<Handle<Self>> {
        let or_default = |depth| if depth == 0 { DEFAULT_DEPTH } else { depth };
        let domain = &key.domain()?;
        let queue = &QueueBuilder::new(domain)
            .send_depth(or_default(attr.send_depth))
            .recv_depth(or_default(attr.recv_depth))
            .pkey(attr.pkey)
            .datagram(attr.port, attr.qkey)?;
        let receiving = RecvState {
            handler: Some(handler),
            waiting: false,
        };
        let init = |node| {
            try_pin_init!(Self {
                node,
                waiter <- PoolWaiter::new(key.free_list.pool().clone()),
                key: key.arc().clone(),
                domain: domain.clone(),
                queue: queue.0.arc().clone(),
                port: attr.port,
                counters: [const { Atomic::new(0) }; COUNTER_NAMES.len()],
                receives: Atomic::new(0),
                receiving <- new_mutex!(receiving),
            })
        };
        let builder = NodeBuilder::under(domain.node()).using(key.node());
        builder.create(init, |endpoint| {
            endpoint.queue.node().make_persistent();
            endpoint.node.share_pollers(endpoint.queue.node())?;
            endpoint.post_recvs()
        })
    }

    fn count(&self, count: EndpointCounter) {
        self.counters[count as usize].add(1, Relaxed);
    }

    /// Posts receives until the queue is full or the pool's quota is used up.
    ///
    /// If the pool runs empty first, `waiter` calls this again when it has an element.
    fn post_recvs(self: &Arc<Self>) -> Result {
        let _guard = self.node.enter()?;
        let mut receiving = self.receiving.lock();
        loop {
            let slot = match self.queue.reserve_recv() {
                Err(error) if error == EAGAIN => return Ok(()),
                slot => slot?,
            };
            let Some(charge) = ReceiveCharge::new(self) else {
                // Give back an element that the pool has granted to `waiter` meanwhile.
                receiving.waiting = receiving.waiting && self.waiter.take_result().is_none();
                return Ok(());
            };
            let Some(mut mad) = self.next_element(&mut receiving)? else {
                return Ok(());
            };
            // SAFETY: The key stops this endpoint, and so its QP, before it is released. `done`
            // owns the element until the receive completes.
            let sge = unsafe { mad.sge(SgeKind::Recv) }?;
            mad.mark_posted();
            let done = move |wc: &WorkCompletion| charge.uncharge().recv_done(mad, wc);
            // SAFETY: `done` owns the element, so nothing can access or free its buffer. The key
            // stops this endpoint before it unmaps anything.
            unsafe { slot.post(&[sge], done) };
        }
    }

    /// Gets an element for the receive queue, or returns `None` while the pool is empty.
    fn next_element(self: &Arc<Self>, receiving: &mut RecvState) -> Result<Option<Mad>> {
        let got = if receiving.waiting {
            let answer = self.waiter.take_result();
            receiving.waiting = answer.is_none();
            answer.transpose()?
        } else {
            match self.key.get() {
                Err(error) if error == EAGAIN || error == ENOMEM => {}
                mad => return mad.map(Some),
            }
            let context = Arc::as_ptr(self).cast_mut().cast();
            // SAFETY: `context` is this endpoint, as `resume` requires. The tree keeps it alive
            // until `stop` has cancelled the callback or waited for it.
            let resume = unsafe { Callback::from_c(Self::resume, context) };
            // SAFETY: `waiter` is a `#[pin]` field, and the endpoint is pinned in its `Arc`.
            let waiter = unsafe { Pin::new_unchecked(&self.waiter) };
            let got = waiter.get_or_call(&self.key.free_list, 1, resume)?;
            if got.is_none() {
                receiving.waiting = true;
                self.count(EndpointCounter::RanDry);
            }
            got
        };
        Ok(got.and_then(|mut batch| batch.next()).map(Mad::new))
    }

    /// The callback of `waiter`.
    ///
    /// # Safety
    ///
    /// `context` must come from `Arc::as_ptr` on an endpoint that stays alive during the call.
    unsafe extern "C" fn resume(context: *mut c_void) {
        // SAFETY: `context` points to an endpoint in an `Arc` that outlives this borrow.
        let this = unsafe { ArcBorrow::from_raw(context.cast::<Self>()) };
        Arc::from(this).refill();
    }

    /// Posts more receives. If that fails, tears the endpoint down, so that its owner can tell.
    fn refill(self: &Arc<Self>) {
        if self.post_recvs().is_err() {
            self.node.destroy_async();
        }
    }

    fn recv_done(self: &Arc<Self>, mut mad: Mad, wc: &WorkCompletion) {
        let status = mad.complete(Some(wc));
        if status == Err(ECANCELED) {
            return self.node.destroy_async();
        }
        let version = MadHeader::of(mad.bytes()).map(MadHeader::base_version);
        if status.is_ok() && usize::from(mad.info().received) < MAD_BYTES {
            self.count(EndpointCounter::Short);
            drop(mad);
        } else if status.is_err() || version != Ok(BASE_VERSION) {
            self.count(EndpointCounter::Malformed);
            drop(mad);
        } else {
            self.count(EndpointCounter::Received);
            let handler = self.receiving.lock().handler.clone();
            if let (Some(handler), Some(handle)) = (handler, self.node.handle()) {
                handler(&MadEndpoint(handle), mad);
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
        let handler = self.receiving.lock().handler.take();
        drop(handler);
    }

    fn release(&self) {
        self.queue.node().destroy();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " port={} qpn={}", self.port, self.queue.number())
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        for (name, count) in COUNTER_NAMES.iter().zip(&self.counters) {
            report(name, count.load(Relaxed));
        }
    }
}

/// Sends and receives the elements of one [`PoolKey`] on a UD QP of its own, without copying.
///
/// It keeps its receive queue filled from the pool, and resumes by itself after the pool was empty.
/// It holds its key, and is torn down if its QP fails.
///
/// Its callbacks run on one of the client's workqueues, or in the teardown, and may sleep.
///
/// # Examples
///
/// An endpoint on the pool key `key` sends a MAD to itself. `deliver` is the ULP's handler.
///
/// ```
/// # let (domain, port, key, timeout) = (&rig.domain, PORT, rig.pool_key()?, limit());
/// # let (device, (deliver, inbox)) = (&rig.device, callback()?);
/// const QKEY: u32 = 0x1234;
///
/// let builder = MadEndpoint::builder(&key, port, QKEY).recv_depth(4);
/// let endpoint = builder.open(move |_endpoint, mad| deliver(mad))?;
///
/// let mut mad = key.get_wait(timeout)?;
/// let header = MadHeader::of_mut(mad.bytes_mut())?;
/// header.set_base_version(1).set_transaction_id(7);
/// mad.info_mut().remote_qpn = endpoint.number();
/// mad.info_mut().remote_qkey = QKEY;
///
/// let address = Address::new(domain, &Path::loopback(device, port)?)?;
/// endpoint.send(mad, &address, |_sent, _mad| ())?;
/// # assert_eq!(MadHeader::of(inbox.take()?.bytes())?.transaction_id(), 7);
/// ```
#[derive(Clone)]
pub struct MadEndpoint(pub(crate) Handle<EndpointInner>);

impl_destroy!(MadEndpoint);

impl MadEndpoint {
    /// Returns a builder for an endpoint on `port` that receives MADs sent with `qkey`.
    pub fn builder(key: &PoolKey, port: u32, qkey: u32) -> MadEndpointBuilder<'_> {
        let attr = EndpointAttr {
            port,
            qkey,
            pkey: 0,
            send_depth: DEFAULT_DEPTH,
            recv_depth: DEFAULT_DEPTH,
        };
        MadEndpointBuilder { key, attr }
    }

    /// Returns the QP number that peers send to.
    pub fn number(&self) -> u32 {
        self.0.queue.number()
    }

    /// Creates an address handle for the sender of `mad`, which this endpoint received. Sleeps.
    pub fn sender_of(&self, mad: &Mad) -> Result<Address> {
        let arrival = mad.ud_source();
        AddressInner::from_wc(&self.0.domain, self.0.port, &arrival, mad.grh()).map(Address)
    }

    /// Sends `mad` through `address`, to the QP and Q_Key in its [`MadInfo`](crate::MadInfo).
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
            if !mad.belongs_to(this.key.node()) || !Arc::ptr_eq(&address.0.domain, &this.domain) {
                let why = "a MAD is not of its endpoint's key, or its address not in that domain";
                return Err(log_err!(EINVAL, "{}", why));
            }
            if !(1..1 << 24).contains(&mad.info().remote_qpn) {
                let why = "a MAD needs a remote_qpn from 1 to 0xffffff";
                return Err(log_err!(EINVAL, "{}", why));
            }
            let slot = this.queue.reserve_send(1)?;
            // SAFETY: The element is of our key, which stops this endpoint's QP before it is
            // released. `complete` below owns the element until the send completes.
            Ok((unsafe { mad.sge(SgeKind::Send) }?, slot, guard))
        });
        let (sge, slot, _guard) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Err(Refused::new(error, mad)),
        };
        let to = Destination {
            address,
            queue: mad.info().remote_qpn,
            qkey: mad.info().remote_qkey,
        };
        mad.mark_posted();
        let (address, node) = (address.clone(), this.node.clone());
        let complete = move |wc: &WorkCompletion| {
            drop(address);
            let status = mad.complete(Some(wc));
            // A UD QP goes on receiving after a failed send, but flushes every later one.
            if status.is_err() {
                node.destroy_async();
            }
            done(status, mad);
        };
        this.count(EndpointCounter::Sent);
        // SAFETY: One request was reserved, and the QP is UD. `complete` owns the element and holds
        // the address handle until the send completes.
        unsafe { slot.post(&mut [SendWr::datagram(sge, &to)], complete) };
        Ok(())
    }
}

/// The attributes of a new [`MadEndpoint`].
#[must_use]
pub struct MadEndpointBuilder<'a> {
    key: &'a PoolKey,
    attr: EndpointAttr,
}

impl MadEndpointBuilder<'_> {
    /// How many sends may be outstanding. 32 by default.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.attr.send_depth = depth;
        self
    }

    /// How many receives are kept posted. 32 by default.
    ///
    /// A pool's endpoints post fewer if they would leave it no element for sending.
    pub fn recv_depth(mut self, depth: u32) -> Self {
        self.attr.recv_depth = depth;
        self
    }

    /// The partition, as for [`QueueBuilder::pkey`]. The endpoint ends with its queue.
    pub fn pkey(mut self, pkey: u16) -> Self {
        self.attr.pkey = pkey;
        self
    }

    /// Opens the endpoint. Sleeps. Fails with `EINVAL` for a bad port or depth, `ENOENT` for a
    /// partition that the port is not in, `EOPNOTSUPP` on iWARP, `ENOMEM` or `ENODEV`.
    ///
    /// `receive` gets each MAD of 256 bytes and base version 1, one at a time, and may sleep.
    /// Other datagrams are counted and dropped.
    pub fn open(
        self,
        receive: impl Fn(&MadEndpoint, Mad) + Send + Sync + 'static,
    ) -> Result<MadEndpoint> {
        let handler = Arc::new(receive, GFP_KERNEL)?;
        EndpointInner::open(&self.key.0, self.attr, handler).map(MadEndpoint)
    }
}
