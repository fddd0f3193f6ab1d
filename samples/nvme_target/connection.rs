// SPDX-License-Identifier: GPL-2.0

//! The RDMA transport: one connection for each pair of NVMe queues.
//!
//! Data moves straight between the namespace and the host's memory, in one chain with the
//! response. So a command takes one doorbell on the send queue, and one completion from it.
//!
//! Lock order: `Connection::state`, then the subsystem's list of connections.

use crate::{
    spec::{ensure, CmRequest, CmStatus, Command, ConnectData, Data, Response, Status},
    subsystem::{Controller, Subsystem},
};
use core::net::SocketAddr;
use ibal::{
    wr, Buffer, CmId, Destroy, Domain, Message, MessagePool, Object, Queue, Remote, Storage,
};
use kernel::{
    impl_has_hr_timer,
    prelude::*,
    sync::{new_mutex, Arc, ArcBorrow, Mutex, SetOnce},
    time::{hrtimer::*, Delta, Monotonic},
};

/// The most entries in a submission queue.
pub(crate) const MAX_DEPTH: u16 = 128;
/// The most data in a command, and the most in its capsule.
pub(crate) const MAX_TRANSFER: usize = 1 << 20;
pub(crate) const MAX_IN_CAPSULE: usize = 4096;
/// How many of a queue's commands run at once. This, not the depth, sizes the send queue.
const MAX_RUNNING: u32 = 32;
/// How long a host may hold a queue without a Connect command.
const CONNECT_TIMEOUT_MS: u32 = 60_000;

/// A command, and its in-capsule data.
type Capsule = (Message, Message);

/// What is left to do for a command that has been checked.
pub(crate) enum Action {
    Respond(Status),
    ToHost(Storage, Remote),
    FromHost(Storage, Remote),
    /// Fetch the data of a Connect command.
    Connect(Remote),
    /// Leave it outstanding.
    Hold,
}

/// The subsystem and the posted operations own a connection, until its queue is released.
#[pin_data]
pub(crate) struct Connection {
    pub(crate) subsystem: Arc<Subsystem>,
    pub(crate) controller: SetOnce<Arc<Controller>>,
    pub(crate) queue: Queue,
    pub(crate) qid: u16,
    pub(crate) depth: u16,
    pub(crate) local: SocketAddr,
    /// One for each command that may run.
    responses: MessagePool,
    timer: Arc<Timer>,
    #[pin]
    state: Mutex<State>,
}

pub(crate) struct State {
    /// Capsules that wait for a response buffer, oldest first. There is room for every receive.
    waiting: KVVec<Capsule>,
    head: u16,
    timer: Option<ArcHrTimerHandle<Timer>>,
}

impl Connection {
    /// Answers an RDMA_CM request.
    pub(crate) fn accept(id: &CmId, subsystem: &Arc<Subsystem>) -> Result {
        let this = Self::check(id, subsystem).and_then(|request| {
            Self::new(id, subsystem, &request).map_err(|_| CmStatus::NoResources)
        });
        match this {
            Ok(this) => {
                let mut reply = [0; 32];
                reply[2..4].copy_from_slice(&this.depth.to_le_bytes());
                this.queue.accept(&reply)
            }
            Err(status) => id.reject(&[0, 0, status as u8, 0]),
        }
    }

    fn check(id: &CmId, subsystem: &Subsystem) -> Result<CmRequest, CmStatus> {
        let mut data = [0; size_of::<CmRequest>()];
        let len = id.peer_data(&mut data);
        let request = CmRequest::read_from_bytes(&data[..len]);
        let request = request.map_err(|_| CmStatus::InvalidLength)?;
        let (qid, sqsize) = (request.qid.get(), request.hsqsize.get());
        ensure(request.recfmt == 0, CmStatus::InvalidRecfmt)?;
        ensure((1..MAX_DEPTH).contains(&sqsize), CmStatus::InvalidHsqsize)?;
        ensure(request.hrqsize >= sqsize, CmStatus::InvalidHrqsize)?;
        subsystem.admit(qid, request.cntlid.get())?;
        Ok(request)
    }

    fn new(id: &CmId, subsystem: &Arc<Subsystem>, request: &CmRequest) -> Result<Arc<Self>> {
        let (qid, depth) = (request.qid.get(), request.hsqsize.get() + 1);
        // With a domain for each connection, no host can use a key that was made for another.
        let domain = Domain::new(&id.device()?)?;
        let pool = |size, n| MessagePool::builder(&domain, size).min(n).max(n).build();
        let commands = pool(size_of::<Command>(), depth.into())?;
        let in_capsule = pool(MAX_IN_CAPSULE, depth.into())?;
        let responses = pool(size_of::<Response>(), MAX_RUNNING)?;
        let queue = Queue::builder(&domain)
            .recv_depth(depth.into())
            .recv_sges(2)
            .send_depth(MAX_RUNNING)
            .max_inline(size_of::<Response>() as u32)
            .transfers(MAX_RUNNING, if qid == 0 { 4096 } else { MAX_TRANSFER })
            .connected(id)?;

        let init = try_pin_init!(Self {
            subsystem: subsystem.clone(),
            controller: SetOnce::new(),
            timer: Timer::new(queue.clone(), id.peer_addr())?,
            state <- new_mutex!(State {
                waiting: KVVec::with_capacity(depth.into(), GFP_KERNEL)?,
                head: 0,
                timer: None,
            }),
            local: id.local_addr(),
            queue,
            qid,
            depth,
            responses,
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        for _ in 0..depth {
            this.receive((commands.get()?, in_capsule.get()?))?;
        }
        this.set_timer(&mut this.state.lock(), CONNECT_TIMEOUT_MS);
        subsystem.add(&this)?;
        Ok(this)
    }

    /// Ends the connection in `ms` milliseconds unless this is called again, or never for 0.
    pub(crate) fn set_timer(&self, state: &mut State, ms: u32) {
        // Dropping a handle cancels the timer, so the old one has to go first.
        state.timer = None;
        let delay = Delta::from_millis(ms.into());
        state.timer = (ms != 0).then(|| self.timer.clone().start(delay));
    }

    fn receive(self: &Arc<Self>, capsule: Capsule) -> Result {
        let this = self.clone();
        Ok(self.queue.recv(capsule, move |received, capsule| {
            this.advance(|state| {
                received?;
                Ok(state.waiting.push_within_capacity(capsule)?)
            })
        })?)
    }

    /// Handles a completion with `step`, and then starts the commands that can run.
    fn advance(self: &Arc<Self>, step: impl FnOnce(&mut State) -> Result) {
        let mut state = self.state.lock();
        let result = step(&mut state).and_then(|()| self.start_waiting(&mut state));
        if let (Err(error), true) = (result, self.queue.is_live()) {
            if error != ECANCELED {
                pr_warn!("disconnecting {:?}: {:?}\n", self.timer.peer, error);
            }
            self.queue.destroy_async();
        }
    }

    fn start_waiting(self: &Arc<Self>, state: &mut State) -> Result {
        // Once a queue has ended, the host may have sent its commands again on another.
        while !state.waiting.is_empty() && self.queue.is_live() {
            let Ok(response) = self.responses.get() else {
                break;
            };
            let capsule = state.waiting.remove(0)?;
            let command = Command::read_from_bytes(&capsule.0).map_err(|_| EPROTO)?;
            state.head = (state.head + 1) % self.depth;
            let action = self.execute(state, &command, &capsule.1);
            // The host may send its next command as soon as it has the response.
            self.receive(capsule)?;
            self.post(state, command, action, response)?;
        }
        Ok(())
    }

    fn execute(&self, state: &mut State, command: &Command, data: &[u8]) -> Result<Action, Status> {
        const FABRICS: u8 = 0x7f;
        const CONNECT: u8 = 0x01;
        // It must use SGLs, and not be fused.
        ensure(command.flags == 0x40, Status::INVALID_FIELD)?;
        let fctype = (command.opcode == FABRICS).then_some(command.nsid.get() as u8);
        match (self.controller.as_ref(), fctype) {
            (None, Some(CONNECT)) => match command.data(size_of::<ConnectData>(), data)? {
                Data::InCapsule(data) => self.connect(state, command, data),
                Data::Keyed(remote) => Ok(Action::Connect(remote)),
            },
            (None, _) | (_, Some(CONNECT)) => Err(Status::SEQUENCE_ERROR),
            _ if self.qid != 0 => self.subsystem.namespace.execute(command, data),
            (Some(controller), Some(fctype)) => self.property(controller, command, fctype),
            (Some(controller), None) => self.admin(state, controller, command),
        }
    }

    fn post(
        self: &Arc<Self>,
        state: &State,
        command: Command,
        action: Result<Action, Status>,
        response: Message,
    ) -> Result {
        let (queue, this) = (&self.queue, self.clone());
        let send = |status, mut message: Message| -> Result<_> {
            let Status(status, result) = status;
            let response = Response {
                result: result.into(),
                sqhd: state.head.into(),
                sqid: self.qid.into(),
                cid: command.cid,
                status: (status << 1).into(),
            };
            message.extend_from_slice(response.as_bytes())?;
            Ok(wr::send(message).invalidate(command.invalidate()))
        };
        match action.unwrap_or_else(Action::Respond) {
            Action::Respond(status) => {
                queue.post(send(status, response)?, move |sent, it| this.sent(sent, it))?
            }
            Action::ToHost(data, remote) => {
                let chain = (wr::write(data, remote), send(Status::SUCCESS, response)?);
                queue.post(chain, move |sent, (_, it)| this.sent(sent, it))?
            }
            // The response is fenced, and is flushed if the read fails.
            Action::FromHost(data, remote) => {
                let chain = (wr::read(data, remote), send(Status::SUCCESS, response)?);
                queue.post(chain, move |sent, (_, it)| this.sent(sent, it))?
            }
            Action::Connect(remote) => {
                let command = KBox::new(command, GFP_KERNEL)?;
                let read = wr::read(Buffer::new(size_of::<ConnectData>())?, remote);
                queue.post(read, move |read, data| {
                    this.advance(|state| {
                        read?;
                        let action = this.connect(state, &command, &data);
                        this.post(state, KBox::into_inner(command), action, response)
                    })
                })?
            }
            Action::Hold => (),
        }
        Ok(())
    }

    fn sent(self: &Arc<Self>, result: Result, response: Message) {
        drop(response);
        self.advance(|_| result);
    }
}

/// Ends a connection whose host has gone silent.
#[pin_data]
struct Timer {
    #[pin]
    timer: HrTimer<Self>,
    queue: Queue,
    peer: SocketAddr,
}

impl Timer {
    fn new(queue: Queue, peer: SocketAddr) -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { timer <- HrTimer::new(), queue, peer }),
            GFP_KERNEL,
        )
    }
}

impl_has_hr_timer! {
    impl HasHrTimer<Self> for Timer { mode: RelativeSoftMode<Monotonic>, field: self.timer }
}

impl HrTimerCallback for Timer {
    type Pointer<'a> = Arc<Self>;

    fn run(this: ArcBorrow<'_, Self>, _: HrTimerCallbackContext<'_, Self>) -> HrTimerRestart {
        pr_warn!("disconnecting {:?}: the host has timed out\n", this.peer);
        this.queue.destroy_async();
        HrTimerRestart::NoRestart
    }
}
