// SPDX-License-Identifier: GPL-2.0

//! An object that records when each step of its life happened.

use crate::{
    object::{Handle, Kind, Node, NodeBuilder, Owner, Resource},
    rig::*,
    sys::callback::Callback,
};

static CLOCK: Counter = Counter::new();

/// What happened to one probe. A step holds its time, or 0 before it has happened.
#[derive(Default)]
pub(crate) struct Record {
    pub(crate) refused: Counter,
    pub(crate) stopped: Counter,
    pub(crate) released: Counter,
    pub(crate) told: Counter,
    pub(crate) freed: Counter,
    /// Steps that happened twice, or a stop while there is an active reference.
    pub(crate) faults: Counter,
    /// Set by a test: the probe says that it is in use.
    pub(crate) busy: Counter,
    pub(crate) dependencies: KVec<Arc<Record>>,
}

impl Record {
    fn mark(&self, step: &Counter) {
        if step.set(CLOCK.bump()) != 0 {
            self.faults.bump();
        }
    }

    pub(crate) fn is_released(&self) -> bool {
        self.released.get() != 0
    }

    /// Whether the probe's whole life kept the teardown order, in itself and against its
    /// dependencies.
    pub(crate) fn is_orderly(&self) -> bool {
        let steps = [&self.refused, &self.stopped, &self.released, &self.freed].map(Counter::get);
        let told = self.told.get();
        let before = |other: &Arc<Record>| {
            self.stopped.get() < other.stopped.get()
                && self.released.get().max(told) < other.released.get()
        };
        steps[0] != 0
            && steps.is_sorted()
            && (told == 0 || (steps[2]..steps[3]).contains(&told))
            && self.faults.get() == 0
            && self.dependencies.iter().all(before)
    }
}

pub(crate) struct Probe {
    node: Arc<Node>,
    pub(crate) record: Arc<Record>,
}

impl Probe {
    pub(crate) fn root() -> Result<Handle<Self>> {
        Self::under(&[])
    }

    /// A child of `dependencies[0]` that uses the others.
    pub(crate) fn under(dependencies: &[&Handle<Self>]) -> Result<Handle<Self>> {
        Self::create(dependencies, |_| Ok(()))
    }

    pub(crate) fn create(
        dependencies: &[&Handle<Self>],
        start: impl FnOnce(&Arc<Self>) -> Result,
    ) -> Result<Handle<Self>> {
        let mut record = Record::default();
        let mut builder = match dependencies.first() {
            Some(parent) => NodeBuilder::under(parent.node()),
            None => NodeBuilder::root(Owner::new(c"probe", None)?),
        };
        for other in dependencies {
            record.dependencies.push(other.record.clone(), GFP_KERNEL)?;
            builder = builder.using(other.node());
        }
        let record = Arc::new(record, GFP_KERNEL)?;
        builder.create(|node| Ok(Self { node, record }), start)
    }

    /// Asks to be told of the release.
    pub(crate) fn listen(&self) -> Result {
        let record = self.record.clone();
        self.node
            .when_released(Callback::new(move || record.mark(&record.told))?)
    }
}

impl Resource for Probe {
    fn kind() -> Kind {
        Kind {
            tag: 0,
            name: c"probe",
            independent: false,
        }
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn last_put(&self) -> bool {
        self.record.busy.get() == 0
    }

    fn try_close(&self) -> bool {
        self.record.busy.get() == 0
    }

    fn refuse(&self) {
        self.record.mark(&self.record.refused);
    }

    fn stop(&self) {
        kernel::task::might_sleep();
        if self.node.active().users() != 0 {
            self.record.faults.bump();
        }
        self.record.mark(&self.record.stopped);
    }

    fn release(&self) {
        kernel::task::might_sleep();
        self.record.mark(&self.record.released);
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.record.mark(&self.record.freed);
    }
}
