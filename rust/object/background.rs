// SPDX-License-Identifier: GPL-2.0

//! Teardown on other threads: when a caller cannot wait, and when a teardown stalls.
//!
//! A teardown runs on one thread, in order, for as long as it makes progress. Any step may sleep in
//! a ULP's code. So once it stalls, each object below that need not wait gets a teardown of its own,
//! which races with the first as any two teardowns may.

use super::{Kind, Node};
use crate::sys::{
    threads::{Task, TaskLink},
    timeout::TIMEOUTS,
    watchdog::{watch_progress, with_watchdog, Progress},
};
use kernel::{
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    task::might_sleep,
};

/// A node's part in this.
pub(super) struct Background {
    link: TaskLink,
    stop_requested: Atomic<bool>,
    /// See [`Kind::independent`].
    independent: bool,
}

impl Background {
    pub(super) fn new(kind: Kind) -> Self {
        Self {
            link: TaskLink::new(),
            stop_requested: Atomic::new(false),
            independent: kind.independent,
        }
    }
}

impl Task for Node {
    fn link(&self) -> &TaskLink {
        &self.background.link
    }

    fn run(self: Arc<Self>) {
        let doomed = self.state.lock().doomed;
        match doomed {
            true => self.destroy(),
            false => self.stop(),
        }
    }
}

impl Node {
    /// Refuses new work at once, and leaves the rest to another thread. Any context.
    pub(crate) fn destroy_async(self: &Arc<Self>) {
        if self.doom() {
            self.owner.threads().teardown().queue(self.clone());
        }
    }

    /// Starts [`Node::stop`], whose end [`Resource::stopped`](super::Resource::stopped) hears of.
    /// Any context.
    pub(crate) fn stop_async(self: &Arc<Self>) {
        if !self.background.stop_requested.xchg(true, Relaxed) {
            self.refuse(&mut self.state.lock());
            self.owner.threads().teardown().queue(self.clone());
        }
    }

    /// Stops each of the objects that `nodes` yields, the others meanwhile if one is slow. Sleeps.
    pub(crate) fn stop_each<I: Iterator<Item = Arc<Node>>>(nodes: impl Fn() -> I + Sync) {
        with_watchdog(
            TIMEOUTS.stall.msecs(),
            &|| nodes().for_each(|node| node.stop_async()),
            || nodes().for_each(|node| node.stop()),
        );
    }

    /// Runs `guard` over the objects below, and has `spread` called if it stalls.
    pub(super) fn spreading(&self, spread: fn(&Self), guard: impl FnOnce(&Progress)) {
        if self.state.lock().below.is_empty() {
            return guard(&Progress::new());
        }
        watch_progress(TIMEOUTS.stall.msecs(), &|| spread(self), guard);
    }

    /// Some queue may still run, so memory has to wait.
    pub(super) fn spread_stop(&self) {
        if let Some(resource) = self.resource() {
            resource.stalled();
        }
        for node in self.dependents() {
            // One that is doomed has a teardown of its own already.
            match node.background.independent {
                true => node.destroy_async(),
                false => node.spread_stop(),
            }
            might_sleep();
        }
    }

    /// Everything has stopped, so an object waits only for those below it.
    pub(super) fn spread_release(&self) {
        for node in self.dependents() {
            node.destroy_async();
            // The stalled teardown has doomed the objects that it is in.
            node.spread_release();
            might_sleep();
        }
    }
}
