// SPDX-License-Identifier: GPL-2.0

//! Listening for connections.
//!
//! [`Listener::bind`] is the entry point. Each request waits in a [`Backlog`], becomes a [`CmId`]
//! under its device, and is passed to the ULP's handler. Requests that are still waiting when the
//! listener stops are rejected.
//!
//! `rdma_cm` ties an ID that listens on one address to the device that had the address at the time.
//! When the address moves, the listener replaces its ID. It hears of that from the IP stack, and
//! for a bond from port events.

mod backlog;

use super::{
    client::{Client, ClientInner},
    cm::{CmId, CmIdInner, CmOptions, RawCmId},
    kinds,
    netns::NetNamespace,
};
use crate::{
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    sys::{log_err, Chain, DelayedWork, Notifier, NotifierOps},
};
use backlog::Backlog;
use core::net::{Ipv4Addr, SocketAddr};
use kernel::{
    fmt,
    prelude::*,
    sync::{new_mutex, Arc, Mutex, SetOnce},
};

/// How many of the ports that the CM picks may turn out to be taken, for IPv4 or for TCP.
const PORT_ATTEMPTS: u32 = 16;
const REBIND_RETRY_MSECS: u32 = 1_000;

type ConnectHandler = Arc<dyn Fn(CmId) -> Result + Send + Sync>;

struct ListenIds {
    first: RawCmId<Backlog>,
    /// A second ID when listening on `[::]`. One ID for both families would work on RoCE, but iWARP
    /// then reports an IPv4 peer with a mapped address, which the CM rejects.
    _ipv4: Option<RawCmId<Backlog>>,
    /// `None` for an unspecified address.
    _notifier: Option<Pin<KBox<Notifier<Rebind>>>>,
}

/// Schedules `rebind_work` when any address comes or goes. Only RoCE has a port event for that.
struct Rebind(DelayedWork);

impl NotifierOps for Rebind {
    fn notify(&self, _action: c_ulong, _address: *mut c_void) {
        self.0.schedule();
    }
}

#[pin_data]
pub(crate) struct ListenerInner {
    node: Arc<Node>,
    net: NetNamespace,
    options: CmOptions,
    /// What the ULP asked for, which may have port 0.
    address: SocketAddr,
    port: SetOnce<u16>,
    /// `None` after a failed rebind, and once the listener has stopped.
    #[pin]
    ids: Mutex<Option<ListenIds>>,
    backlog: Arc<Backlog>,
}

impl ListenerInner {
    pub(super) fn create(
        client: &Arc<ClientInner>,
        net: NetNamespace,
        options: CmOptions,
        address: SocketAddr,
        handler: ConnectHandler,
    ) -> Result<Handle<Self>> {
        let init = |node: Arc<Node>| {
            try_pin_init!(Self {
                backlog: Backlog::new(node.clone(), options.backlog.into())?,
                node, net, options, address,
                port: SetOnce::new(),
                ids <- new_mutex!(None),
            })
        };
        NodeBuilder::under(client.node()).create(init, |this| {
            let (backlog, target) = (&this.backlog, (this.clone(), client.clone(), handler));
            backlog
                .deliver_work
                .start(&target, |(this, client, handler)| {
                    this.node.run_callback(|| this.deliver(client, handler))
                })?;
            backlog.reap_work.start(backlog, |backlog| backlog.reap())?;
            // The address can move as soon as it is bound.
            let mut ids = this.ids.lock();
            backlog.rebind_work.start(this, |this| this.rebind())?;
            let bound = this.listen_first()?;
            this.port.populate(bound.first.local_addr()?.port());
            *ids = Some(bound);
            Ok(())
        })
    }

    fn local_addr(&self) -> SocketAddr {
        let mut address = self.address;
        address.set_port(self.port.copy().unwrap_or(address.port()));
        address
    }

    fn deliver(&self, client: &ClientInner, handler: &ConnectHandler) {
        while let Some(request) = self.backlog.pop() {
            let Ok(id) = CmIdInner::for_request(client, request, self.options) else {
                continue;
            };
            let node = id.node().clone();
            if let Err(error) = handler(CmId(id)) {
                log_err!(error, "{} turned a connection down", node.owner().name());
                node.destroy_async();
            }
        }
    }

    fn listen(&self, address: SocketAddr) -> Result<ListenIds> {
        let chain = match address {
            SocketAddr::V4(_) => Chain::Ipv4Address,
            SocketAddr::V6(_) => Chain::Ipv6Address,
        };
        let rebind = Rebind(self.backlog.rebind_work.clone());
        let notifier = (!address.ip().is_unspecified())
            .then(|| KBox::pin_init(Notifier::register(chain, rebind), GFP_KERNEL))
            .transpose()?;
        let bind = |address| {
            let id = RawCmId::new(&self.net, self.options.tos, self.backlog.clone())?;
            id.bind(address).map(|()| id)
        };
        let first = bind(address)?;
        let any_ipv4 = (Ipv4Addr::UNSPECIFIED, first.local_addr()?.port()).into();
        let both_families = address.is_ipv6() && address.ip().is_unspecified();
        let ipv4 = both_families.then(|| bind(any_ipv4)).transpose()?;
        first.listen(self.options.backlog)?;
        if let Some(id) = &ipv4 {
            id.listen(self.options.backlog)?;
        }
        Ok(ListenIds {
            first,
            _ipv4: ipv4,
            _notifier: notifier,
        })
    }

    fn listen_first(&self) -> Result<ListenIds> {
        if self.address.port() == 0 {
            for _ in 1..PORT_ATTEMPTS {
                match self.listen(self.address) {
                    Err(error) if error == EADDRINUSE || error == EADDRNOTAVAIL => {}
                    outcome => return outcome,
                }
            }
        }
        self.listen(self.address)
    }

    /// Has the listener check which device has its address. Any context.
    pub(super) fn ports_changed(&self) {
        if !self.address.ip().is_unspecified() {
            self.backlog.rebind_work.schedule();
        }
    }

    fn rebind(&self) {
        let Err(error) = self.follow_address() else {
            return;
        };
        // Those mean that no device has the address. No event tells when a device is added under
        // it, or when it passes duplicate address detection.
        if error != EADDRNOTAVAIL && error != ENODEV {
            log_err!(error, "{} cannot follow its address", &*self.node);
        }
        if error == EADDRINUSE {
            self.node.destroy_async();
        } else {
            self.backlog.rebind_work.schedule_in(REBIND_RETRY_MSECS);
        }
    }

    /// Listens anew if another device, port or interface has the address now.
    fn follow_address(&self) -> Result {
        let mut ids = self.ids.lock();
        // The listener's creation has failed.
        if self.port.as_ref().is_none() {
            return Ok(());
        }
        if let Some(ids) = &*ids {
            // Binding any free port shows where the address is.
            let probe = RawCmId::new(&self.net, None, Arc::new((), GFP_KERNEL)?)?;
            let mut any_port = self.address;
            any_port.set_port(0);
            // After a failure, the old ID keeps the port.
            probe.bind(any_port)?;
            if probe.binding() == ids.first.binding() {
                return Ok(());
            }
        }
        *ids = None;
        *ids = Some(self.listen(self.local_addr())?);
        Ok(())
    }
}

impl Resource for ListenerInner {
    fn kind() -> Kind {
        kinds::LISTENER
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn stop(&self) {
        self.backlog.rebind_work.stop();
        *self.ids.lock() = None;
        // The waiting requests go first, since the handler may take any length of time.
        while self.backlog.pop().is_some() {}
        self.backlog.reap_work.stop();
        self.backlog.deliver_work.stop();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " address={}", self.local_addr())
    }
}

/// Listens for connection requests on an address. Its connections outlive it.
///
/// # Examples
///
/// Accept the peers that speak version 1 of a protocol. `add_connection` keeps each queue, since
/// dropping one would disconnect it.
///
/// ```
/// # let (client, address, add_connection) = (&rig.client, unused_address(rig)?, callback()?.0);
/// let _listener = Listener::bind(client, address, move |request| {
///     let mut version = [0];
///     request.peer_data(&mut version);
///     if version != [1] {
///         return Err(EPROTO);
///     }
///     let domain = Domain::new(&request.device()?)?;
///     let queue = Queue::builder(&domain).connected(&request)?;
///     queue.accept(&[])?;
///     add_connection(queue);
///     Ok(())
/// })?;
///
/// // The peer's side.
/// let id = CmId::resolve(client, address)?;
/// let queue = Queue::builder(&Domain::new(&id.device()?)?).connected(&id)?;
/// assert_eq!(queue.connect(&[1]), Ok(()));
/// ```
#[derive(Clone)]
pub struct Listener(pub(crate) Handle<ListenerInner>);

impl_destroy!(Listener);

impl Listener {
    /// Listens on `address`, with the defaults of [`CmBuilder`](crate::CmBuilder). Sleeps. Fails
    /// with `EADDRINUSE`, `EADDRNOTAVAIL`, or `ENODEV` if no RDMA device has the address.
    ///
    /// An unspecified address covers all devices, present and future, and `[::]` covers IPv4 too. A
    /// listener on a device's own address follows that address to another device, and is torn down
    /// with the device that it is on. Dropping a listener frees its address in the background;
    /// destroy it to reuse the address at once.
    ///
    /// `handler` gets one request at a time, in one of ibal's shared threads, and may sleep. If it
    /// returns an error, that connection is rejected or closed. [`CmId::reject`] also tells the
    /// peer why.
    pub fn bind(
        client: &Client,
        address: SocketAddr,
        handler: impl Fn(CmId) -> Result + Send + Sync + 'static,
    ) -> Result<Self> {
        let (net, handler) = (NetNamespace::initial(), Arc::new(handler, GFP_KERNEL)?);
        ListenerInner::create(client.0.arc(), net, CmOptions::DEFAULT, address, handler).map(Self)
    }

    /// The address that it listens on, with the port that was picked if port 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }
}
