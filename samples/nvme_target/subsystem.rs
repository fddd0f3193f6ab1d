// SPDX-License-Identifier: GPL-2.0

//! The NVM subsystem: its namespace, its connections, and the controllers that they belong to.

use crate::{
    connection::{Action, Connection, State, MAX_TRANSFER},
    spec::{ensure, is_nqn, CmStatus, Command, ConnectData, Data, Status, DISCOVERY_NQN},
};
use ibal::{Destroy, Object, Storage};
use kernel::{
    prelude::*,
    str::CString,
    sync::{
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, Mutex,
    },
    time::{ClockSource, RealTime},
};

pub(crate) const NSID: u32 = 1;
pub(crate) const BLOCK_SHIFT: u8 = 9;
const MAX_CNTLID: u16 = 0xffef;
/// For a discovery host that asks for no timer. Nothing else would notice that it has died.
const DISCOVERY_KATO_MSECS: u32 = 120_000;

/// The pages belong to no device, so the data outlives every link.
#[derive(Clone)]
pub(crate) struct Namespace {
    pub(crate) data: Storage,
    /// When it was made. This is in its NGUID, so that no host takes a new one for the old.
    pub(crate) created: i64,
}

impl Namespace {
    pub(crate) fn new(size: usize) -> Result<Self> {
        let (data, created) = (Storage::new(size)?, RealTime::ktime_get());
        Ok(Self { data, created })
    }

    /// Checks an I/O command, and does what needs no RDMA.
    pub(crate) fn execute(&self, command: &Command, data: &[u8]) -> Result<Action, Status> {
        const FLUSH: u8 = 0x00;
        const WRITE: u8 = 0x01;
        const READ: u8 = 0x02;
        match (command.opcode, command.nsid.get()) {
            (FLUSH, NSID | u32::MAX) => Ok(Action::Respond(Status::SUCCESS)),
            (READ, NSID) => {
                let blocks = self.blocks(command)?;
                let remote = command.remote(blocks.len())?;
                Ok(Action::ToHost(blocks, remote))
            }
            (WRITE, NSID) => {
                let blocks = self.blocks(command)?;
                match command.data(blocks.len(), data)? {
                    Data::Keyed(remote) => return Ok(Action::FromHost(blocks, remote)),
                    Data::InCapsule(data) => blocks.write(0, data)?,
                }
                Ok(Action::Respond(Status::SUCCESS))
            }
            (FLUSH | WRITE | READ, _) => Err(Status::INVALID_NAMESPACE),
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    fn blocks(&self, command: &Command) -> Result<Storage, Status> {
        let [low, high, nlb, ..] = command.dwords();
        let len = (usize::from(nlb as u16) + 1) << BLOCK_SHIFT;
        ensure(len <= MAX_TRANSFER, Status::INVALID_FIELD)?;
        let slice = || {
            let slba = usize::try_from((u64::from(high) << 32) | u64::from(low)).ok()?;
            let start = slba.checked_mul(1 << BLOCK_SHIFT)?;
            self.data.slice(start..start.checked_add(len)?).ok()
        };
        slice().ok_or(Status::LBA_OUT_OF_RANGE)
    }
}

/// One host's association. It lasts as long as its admin queue, which alone changes it.
pub(crate) struct Controller {
    pub(crate) id: u16,
    pub(crate) is_discovery: bool,
    hostid: [u8; 16],
    hostnqn: CString,
    pub(crate) cc: Atomic<u32>,
    pub(crate) kato: Atomic<u32>,
    pub(crate) has_event_request: Atomic<bool>,
}

#[pin_data]
pub(crate) struct Subsystem {
    pub(crate) nqn: CString,
    pub(crate) namespace: Namespace,
    pub(crate) max_queues: u16,
    #[pin]
    connections: Mutex<Connections>,
}

#[derive(Default)]
struct Connections {
    all: KVVec<Arc<Connection>>,
    last_cntlid: u16,
}

impl Connections {
    fn of(&self, cntlid: u16) -> impl Iterator<Item = &Arc<Connection>> {
        let id = |it: &Connection| it.controller.as_ref().map(|controller| controller.id);
        self.all.iter().filter(move |it| id(it) == Some(cntlid))
    }

    fn controller(&self, cntlid: u16) -> Option<&Arc<Controller>> {
        self.of(cntlid).find(|it| it.qid == 0)?.controller.as_ref()
    }

    /// IDs go round, since a host that is reconnecting still counts its old one as taken.
    fn new_cntlid(&mut self) -> Option<u16> {
        let mut ids = Iterator::chain(self.last_cntlid + 1..=MAX_CNTLID, 1..=self.last_cntlid);
        self.last_cntlid = ids.find(|id| self.of(*id).next().is_none())?;
        Some(self.last_cntlid)
    }
}

impl Subsystem {
    pub(crate) fn new(nqn: &CStr, namespace: Namespace, max_queues: u16) -> Result<Arc<Self>> {
        let init = try_pin_init!(Self {
            nqn: nqn.try_into()?,
            namespace,
            max_queues,
            connections <- new_mutex!(Connections::default()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Checks that there is room for a queue. Requests come one at a time, so the room remains.
    pub(crate) fn admit(&self, qid: u16, cntlid: u16) -> Result<(), CmStatus> {
        let connections = self.connections.lock();
        ensure(qid < self.max_queues, CmStatus::InvalidQid)?;
        // Older hosts leave the ID at 0.
        let is_known = qid == 0 || cntlid == 0 || connections.controller(cntlid).is_some();
        ensure(is_known, CmStatus::InvalidCntlid)?;
        let has_room = connections.all.len() < self.max_queues.into();
        ensure(has_room, CmStatus::NoResources)
    }

    /// Keeps `connection` until its queue is released, whatever the cause.
    pub(crate) fn add(&self, connection: &Arc<Connection>) -> Result {
        let (mut connections, it) = (self.connections.lock(), connection.clone());
        let remove = move || it.subsystem.remove(&it);
        connection.queue.when_released(remove)?;
        Ok(connections.all.push(connection.clone(), GFP_KERNEL)?)
    }

    fn remove(&self, connection: &Arc<Connection>) {
        let mut connections = self.connections.lock();
        connections.all.retain(|it| !Arc::ptr_eq(it, connection));
        if let (0, Some(controller)) = (connection.qid, connection.controller.as_ref()) {
            let io_queues = connections.of(controller.id);
            io_queues.for_each(|it| it.queue.destroy_async());
        }
    }

    /// Starts to delete a controller's I/O queues, and returns whether any is left.
    pub(crate) fn delete_io_queues(&self, controller: &Controller) -> bool {
        let connections = self.connections.lock();
        let io_queues = connections.of(controller.id).filter(|it| it.qid != 0);
        io_queues.inspect(|it| it.queue.destroy_async()).count() != 0
    }
}

impl Connection {
    /// The Connect command: makes a controller for an admin queue, or finds that of an I/O queue.
    pub(crate) fn connect(
        &self,
        state: &mut State,
        command: &Command,
        data: &[u8],
    ) -> Result<Action, Status> {
        let [recfmt_qid, sqsize, kato, ..] = command.dwords();
        ensure(recfmt_qid as u16 == 0, Status::CONNECT_FORMAT)?;
        ensure(recfmt_qid >> 16 == self.qid.into(), Status::CONNECT_QID)?;
        ensure(sqsize as u16 == self.depth - 1, Status::CONNECT_SQSIZE)?;

        let data = ConnectData::ref_from_bytes(data).map_err(|_| Status::SGL_LENGTH)?;
        let nqn = |field| CStr::from_bytes_until_nul(field).ok();
        let subnqn = nqn(&data.subnqn).ok_or(Status::CONNECT_SUBNQN)?;
        let is_discovery = self.qid == 0 && subnqn.to_bytes() == DISCOVERY_NQN;
        let is_ours = is_discovery || subnqn == &*self.subsystem.nqn;
        ensure(is_ours, Status::CONNECT_SUBNQN)?;
        let hostnqn = nqn(&data.hostnqn).filter(|name| is_nqn(name.to_bytes()));
        let hostnqn = hostnqn.ok_or(Status::CONNECT_HOSTNQN)?;

        let mut connections = self.subsystem.connections.lock();
        let controller = if self.qid == 0 {
            ensure(data.cntlid == 0xffff, Status::CONNECT_CNTLID)?;
            let controller = Controller {
                id: connections.new_cntlid().ok_or(Status::CONNECT_BUSY)?,
                is_discovery,
                hostid: data.hostid,
                hostnqn: hostnqn.try_into().map_err(Error::from)?,
                cc: Atomic::new(0),
                kato: Atomic::new(if is_discovery && kato == 0 {
                    DISCOVERY_KATO_MSECS
                } else {
                    kato
                }),
                has_event_request: Atomic::new(false),
            };
            Arc::new(controller, GFP_KERNEL).map_err(Error::from)?
        } else {
            let found = connections.controller(data.cntlid.get());
            let found = found.filter(|it| !it.is_discovery);
            let found = found.ok_or(Status::CONNECT_CNTLID)?;
            ensure(&*found.hostnqn == hostnqn, Status::CONNECT_HOSTNQN)?;
            ensure(found.hostid == data.hostid, Status::CONNECT_HOSTID)?;
            let is_free = connections.of(found.id).all(|it| it.qid != self.qid);
            ensure(is_free && found.is_ready(), Status::SEQUENCE_ERROR)?;
            found.clone()
        };
        let (id, kato) = (controller.id, controller.kato.load(Relaxed));
        // Two Connect commands can have been fetching their data at once.
        ensure(self.controller.populate(controller), Status::SEQUENCE_ERROR)?;
        self.set_timer(state, if self.qid == 0 { kato } else { 0 });
        Ok(Action::Respond(Status(0, id.into())))
    }
}
