// SPDX-License-Identifier: GPL-2.0

//! Devices by name, queues on them, and operations that wait for their completion.

use super::base::*;
use core::net::IpAddr;
use ibal::*;
use kernel::str::CString;

pub(crate) const PORT: u32 = 1;
pub(crate) const QKEY: u32 = 0x1234;

pub(crate) const MOCK_BOUNCE: &CStr = c"mock_bounce";
pub(crate) const MOCK_IOMMU: &CStr = c"mock_iommu";

pub(crate) fn open_client(name: &CStr, ops: impl ClientOps) -> Result<Client> {
    let module = kernel::module::this_module::<crate::LocalModule>();
    Client::open(module, name, ops)
}

pub(crate) fn is_named(device: &Device, name: &CStr) -> bool {
    CString::try_from_fmt(fmt!("{}", device)).is_ok_and(|its| *its == *name)
}

pub(crate) fn find_device(client: &Client, name: &CStr) -> Option<Device> {
    client.devices().find(|device| is_named(device, name))
}

/// A client with a domain on one device. The fields drop in this order.
pub(crate) struct Rig {
    pub(crate) domain: Domain,
    pub(crate) device: Device,
    pub(crate) client: Client,
}

/// A queue of ours, and the peer's end of it. On a loopback they are the same.
pub(crate) struct Link {
    pub(crate) ours: Queue,
    pub(crate) peer: Queue,
}

impl Rig {
    /// On the device under test.
    pub(crate) fn new() -> Result<Self> {
        Self::open(c"test", env().device())
    }

    pub(crate) fn open(client: &CStr, device: &CStr) -> Result<Self> {
        let client = open_client(client, ())?;
        let device = find_device(&client, device).ok_or(ENODEV)?;
        Self::on(client, device)
    }

    fn on(client: Client, device: Device) -> Result<Self> {
        Ok(Self {
            domain: Domain::new(&device)?,
            device,
            client,
        })
    }

    pub(crate) fn is_siw(&self) -> bool {
        is_named(&self.device, env().siw_device())
    }

    /// ibal does not tell a device's driver, so this goes by the usual name of such a link.
    pub(crate) fn is_rxe(&self) -> bool {
        is_named(&self.device, env().device()) && env().device().to_bytes().starts_with(b"rxe")
    }

    /// Describes a queue with two slots each way.
    pub(crate) fn queue(&self) -> QueueBuilder<'_> {
        Queue::builder(&self.domain).send_depth(2).recv_depth(2)
    }

    pub(crate) fn loopback(&self) -> Result<Queue> {
        self.queue().loopback(PORT)
    }

    pub(crate) fn path(&self) -> Result<Path> {
        Path::loopback(&self.device, PORT)
    }

    /// A key for a MAD pool with the default settings.
    pub(crate) fn pool_key(&self) -> Result<PoolKey> {
        PoolKey::new(&MadPool::builder(&self.client).build()?, &self.domain)
    }

    /// Loops `ours` back. siw cannot, so there it is connected to a new queue in `peers_domain`.
    pub(crate) fn link(&self, ours: QueueBuilder<'_>, peers_domain: &Domain) -> Result<Link> {
        if !self.is_siw() {
            let ours = ours.loopback(PORT)?;
            let peer = ours.clone();
            return Ok(Link { ours, peer });
        }
        let address = (env().siw_ip4().ok_or(EADDRNOTAVAIL)?, fresh_port()).into();
        let (domain, accepted) = (peers_domain.clone(), Mailbox::new()?);
        let post = accepted.sender();
        let _listener = Listener::bind(&self.client, address, move |request| {
            let peer = Queue::builder(&domain).connected(&request)?;
            peer.accept(&[]).map(|()| post(peer))
        })?;
        let ours = ours.connected(&CmId::resolve(&self.client, address)?)?;
        ours.connect(&[])?;
        let peer = accepted.take()?;
        Ok(Link { ours, peer })
    }

    /// The address that a loopback path has.
    pub(crate) fn own_ip(&self) -> Result<IpAddr> {
        Ok(self.path()?.gid.ok_or(EADDRNOTAVAIL)?.to_canonical())
    }
}

/// The connection manager keeps a port for a while, so each use takes a new one.
pub(crate) fn fresh_port() -> u16 {
    static USED: Counter = Counter::new();
    20_000 + USED.bump() as u16
}

/// Runs `test` on each device. One that is absent skips the case, unless it is the one under test.
pub(crate) fn on_devices(names: &[&CStr], test: &dyn Fn(&Rig) -> Result) -> Result {
    let mut verdict = Ok(());
    let is_wanted = |name: &&&CStr| !env().mock_only || [MOCK_BOUNCE, MOCK_IOMMU].contains(name);
    for &name in names.iter().filter(is_wanted).filter(|_| !is_left_out()) {
        let client = open_client(c"test", ())?;
        let Some(device) = find_device(&client, name) else {
            ensure!(name != env().device());
            skip(c"needs siw and both mock devices");
            continue;
        };
        let rig = Rig::on(client, device)?;
        let outcome = test(&rig).inspect_err(|error| pr_err!("on {}: {:?}\n", rig.device, error));
        verdict = verdict.and(outcome);
        rig.client.close();
    }
    verdict
}

/// The mock devices show a wrong DMA map, sync or unmap, which rxe would not notice.
pub(crate) fn on_device_and_mocks(test: impl Fn(&Rig) -> Result) -> Result {
    on_devices(&[env().device(), MOCK_BOUNCE, MOCK_IOMMU], &test)
}

/// Gives `call` a function of `ibal_mock`, if that is loaded. Linking to it would require it.
///
/// # Safety
///
/// `F` is the type of a pointer to the function `name`.
pub(crate) unsafe fn with_mock<F, T>(name: &CStr, call: impl FnOnce(F) -> T) -> Option<T> {
    extern "C" {
        fn __symbol_get(name: *const c_char) -> *mut c_void;
        fn __symbol_put(name: *const c_char);
    }
    // SAFETY: `name` is a C string.
    let function = core::ptr::NonNull::new(unsafe { __symbol_get(name.as_char_ptr()) })?;
    // SAFETY: The caller guarantees that `F` is this pointer's type.
    let value = call(unsafe { core::mem::transmute_copy(&function) });
    // SAFETY: `__symbol_get` took the module reference that this drops.
    unsafe { __symbol_put(name.as_char_ptr()) };
    Some(value)
}

/// Starts an operation, and waits for the value that its closure gives to the promise.
pub(crate) fn wait<T: Unpin, R, E: Into<Error>>(
    start: impl FnOnce(Promise<T>) -> Result<R, E>,
) -> Result<T> {
    let (promise, pending) = Pending::new()?;
    start(promise).map_err(Into::into)?;
    pending.wait(limit())
}

/// Posts a receive of `len` bytes.
pub(crate) fn receive(queue: &Queue, len: usize) -> Result<Pending<Result<Buffer>>> {
    let (done, arrival) = Pending::new()?;
    queue.recv(Buffer::new(len)?, |got, buffer| {
        done.keep(got.map(|_| buffer))
    })?;
    Ok(arrival)
}

pub(crate) fn rdma_read(queue: &Queue, from: Remote, len: usize) -> Result<Buffer> {
    let sink = Buffer::new(len)?;
    wait(|done| queue.read(sink, from, |read, sink| done.keep(read.map(|()| sink))))?
}

pub(crate) fn rdma_write(queue: &Queue, into: Remote, bytes: &[u8]) -> Result {
    let source = buffer_of(bytes)?;
    wait(|done| queue.write(source, into, |written, _| done.keep(written)))?
}

/// Sends `bytes` from one queue to a receive on the other, and tells whether they arrived.
pub(crate) fn carries(from: &Queue, to: &Queue, bytes: &[u8]) -> Result<bool> {
    let (arrival, message) = (receive(to, bytes.len() + 8)?, buffer_of(bytes)?);
    wait(|done| from.send(message, |sent, _| done.keep(sent)))??;
    Ok(*arrival.wait(limit())?? == *bytes)
}

pub(crate) fn buffer_of(bytes: &[u8]) -> Result<Buffer> {
    bytes.try_into()
}

pub(crate) fn filled(len: usize, fill: u8) -> Result<Buffer> {
    let mut buffer = Buffer::new(len)?;
    buffer.fill(fill);
    Ok(buffer)
}

/// Where datagrams for `queue` go.
pub(crate) fn destination(address: &Address, queue: u32) -> Destination<'_> {
    let qkey = QKEY;
    Destination {
        address,
        queue,
        qkey,
    }
}

/// Becomes ready when `object` is released.
pub(crate) fn release_of(object: &impl Object) -> Result<Mailbox<()>> {
    let released = Mailbox::new()?;
    let post = released.sender();
    object.when_released(move || post(())).map(|()| released)
}

/// For a MAD that is sent once, and whose wait does not end during a test.
pub(crate) fn no_retry() -> Retry {
    Retry::new(NEVER, 0)
}

/// For a MAD that is repeated until it is answered, however slow the machine is.
pub(crate) fn retry_every(msecs: i64) -> Retry {
    Retry::new(Delta::from_millis(msecs), u32::MAX)
}
