// SPDX-License-Identifier: GPL-2.0

//! Listening for connections.

use super::{
    client::{Client, ClientInner},
    cm::{CmId, CmIdInner, RawId, Request, SocketAddress},
    kinds,
};
use crate::{
    bindings,
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    sys::{
        log::log_err,
        work::{DelayedWork, Workqueue},
    },
};
use core::net::{Ipv4Addr, SocketAddr};
use kernel::{
    error::to_result,
    fmt,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

/// Requests that may wait for the handler. Further ones are rejected.
const BACKLOG: usize = 128;

/// Carries requests out of the connection manager's callback, whose locks the handler must not hold.
#[pin_data]
struct Backlog {
    /// Oldest first. It never grows past its capacity.
    #[pin]
    requests: Mutex<KVec<RawId>>,
    deliver: DelayedWork,
}

impl Request for Backlog {
    fn offer(&self, take: &mut dyn FnMut() -> Result<RawId>) -> Result {
        let mut requests = self.requests.lock();
        if requests.len() >= BACKLOG {
            return Err(log_err!(EBUSY, "a listener's backlog is full"));
        }
        requests.push_within_capacity(take()?)?;
        self.deliver.schedule();
        Ok(())
    }
}

impl Backlog {
    fn new() -> Result<Arc<Self>> {
        let requests = KVec::with_capacity(BACKLOG, GFP_KERNEL)?;
        let backlog = try_pin_init!(Self {
            requests <- new_mutex!(requests),
            deliver: DelayedWork::new(Workqueue::Callbacks)?,
        });
        Arc::pin_init(backlog, GFP_KERNEL)
    }

    fn pop(&self) -> Option<RawId> {
        self.requests.lock().remove(0).ok()
    }
}

type ConnectHandler = Arc<dyn Fn(CmId) -> Result + Send + Sync>;

pub(crate) struct ListenerInner {
    node: Arc<Node>,
    address: SocketAddr,
    id: RawId,
    /// For `[::]`. One ID for both families would do on RoCE, but iWARP then reports an IPv4 peer
    /// under a mapped address, which the connection manager rejects.
    ipv4: Option<RawId>,
    backlog: Arc<Backlog>,
}

impl ListenerInner {
    fn create(
        client: &Arc<ClientInner>,
        address: SocketAddr,
        handler: ConnectHandler,
    ) -> Result<Handle<Self>> {
        let backlog = Backlog::new()?;
        let new_id = || RawId::new(Some(backlog.clone()));
        let both_families = address.is_ipv6() && address.ip().is_unspecified();
        let (id, ipv4) = (new_id()?, both_families.then(new_id).transpose()?);
        let init = |node| {
            Ok(Self {
                node,
                address,
                id,
                ipv4,
                backlog,
            })
        };
        NodeBuilder::under(client.node()).create(init, |this| {
            let target = (this.clone(), client.clone(), handler);
            this.backlog
                .deliver
                .start(&target, |(this, client, handler)| {
                    this.node.callback(|| this.deliver(client, handler))
                })?;
            this.listen(&this.id, address)?;
            let any_ipv4 = (Ipv4Addr::UNSPECIFIED, address.port()).into();
            this.ipv4
                .iter()
                .try_for_each(|id| this.listen(id, any_ipv4))
        })
    }

    fn deliver(&self, client: &ClientInner, handler: &ConnectHandler) {
        while let Some(request) = self.backlog.pop() {
            let Ok(id) = CmIdInner::adopt(client, request, true) else {
                continue;
            };
            let node = id.node().clone();
            if let Err(error) = handler(CmId(id)) {
                log_err!(error, "{} turned a connection down", node.owner().name());
                node.destroy_async();
            }
        }
    }

    /// `id` is one of the listener's own, and this runs while that is being made.
    fn listen(&self, id: &RawId, address: SocketAddr) -> Result {
        id.events().watch(&self.node)?;
        let id = id.as_raw();
        // SAFETY: The ID is valid and not yet bound.
        to_result(unsafe { bindings::rdma_set_afonly(id, 1) })?;
        // SAFETY: The ID is valid, and so is the address.
        to_result(unsafe { bindings::rdma_bind_addr(id, SocketAddress::from(address).as_raw()) })?;
        // SAFETY: The ID is valid.
        to_result(unsafe { bindings::rdma_listen(id, BACKLOG as c_int) })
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
        for id in [Some(&self.id), self.ipv4.as_ref()].into_iter().flatten() {
            // SAFETY: A listening ID has no QP, and only `create` uses it otherwise.
            unsafe { id.destroy() };
        }
        self.backlog.deliver.stop();
        while self.backlog.pop().is_some() {}
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " address={}", self.address)
    }
}

/// Takes connection requests on an address. Its connections do not end with it.
#[derive(Clone)]
pub struct Listener(pub(crate) Handle<ListenerInner>);

impl_destroy!(Listener);

impl Listener {
    /// Listens on `address`. Sleeps. Fails with `EADDRINUSE` or `EADDRNOTAVAIL`.
    ///
    /// An unspecified address covers all devices, present and future, and `[::]` covers IPv4 too.
    /// A listener on a device's own address goes with that device. A dropped one keeps its address
    /// for a while; a destroyed one does not.
    ///
    /// `handler` gets one request at a time, in a shared thread of ibal's, and may sleep. An error
    /// ends that connection.
    pub fn bind(
        client: &Client,
        address: SocketAddr,
        handler: impl Fn(CmId) -> Result + Send + Sync + 'static,
    ) -> Result<Self> {
        ListenerInner::create(client.0.arc(), address, Arc::new(handler, GFP_KERNEL)?).map(Self)
    }
}
