// SPDX-License-Identifier: GPL-2.0

//! Agents on QP1: sends, requests and responses, with retries and RMPP.
//!
//! [`AgentInner`] is the object in the tree, behind both [`MadAgent`] and the C API. Its
//! [`AgentEngine`] runs the protocol under the `engine` mutex, in the thread that has an event for
//! it: a sender, one of `ib_mad`'s handlers, or `timeout_work`.
//!
//! - Only `callback_work` and the teardown call the ULP, and never under that mutex.
//! - Nothing waits for the network under the mutex or in `callback_work`. Senders resolve their
//!   peers first, and the path back to a requester is resolved in the background.
//! - A send is either refused, or completes exactly once.

mod api;
mod engine;
mod send;

pub use api::{MadAgent, MadAgentBuilder, SendId};
pub use send::Retry;
pub(crate) use send::{SendKind, SendResult};

use super::{element::Mad, header::MadHeader, key::PoolKeyInner, rmpp::RmppStatus};
use crate::{
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    sys::{log_err, reclaim, ActiveRef, DelayedWork, Workqueue},
    verbs::{
        kinds, DeviceInner, MadAh, MadHandlers, MadPeer, MadRegistration, MgmtClass, RecvWc,
        Refused, MAD_BYTES,
    },
};
use engine::{AgentEngine, AgentEvent};
use kernel::{
    fmt,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use send::{SendCallback, SendParams, SendRecord, NEVER};

/// Records are searched linearly, so there must not be many.
const MAX_RECORDS: usize = 1024;

/// The attributes of an agent. A limit of zero selects its default.
#[derive(Clone, Copy, Default)]
pub(crate) struct AgentAttr {
    pub(crate) port: u32,
    pub(crate) class: MgmtClass,
    pub(crate) pkey: u16,
    pub(crate) max_sends: usize,
    pub(crate) max_transfers: usize,
    pub(crate) max_size: usize,
}

impl AgentAttr {
    /// Fills in the defaults, and checks the result.
    fn checked(mut self) -> Result<Self> {
        let or = |value, default| if value == 0 { default } else { value };
        self.class.version = self.class.version.max(1);
        self.max_sends = or(self.max_sends, 64);
        self.max_transfers = or(self.max_transfers, 8);
        self.max_size = or(self.max_size, 2 << 20);
        self.class.check()?;
        if self.max_sends.max(self.max_transfers) > MAX_RECORDS
            || !(MAD_BYTES..=Mad::MAX_SIZE).contains(&self.max_size)
        {
            let why = "an agent has up to 1024 sends and transfers, of 256 bytes to 16 MiB";
            return Err(log_err!(EINVAL, "{}", why));
        }
        // Peers decide how much of this is used.
        if !reclaim::fits_in_ram(self.max_transfers.saturating_mul(self.max_size)) {
            let why = "an agent's transfers could take more than half of the memory";
            return Err(log_err!(ENOMEM, "{}", why));
        }
        Ok(self)
    }

    /// Each outstanding request may have its response in reassembly, whatever else peers send.
    fn max_rmpp_records(&self) -> usize {
        self.max_transfers + self.max_sends
    }
}

/// The ULP's handler. It takes a request, and may return the response.
pub(crate) type RequestHandler = KBox<dyn FnMut(Mad, &MadPeer) -> Option<Mad> + Send>;

#[pin_data]
pub(crate) struct AgentInner {
    node: Arc<Node>,
    pub(crate) attr: AgentAttr,
    /// `None` before the agent has started, and after it has stopped.
    #[pin]
    engine: Mutex<Option<KBox<AgentEngine>>>,
    /// Taken out for each call, so that the ULP runs under no lock of ours.
    #[pin]
    handler: Mutex<Option<RequestHandler>>,
    /// Each send owns a detached active reference, from its start until its callback.
    #[pin]
    sends: ActiveRef,
    timeout_work: DelayedWork,
    callback_work: DelayedWork,
}

impl AgentInner {
    pub(crate) fn create(
        device: &DeviceInner,
        key: &Arc<PoolKeyInner>,
        attr: AgentAttr,
        handler: Option<RequestHandler>,
    ) -> Result<Handle<Self>> {
        let attr = attr.checked()?;
        if handler.is_some() != (attr.class.methods != 0) {
            let why = "an agent needs both methods and a handler, or neither";
            return Err(log_err!(EINVAL, "{}", why));
        }
        if !Arc::ptr_eq(device.node().owner(), key.node().owner()) {
            let why = "the device and the pool key belong to different clients";
            return Err(log_err!(EINVAL, "{}", why));
        }
        let init = |node| {
            try_pin_init!(Self {
                node,
                attr,
                engine <- new_mutex!(None, "ibal::MadAgent::engine"),
                handler <- new_mutex!(handler, "ibal::MadAgent::handler"),
                sends <- ActiveRef::new(),
                timeout_work: DelayedWork::new(Workqueue::Background)?,
                callback_work: DelayedWork::new(Workqueue::Callbacks)?,
            })
        };
        let builder = NodeBuilder::under(device.node()).using(key.node());
        builder.create(init, |this| {
            this.timeout_work.start(this, |this| this.run_timeouts())?;
            this.callback_work
                .start(this, |this| this.node.run_callback(|| this.run_callback()))?;
            let (adapter, AgentAttr { port, class, .. }) = (&device.adapter, attr);
            let pkey = Some(attr.pkey).filter(|pkey| *pkey != 0);
            // SAFETY: `create` holds an active reference to the device, so the adapter is not
            // released yet. `stop` drops the registration, and runs before the device is released.
            let reg = unsafe { MadRegistration::new(adapter, port, class, pkey, this.clone()) };
            let engine = AgentEngine::new(attr, key.clone(), reg?)?;
            *this.engine.lock() = Some(engine);
            Ok(())
        })
    }

    /// Runs `f` under the mutex, and schedules the work that results. `ENODEV` once stopped.
    fn with_engine<T>(&self, f: impl FnOnce(&mut AgentEngine) -> T) -> Result<T> {
        let mut engine = self.engine.lock();
        let engine = engine.as_deref_mut().ok_or(ENODEV)?;
        let value = f(engine);
        self.schedule_work(engine);
        Ok(value)
    }

    /// Call this after every change to `engine`, before unlocking it.
    fn schedule_work(&self, engine: &mut AgentEngine) {
        engine.stop_orphaned_responses();
        if engine.has_event() {
            self.callback_work.schedule();
        }
        let deadline = engine.next_deadline();
        if deadline < engine.next_timeout {
            engine.next_timeout = deadline;
            self.timeout_work.schedule();
        }
    }

    /// The body of `timeout_work`. It re-arms itself for the next deadline.
    fn run_timeouts(&self) {
        let _ = self.with_engine(|engine| {
            engine.expire();
            engine.next_timeout = engine.next_deadline();
            if engine.next_timeout != NEVER {
                let left = engine.next_timeout.saturating_sub(engine.now());
                let msecs = left.clamp(0, 1 << 30) as u32 + 1;
                self.timeout_work.schedule_in(msecs);
            }
        });
    }

    /// The body of `callback_work`. It delivers one event; `with_engine` requeues it for the next.
    fn run_callback(&self) {
        match self.with_engine(AgentEngine::take_event) {
            Ok(Some(AgentEvent::SendDone(send))) => self.complete_send(send),
            Ok(Some(AgentEvent::Request(mad, from))) if self.node.is_live() => {
                let tid = MadHeader::of(mad.bytes()).map_or(0, MadHeader::transaction_id);
                if self.handle_request(mad, &from).is_err() {
                    let _ = self.with_engine(|engine| engine.reply_failed(tid, &from));
                }
            }
            _ => {}
        }
    }

    fn complete_send(&self, send: KBox<SendRecord>) {
        // SAFETY: `submit` detached one reference for each record, and `send` is consumed here.
        drop(unsafe { self.sends.reattach() });
        KBox::into_inner(send).complete();
    }

    /// Calls the ULP's handler, and sends the response that it returns.
    fn handle_request(&self, request: Mad, from: &MadPeer) -> Result {
        let asked = MadHeader::of(request.bytes())?.clone();
        let mut handler = self.handler.lock().take();
        let reply = handler.as_mut().and_then(|handler| handler(request, from));
        *self.handler.lock() = handler;
        let Some(mut reply) = reply else {
            return Ok(());
        };
        MadHeader::of_mut(reply.bytes_mut())?.make_response_to(&asked);
        self.send(reply, from, Retry::for_reply(), SendKind::Reply, |_, _| ())?;
        Ok(())
    }

    /// Starts a send, and returns its ID. On success, `done` is called exactly once.
    pub(crate) fn send(
        &self,
        mad: Mad,
        to: &MadPeer,
        retry: Retry,
        kind: SendKind,
        done: impl FnOnce(SendResult, Mad) + Send + 'static,
    ) -> Result<u64, Refused<Mad>> {
        match KBox::new(Some(done), GFP_KERNEL) {
            Ok(done) => self.submit(mad, to, retry, kind, done),
            Err(error) => Err(Refused::new(error.into(), mad)),
        }
    }

    /// The part of [`AgentInner::send`] that is not generic.
    fn submit(
        &self,
        mut mad: Mad,
        to: &MadPeer,
        retry: Retry,
        kind: SendKind,
        done: KBox<dyn SendCallback>,
    ) -> Result<u64, Refused<Mad>> {
        let resolve = || -> Result<_> {
            let guards = (self.node.enter()?, self.sends.enter()?);
            let agent = self.with_engine(|engine| engine.registration.agent.clone())?;
            // Resolving can take a second, so do it neither under the mutex nor in `callback_work`.
            let ah = match kind {
                SendKind::Reply => MadAh::deferred(&agent, to),
                SendKind::Send | SendKind::Request => MadAh::new(&agent, &agent.refresh(to)?),
            };
            Ok((guards, ah?))
        };
        let ((_active, send_ref), ah) = match resolve() {
            Ok(resolved) => resolved,
            Err(error) => return Err(Refused::new(error, mad)),
        };
        // Declared before the guard: after a refusal, the destructor of `done` runs ULP code.
        let params = SendParams {
            ah,
            retry,
            kind,
            flow_controlled: self.attr.class.is_flow_controlled(),
            done,
        };
        let mut engine = self.engine.lock();
        let Some(engine) = engine.as_deref_mut() else {
            return Err(Refused::new(ENODEV, mad));
        };
        let id = match engine.prepare_send(mad.bytes_mut(), &params) {
            Ok(prepared) => engine.start_send(prepared, mad, params),
            Err(error) => return Err(Refused::new(error, mad)),
        };
        send_ref.detach();
        self.schedule_work(engine);
        Ok(id)
    }

    /// Calls `f` on the send `id`. Fails with `ENOENT` if that already has its result.
    fn modify_send(&self, id: u64, f: impl FnOnce(&mut SendRecord)) -> Result {
        let _active = self.node.enter()?;
        self.with_engine(|engine| {
            let send = engine.find_send(id).filter(|send| send.is_pending());
            send.map(f).ok_or(ENOENT)
        })?
    }

    pub(crate) fn cancel(&self, id: u64) -> Result {
        self.modify_send(id, |send| send.abort(ECANCELED, RmppStatus::Unspecified))
    }

    pub(crate) fn delay(&self, id: u64, msecs: u32) -> Result {
        self.modify_send(id, |send| send.delay(msecs))
    }
}

impl MadHandlers for AgentInner {
    fn recv_done(&self, wc: &RecvWc<'_>) {
        let _ = self.with_engine(|engine| engine.recv_done(wc));
    }

    fn send_done(&self, send_id: u64, status: Result) {
        let _ = self.with_engine(|engine| engine.send_done(send_id, status));
    }
}

impl Resource for AgentInner {
    fn kind() -> Kind {
        kinds::MAD_AGENT
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn try_close(&self) -> bool {
        self.sends.try_close()
    }

    fn stop(&self) {
        self.timeout_work.stop();
        self.callback_work.stop();
        let mut engine = self.engine.lock().take();
        for send in engine.iter_mut().flat_map(|engine| engine.abort_all()) {
            self.complete_send(send);
        }
        drop(engine);
        let handler = self.handler.lock().take();
        drop(handler);
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let AgentAttr { port, class, .. } = self.attr;
        write!(f, " port={port} class={:#x}", class.number)?;
        write!(f, " version={} oui={:#x}", class.version, class.oui)
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        if let Some(engine) = &*self.engine.lock() {
            engine.report(report);
        }
    }
}
