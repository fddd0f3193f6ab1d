// SPDX-License-Identifier: GPL-2.0

//! Agents on QP1, as objects in the tree.
//!
//! The protocol runs under one mutex, in whichever thread has something for it: a sender, `ib_mad`
//! or the `clock`. Only the `herald` and the teardown call the ULP, never under that mutex. Nothing
//! waits for the network under it or in the `herald`: senders resolve their peers beforehand, and
//! the way back to a requester is resolved in the background.

mod api;
mod class;
mod engine;
mod incoming;
mod outgoing;

pub use api::{MadAgent, MadAgentBuilder, Retry, SendId};
pub(crate) use outgoing::{Outcome, Purpose};

use super::{element::Mad, header::MadHeader, key::PoolKeyInner};
use crate::{
    object::{Handle, Kind, Node, NodeBuilder, Resource},
    sys::{
        active_ref::ActiveRef,
        log::log_err,
        reclaim,
        work::{DelayedWork, Workqueue},
    },
    verbs::{
        device::DeviceInner,
        kinds,
        mad::{Arrival, Class, MadPeer, Registration, Route, Sink},
        queue::Refused,
    },
};
use engine::{Engine, News};
use kernel::{
    fmt,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use outgoing::{Done, Order, Outgoing, NEVER};

/// Records are searched one by one, so there must not be many.
const MAX_RECORDS: usize = 1024;

/// What an agent is made with. A limit of zero selects its default.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) port: u32,
    pub(crate) class: Class,
    pub(crate) max_sends: usize,
    pub(crate) max_transfers: usize,
    pub(crate) max_size: usize,
}

impl Settings {
    /// Each open request may have its response in reassembly, whatever else peers send.
    fn max_rmpp_records(&self) -> usize {
        self.max_transfers + self.max_sends
    }

    fn checked(mut self) -> Result<Self> {
        let or = |value, default| if value == 0 { default } else { value };
        self.class.version = self.class.version.max(1);
        self.max_sends = or(self.max_sends, 64);
        self.max_transfers = or(self.max_transfers, 8);
        self.max_size = or(self.max_size, 2 << 20);
        self.class.check()?;
        if self.max_sends.max(self.max_transfers) > MAX_RECORDS
            || !(256..=Mad::MAX_SIZE).contains(&self.max_size)
        {
            return Err(log_err!(
                EINVAL,
                "an agent has up to 1024 sends and transfers, of 256 bytes to 16 MiB"
            ));
        }
        // Peers decide how much of this is used.
        if !reclaim::fits_in_ram(self.max_transfers.saturating_mul(self.max_size)) {
            return Err(log_err!(
                ENOMEM,
                "an agent's transfers could take more than half of the memory"
            ));
        }
        Ok(self)
    }
}

/// Takes a request, and may return the response.
pub(crate) type Handler = KBox<dyn FnMut(Mad, &MadPeer) -> Option<Mad> + Send>;

#[pin_data]
pub(crate) struct AgentInner {
    node: Arc<Node>,
    settings: Settings,
    /// Set from the start to the stop.
    #[pin]
    engine: Mutex<Option<KBox<Engine>>>,
    /// The herald takes it out for each call, so that the ULP runs under no lock of ours.
    #[pin]
    handler: Mutex<Option<Handler>>,
    /// Each send has a detached pass, from its start until its callback.
    #[pin]
    sending: ActiveRef,
    clock: DelayedWork,
    herald: DelayedWork,
}

impl AgentInner {
    pub(crate) fn create(
        device: &DeviceInner,
        key: &Arc<PoolKeyInner>,
        settings: Settings,
        handler: Option<Handler>,
    ) -> Result<Handle<Self>> {
        let settings = settings.checked()?;
        if handler.is_some() != (settings.class.methods != 0) {
            return Err(log_err!(
                EINVAL,
                "an agent needs both methods and a handler, or neither"
            ));
        }
        if !Arc::ptr_eq(device.node().owner(), key.node().owner()) {
            return Err(log_err!(
                EINVAL,
                "the device and the pool key belong to different clients"
            ));
        }
        let init = |node| {
            try_pin_init!(Self {
                node,
                settings,
                engine <- new_mutex!(None, "ibal::MadAgent::engine"),
                handler <- new_mutex!(handler, "ibal::MadAgent::handler"),
                sending <- ActiveRef::new(),
                clock: DelayedWork::new(Workqueue::Background)?,
                herald: DelayedWork::new(Workqueue::Callbacks)?,
            })
        };
        let place = NodeBuilder::under(device.node()).using(key.node());
        place.create(init, |this| {
            this.clock.start(this, |this| this.tick())?;
            this.herald
                .start(this, |this| this.node.callback(|| this.announce()))?;
            // SAFETY: We are inside the device's gate, and `stop` drops the engine.
            let registration = unsafe {
                Registration::new(&device.adapter, settings.port, settings.class, this.clone())
            }?;
            let engine = Engine::new(settings, key.clone(), registration)?;
            *this.engine.lock() = Some(engine);
            Ok(())
        })
    }

    pub(crate) fn port(&self) -> u32 {
        self.settings.port
    }

    /// Runs `step`, and then schedules what it has made due.
    fn drive<T>(&self, step: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let mut engine = self.engine.lock();
        let engine = engine.as_deref_mut().ok_or(ENODEV)?;
        let value = step(engine);
        self.follow_up(engine);
        Ok(value)
    }

    fn follow_up(&self, engine: &mut Engine) {
        engine.end_orphans();
        if engine.has_news() {
            self.herald.schedule();
        }
        let deadline = engine.next_deadline();
        if deadline < engine.alarm {
            engine.alarm = deadline;
            self.clock.schedule();
        }
    }

    fn tick(&self) {
        let _ = self.drive(|engine| {
            engine.expire();
            engine.alarm = engine.next_deadline();
            if engine.alarm != NEVER {
                let left = engine.alarm.saturating_sub(engine.now());
                self.clock.schedule_in(left.clamp(0, 1 << 30) as u32 + 1);
            }
        });
    }

    /// Tells the ULP one thing. If there is more, `drive` has scheduled the next run.
    fn announce(&self) {
        match self.drive(Engine::take_news) {
            Ok(Some(News::Completed(send))) => self.complete(KBox::into_inner(send)),
            Ok(Some(News::Request(mad, from))) if self.node.is_live() => {
                let tid = MadHeader::of(mad.bytes()).map_or(0, MadHeader::transaction_id);
                if self.serve(mad, &from).is_err() {
                    let _ = self.drive(|engine| engine.unanswered(tid, &from));
                }
            }
            _ => {}
        }
    }

    fn complete(&self, send: Outgoing) {
        // SAFETY: `send` detached a pass for this record, which is consumed here.
        drop(unsafe { self.sending.reattach() });
        send.complete();
    }

    fn serve(&self, request: Mad, from: &MadPeer) -> Result {
        let header = MadHeader::of(request.bytes())?;
        let (tid, method) = (header.transaction_id(), header.method());
        let mut handler = self.handler.lock().take();
        let response = handler.as_mut().and_then(|handler| handler(request, from));
        *self.handler.lock() = handler;
        let Some(mut response) = response else {
            return Ok(());
        };
        let header = MadHeader::of_mut(response.bytes_mut())?;
        header.set_transaction_id(tid);
        if !class::is_response(header) {
            header.set_method(class::response_method(method));
        }
        self.send(
            response,
            from,
            Retry::for_response(),
            Purpose::Reply,
            |_, _| (),
        )?;
        Ok(())
    }

    /// Starts a send, and returns its ID. Unless this fails, `done` is called exactly once.
    pub(crate) fn send(
        &self,
        mad: Mad,
        to: &MadPeer,
        retry: Retry,
        purpose: Purpose,
        done: impl FnOnce(Outcome, Mad) + Send + 'static,
    ) -> Result<u64, Refused<Mad>> {
        match KBox::new(Some(done), GFP_KERNEL) {
            Ok(done) => self.submit(mad, to, retry, purpose, done),
            Err(error) => Err(Refused::new(error.into(), mad)),
        }
    }

    fn submit(
        &self,
        mut mad: Mad,
        to: &MadPeer,
        retry: Retry,
        purpose: Purpose,
        done: KBox<dyn Done>,
    ) -> Result<u64, Refused<Mad>> {
        let prepare = || -> Result<_> {
            let guards = (self.node.enter()?, self.sending.enter()?);
            let wire = self.drive(|engine| engine.registration.wire.clone())?;
            // Resolving a peer can take a second: not under the mutex, and not in the herald.
            let route = match purpose {
                Purpose::Reply => Route::deferred(&wire, to),
                Purpose::Send | Purpose::Request => Route::new(&wire, to),
            };
            Ok((guards, route?))
        };
        let ((_inside, sending), route) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return Err(Refused::new(error, mad)),
        };
        // This outlives the lock: a refused callback's destructor is the ULP's code.
        let order = Order {
            route,
            retry,
            purpose,
            flow_controlled: self.settings.class.is_flow_controlled(),
            done,
        };
        let mut engine = self.engine.lock();
        let Some(engine) = engine.as_deref_mut() else {
            return Err(Refused::new(ENODEV, mad));
        };
        let id = match engine.admit(mad.bytes_mut(), &order) {
            Ok(admitted) => engine.send(admitted, mad, order),
            Err(error) => return Err(Refused::new(error, mad)),
        };
        sending.detach();
        self.follow_up(engine);
        Ok(id)
    }

    pub(crate) fn cancel(&self, id: u64) -> Result {
        let _inside = self.node.enter()?;
        self.drive(|engine| engine.cancel(id))?
    }

    pub(crate) fn delay(&self, id: u64, msecs: u32) -> Result {
        let _inside = self.node.enter()?;
        self.drive(|engine| engine.delay(id, msecs))?
    }
}

impl Sink for AgentInner {
    fn received(&self, arrival: &Arrival<'_>) {
        let _ = self.drive(|engine| engine.receive(arrival));
    }

    fn sent(&self, id: u64, status: Result) {
        let _ = self.drive(|engine| engine.sent(id, status));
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
        self.sending.try_close()
    }

    fn stop(&self) {
        self.clock.stop();
        self.herald.stop();
        let mut engine = self.engine.lock().take();
        for send in engine.iter_mut().flat_map(|engine| engine.close()) {
            self.complete(KBox::into_inner(send));
        }
        drop(engine);
        let handler = self.handler.lock().take();
        drop(handler);
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { port, class, .. } = self.settings;
        let (number, version, oui) = (class.number, class.version, class.oui);
        write!(
            f,
            " port={port} class={number:#x} version={version} oui={oui:#x}"
        )
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        if let Some(engine) = &*self.engine.lock() {
            engine.report(report);
        }
    }
}
