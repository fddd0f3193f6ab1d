// SPDX-License-Identifier: GPL-2.0

//! A client's objects on one device, and the peer that checks what their keys reach.

use crate::*;
use core::net::SocketAddr;

/// A transfer has up to this many bytes on each side of the boundary between two pages.
pub(crate) const EDGE: usize = 256;

/// Tells whether the device with this name is going.
#[derive(Clone)]
pub(crate) struct Removal {
    name: &'static CStr,
    count: Arc<Counter>,
}

impl Removal {
    pub(crate) fn new(name: &'static CStr) -> Result<Self> {
        let count = Arc::new(Counter::new(), GFP_KERNEL)?;
        Ok(Self { name, count })
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.count.get() != 0
    }

    /// Waits for something that never comes once the device has gone.
    pub(crate) fn wait_for<T>(&self, mut poll: impl FnMut() -> Option<T>) -> Result<T> {
        let mut value = None;
        ensure!(eventually(|| {
            sleep_ms(10);
            value = poll();
            value.is_some() || self.has_begun()
        }));
        value.ok_or(ENODEV)
    }
}

impl ClientOps for Removal {
    fn remove(&self, device: &Device) {
        if is_named(device, self.name) {
            self.count.bump();
        }
    }
}

fn queue(domain: &Domain) -> QueueBuilder<'_> {
    let queue = Queue::builder(domain).send_depth(16).recv_depth(2);
    queue.transfers(2, 2 * EDGE)
}

/// How a link is made on iWARP, whose QPs cannot be connected to themselves.
struct Server {
    address: SocketAddr,
    accepted: Mailbox<Result<Queue>>,
    _listener: Listener,
}

impl Server {
    fn new(client: &Client, domain: &Domain) -> Result<Self> {
        let address = (env().siw_ip4().ok_or(EADDRNOTAVAIL)?, fresh_port()).into();
        let (domain, accepted) = (domain.clone(), Mailbox::new()?);
        let post = accepted.sender();
        let _listener = Listener::bind(client, address, move |request| {
            let peer = queue(&domain).connected(&request)?;
            post(peer.accept(&[]).map(|()| peer));
            Ok(())
        })?;
        Ok(Self {
            address,
            accepted,
            _listener,
        })
    }

    fn connect(&self, client: &Client, domain: &Domain, removal: &Removal) -> Result<Link> {
        let ours = queue(domain).connected(&CmId::resolve(client, self.address)?)?;
        ours.connect(&[])?;
        let peer = removal.wait_for(|| self.accepted.try_take())??;
        Ok(Link { ours, peer })
    }
}

pub(crate) struct Session<'a> {
    client: &'a Client,
    pub(crate) device: Device,
    pub(crate) provider: Provider,
    pub(crate) removal: Removal,
    pub(crate) random: Random,
    pub(crate) domain: Domain,
    pub(crate) mrs: FastRegPool,
    pub(crate) key: PoolKey,
    pub(crate) lasting: lasting::Objects,
    server: Option<Server>,
    /// `None` after a refusal has ended it.
    link: Option<Link>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(
        client: &'a Client,
        device: Device,
        provider: Provider,
        removal: Removal,
        random: Random,
    ) -> Result<Self> {
        if provider == Provider::Rxe {
            // The core fills the GID table some time after the device arrives.
            let gid = || Path::loopback(&device, PORT).ok()?.gid;
            removal.wait_for(|| gid().filter(|gid| !gid.is_unicast_link_local()))?;
        }
        let domain = Domain::new(&device)?;
        let server = (provider == Provider::Siw).then(|| Server::new(client, &domain));
        let server = server.transpose()?;
        let via = server
            .as_ref()
            .map(|it| it.connect(client, &domain, &removal));
        Ok(Self {
            mrs: FastRegPool::builder(&domain).max(4).max_pages(2).build()?,
            key: PoolKey::new(&MadPool::builder(client).min(4).build()?, &domain)?,
            lasting: lasting::Objects::new(&domain, provider, via.transpose()?)?,
            server,
            link: None,
            client,
            device,
            provider,
            removal,
            random,
            domain,
        })
    }

    pub(crate) fn new_link(&self) -> Result<Link> {
        if let Some(server) = &self.server {
            return server.connect(self.client, &self.domain, &self.removal);
        }
        let ours = queue(&self.domain).loopback(PORT)?;
        let peer = ours.clone();
        Ok(Link { ours, peer })
    }

    /// The link that operations share.
    pub(crate) fn link(&mut self) -> Result<Link> {
        let Link { ours, peer } = self.link.take().map_or_else(|| self.new_link(), Ok)?;
        self.link = Some(Link {
            ours: ours.clone(),
            peer: peer.clone(),
        });
        Ok(Link { ours, peer })
    }

    pub(crate) fn random_bytes(&mut self, len: usize) -> Result<Buffer> {
        let mut bytes = Buffer::new(len)?;
        bytes.fill_with(|| self.random.below(256) as u8);
        Ok(bytes)
    }

    /// Has the peer read `len` bytes. The inner result is that of the work request.
    fn read(&mut self, remote: Remote, len: usize) -> Result<Result<Buffer>> {
        let (peer, sink) = (self.link()?.peer, Buffer::new(len)?);
        if self.provider != Provider::Siw {
            return wait(|done| peer.read(sink, remote, |it, sink| done.keep(it.map(|()| sink))));
        }
        // iWARP reads only into an MR.
        let sink = self.mrs.map_wait(sink, Access::ReadInto, None, limit())?;
        let read = wait(|done| peer.read_into(sink, remote, |it| done.keep(it)))?;
        Ok(read.map_err(Error::from))
    }

    /// Has the peer read `present` through `remote` and write over it. Returns what it wrote.
    pub(crate) fn exchange(&mut self, remote: Remote, present: &[u8]) -> Result<Buffer> {
        let (peer, written) = (self.link()?.peer, self.random_bytes(present.len())?);
        ensure!(*self.read(remote, present.len())?? == *present);
        rdma_write(&peer, remote, &written)?;
        // On iWARP only this shows that the write has arrived.
        ensure!(*self.read(remote, present.len())?? == *written);
        Ok(written)
    }

    /// The peer's read must be refused, which ends its connection.
    pub(crate) fn expect_dead(&mut self, remote: Remote) -> Result {
        ensure!(self.read(remote, 1)?.is_err());
        self.link = None;
        // A flush proves nothing about the key.
        match self.removal.has_begun() {
            true => Err(ENODEV),
            false => Ok(()),
        }
    }
}
