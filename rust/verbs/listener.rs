// SPDX-License-Identifier: GPL-2.0

//! Listening for connections.
//!
//! [`Listener::bind`] is the entry point. Each request waits on an [`AcceptQueue`], becomes a
//! [`CmId`] under its device, and is passed to the ULP's handler. Requests that are still waiting
//! when the listener stops are rejected.

use super::{
    client::{Client, ClientInner},
    cm::{AcceptQueue, CmId, CmIdInner, RawCmId, SockAddr, BACKLOG},
    kinds,
};
use crate::{
    bindings,
    object::{impl_destroy, Handle, Kind, Node, NodeBuilder, Resource},
    sys::log_err,
};
use core::net::{Ipv4Addr, SocketAddr};
use kernel::{error::to_result, fmt, prelude::*, sync::Arc};

type ConnectHandler = Arc<dyn Fn(CmId) -> Result + Send + Sync>;

pub(crate) struct ListenerInner {
    node: Arc<Node>,
    address: SocketAddr,
    id: RawCmId,
    /// A second ID when listening on `[::]`. One ID for both families would work on RoCE, but iWARP
    /// then reports an IPv4 peer with a mapped address, which the CM rejects.
    ipv4: Option<RawCmId>,
    accept_queue: Arc<AcceptQueue>,
}

impl ListenerInner {
    fn create(
        client: &Arc<ClientInner>,
        address: SocketAddr,
        handler: ConnectHandler,
    ) -> Result<Handle<Self>> {
        let accept_queue = AcceptQueue::new()?;
        let new_id = || RawCmId::new(Some(accept_queue.clone()));
        let both_families = address.is_ipv6() && address.ip().is_unspecified();
        let (id, ipv4) = (new_id()?, both_families.then(new_id).transpose()?);
        let init = |node| {
            Ok(Self {
                node,
                address,
                id,
                ipv4,
                accept_queue,
            })
        };
        NodeBuilder::under(client.node()).create(init, |this| {
            let target = (this.clone(), client.clone(), handler);
            let work = &this.accept_queue.work;
            work.start(&target, |(this, client, handler)| {
                this.node.run_callback(|| this.deliver(client, handler))
            })?;
            this.listen(&this.id, address)?;
            if let Some(id) = &this.ipv4 {
                this.listen(id, (Ipv4Addr::UNSPECIFIED, address.port()).into())?;
            }
            Ok(())
        })
    }

    fn deliver(&self, client: &ClientInner, handler: &ConnectHandler) {
        while let Some(request) = self.accept_queue.pop() {
            let Ok(id) = CmIdInner::create(client, request, true) else {
                continue;
            };
            let node = id.node().clone();
            if let Err(error) = handler(CmId(id)) {
                log_err!(error, "{} turned a connection down", node.owner().name());
                node.destroy_async();
            }
        }
    }

    /// Binds `id`, one of the listener's own IDs, and listens on it. Called only from `create`.
    fn listen(&self, id: &RawCmId, address: SocketAddr) -> Result {
        id.context.set_node(&self.node)?;
        let id = id.as_raw();
        // SAFETY: `id` is valid until `stop`, which waits for `create`.
        to_result(unsafe { bindings::rdma_set_afonly(id, 1) })?;
        // SAFETY: `id` is valid until `stop`, and the socket address outlives the call.
        to_result(unsafe { bindings::rdma_bind_addr(id, SockAddr::from(address).as_raw()) })?;
        // SAFETY: `id` is valid until `stop`, which waits for `create`.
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
            // SAFETY: A listening ID has no QP. Its only other user is `create`, which has
            // finished.
            unsafe { id.destroy() };
        }
        self.accept_queue.work.stop();
        while self.accept_queue.pop().is_some() {}
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " address={}", self.address)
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
    /// Listens on `address`. Sleeps. Fails with `EADDRINUSE` or `EADDRNOTAVAIL`.
    ///
    /// An unspecified address covers all devices, present and future, and `[::]` covers IPv4 too. A
    /// listener on a device's own address is torn down with that device. Dropping a listener frees
    /// its address in the background; destroy it to reuse the address at once.
    ///
    /// `handler` gets one request at a time, in one of ibal's shared threads, and may sleep. If it
    /// returns an error, that connection is rejected or closed.
    pub fn bind(
        client: &Client,
        address: SocketAddr,
        handler: impl Fn(CmId) -> Result + Send + Sync + 'static,
    ) -> Result<Self> {
        ListenerInner::create(client.0.arc(), address, Arc::new(handler, GFP_KERNEL)?).map(Self)
    }
}
