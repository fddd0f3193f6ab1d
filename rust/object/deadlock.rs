// SPDX-License-Identifier: GPL-2.0

//! Deadlock detection: a call that would wait for its own caller fails with `EDEADLK`.
//!
//! Each client has a [`WaitGraph`]. A task adds a [`TaskRecord`] to it while it runs a callback
//! ([`Node::run_callback`]) or a teardown step, and while it waits for an object
//! ([`Node::destroy_checked`], [`Node::stop_checked`]). Waiting for an object means waiting for
//! every callback and step in its subtree, so a cycle is found even if it runs through other tasks.
//!
//! Two kinds of caller have no record:
//!
//! - Completion handlers, which are on the hot path, and for a C ULP are not called by ibal at all.
//!   They are recognised by their *poller*, the work item that polls the CQ: see
//!   [`Node::set_pollers`].
//! - A C ULP that holds an active reference between two calls: see [`Node::set_entered`].
//!
//! The graph's mutex is taken before a node's lock, and nothing is allocated under it.

use super::{Node, NodePhase};
use crate::sys::{context, log_err, ReadOnce};
use core::{cell::Cell, iter::successors, ptr::NonNull};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{atomic::Relaxed, new_condvar, new_mutex, Arc, CondVar, Mutex},
};

/// The direction of an edge between a task and an object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The object's teardown waits for the task.
    Callback,
    /// The task waits for the object's subtree.
    Wait,
    /// Both: the task stops or releases the object.
    Step,
}

/// One edge of the graph. It lives on the task's stack, in [`Node::with_role`].
pub(super) struct TaskRecord {
    role: Role,
    node: NonNull<Node>,
    task: usize,
    /// The work item that the task is running, or 0.
    work: usize,
    older: Cell<Option<NonNull<TaskRecord>>>,
    /// Scratch for [`WaitGraphState::has_cycle`]: the record waits, transitively, for the caller.
    blocked: Cell<bool>,
}

impl TaskRecord {
    fn node(&self) -> &Node {
        // SAFETY: `Node::with_role` borrows the node for longer than the record exists.
        unsafe { self.node.as_ref() }
    }

    fn waits_for(&self, node: &Node) -> bool {
        self.role != Role::Callback && node.is_in_subtree_of(self.node())
    }
}

/// A poller, the ID of a queue on its CQ, and the ID of that queue or of an object that uses it.
type PolledKey = (usize, u64, u64);

/// # Invariants
///
/// The records on the list at `newest`, and their nodes, are valid. Their cells are accessed only
/// under the graph's mutex.
#[derive(Default)]
struct WaitGraphState {
    newest: Cell<Option<NonNull<TaskRecord>>>,
    /// The objects whose teardown waits for a poller.
    polled: RBTree<PolledKey, Arc<Node>>,
}

// SAFETY: The records are accessed only under the graph's mutex, and their nodes are `Sync`.
unsafe impl Send for WaitGraphState {}

/// The wait-for graph of one client.
#[pin_data]
pub(super) struct WaitGraph {
    #[pin]
    state: Mutex<WaitGraphState>,
    /// Signalled when a record is added or removed.
    #[pin]
    changed: CondVar,
}

impl WaitGraph {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            state <- new_mutex!(WaitGraphState::default(), "ibal::WaitGraph"),
            changed <- new_condvar!(),
        })
    }
}

impl WaitGraphState {
    /// The records from `first`, which is on the list, to the oldest.
    fn iter_from(&self, first: Option<NonNull<TaskRecord>>) -> impl Iterator<Item = &TaskRecord> {
        // SAFETY: A record on the list is valid until it is removed under the mutex, which is held
        // while `self` is borrowed.
        let follow = |link: Option<NonNull<TaskRecord>>| link.map(|ptr| unsafe { ptr.as_ref() });
        successors(follow(first), move |record| follow(record.older.get()))
    }

    fn iter(&self) -> impl Iterator<Item = &TaskRecord> {
        self.iter_from(self.newest.get())
    }

    /// `record`, and the records of the same task that it is nested in.
    fn stack_of<'a>(&'a self, record: &'a TaskRecord) -> impl Iterator<Item = &'a TaskRecord> {
        self.iter_from(Some(record.into()))
            .filter(|outer| outer.task == record.task)
    }

    fn remove(&self, record: &TaskRecord) {
        let mut links = self.iter().map(|newer| &newer.older);
        let link = links.find(|link| link.get() == Some(record.into()));
        link.unwrap_or(&self.newest).set(record.older.get());
    }

    fn lower_bound(&self, key: PolledKey) -> Option<PolledKey> {
        Some(*self.polled.cursor_lower_bound(&key)?.current().0)
    }

    /// Whether `record` blocks the teardown of an object that `matches`: by its role, or because
    /// its task is a poller.
    fn blocks(&self, record: &TaskRecord, matches: &dyn Fn(&Node) -> bool) -> bool {
        let next = |&(work, queue, id): &PolledKey| self.lower_bound((work, queue, id + 1));
        (record.role != Role::Wait && matches(record.node()))
            || successors(self.lower_bound((record.work, 0, 0)), next)
                .take_while(|key| key.0 == record.work)
                .any(|key| self.polled.get(&key).is_some_and(|node| matches(node)))
    }

    /// Like [`Self::blocks`], for `record` or any record that it is nested in.
    fn stack_blocks(&self, record: &TaskRecord, matches: &dyn Fn(&Node) -> bool) -> bool {
        self.stack_of(record).any(|rec| self.blocks(rec, matches))
    }

    /// Whether `wait`, the caller's innermost record, is part of a cycle.
    ///
    /// Marks the caller's records as blocked, and then those of each task that waits for a blocked
    /// record, until `wait` is found to wait for one too or there are no more.
    fn has_cycle(&self, wait: &TaskRecord) -> bool {
        self.iter().for_each(|rec| rec.blocked.set(false));
        let blocked = || self.iter().filter(|rec| rec.blocked.get());
        let mut found = Some(wait);
        while let Some(record) = found {
            self.stack_of(record).for_each(|rec| rec.blocked.set(true));
            if blocked().any(|blocker| self.blocks(blocker, &|node| wait.waits_for(node))) {
                return true;
            }
            found = blocked().find_map(|blocker| {
                self.iter().find(|rec| {
                    !rec.blocked.get() && self.blocks(blocker, &|node| rec.waits_for(node))
                })
            });
        }
        false
    }
}

impl Node {
    /// Runs `body` with a record of the current task in the client's graph. Sleeps.
    pub(super) fn with_role<T>(&self, role: Role, body: impl FnOnce(&TaskRecord) -> T) -> T {
        let graph = &self.owner.wait_graph;
        let record = TaskRecord {
            role,
            node: self.into(),
            task: context::task(),
            work: context::work(),
            older: Cell::new(None),
            blocked: Cell::new(false),
        };
        let state = graph.state.lock();
        record.older.set(state.newest.get());
        // INVARIANT: The record stays in place until it is removed below; nothing unwinds.
        state.newest.set(Some((&record).into()));
        drop(state);
        graph.changed.notify_all();
        let result = body(&record);
        graph.state.lock().remove(&record);
        graph.changed.notify_all();
        result
    }

    /// Runs `body`, a ULP callback that the object's teardown waits for. Sleeps.
    pub(crate) fn run_callback<T>(&self, body: impl FnOnce() -> T) -> T {
        self.with_role(Role::Callback, |_| body())
    }

    /// Runs `body`, which waits for callbacks or completions in the object's subtree. Sleeps.
    ///
    /// Fails with `EDEADLK` instead if those wait for the caller, or in an interrupt. `body` is
    /// told whether the caller blocks the teardown of any object that depends on a CQ.
    pub(super) fn wait_checked(&self, body: impl FnOnce(&TaskRecord, bool) -> Result) -> Result {
        context::check_may_wait()?;
        self.with_role(Role::Wait, |wait| {
            let state = self.owner.wait_graph.state.lock();
            if state.stack_blocks(wait, &|_| true) && state.has_cycle(wait) {
                return Err(self.deadlock());
            }
            let blocks_queue = state.stack_blocks(wait, &Node::is_polled);
            drop(state);
            body(wait, blocks_queue)
        })
    }

    /// [`Node::wait_checked`] for a `body` that may wait for anything in the subtree.
    pub(crate) fn run_wait(&self, body: impl FnOnce()) -> Result {
        self.wait_checked(|_, _| {
            body();
            Ok(())
        })
    }

    /// [`Node::destroy`] on behalf of a ULP. After `EDEADLK` the teardown continues asynchronously.
    pub(crate) fn destroy_checked(self: &Arc<Self>) -> Result {
        let result = self.wait_checked(|wait, blocks_queue| {
            self.check_not_entered()?;
            if !blocks_queue {
                self.destroy();
                return Ok(());
            }
            // A teardown also stops the queues that use its memory, which are not known in advance.
            // So run it on another thread, and give up if a cycle appears.
            self.destroy_async();
            let graph = &self.owner.wait_graph;
            let mut state = graph.state.lock();
            while self.state.lock().phase != NodePhase::Dead {
                if state.has_cycle(wait) {
                    return Err(self.deadlock());
                }
                graph.changed.wait(&mut state);
            }
            Ok(())
        });
        result.inspect_err(|_| self.destroy_async())
    }

    /// [`Node::stop`] on behalf of a ULP. After `EDEADLK` nothing has changed.
    pub(crate) fn stop_checked(&self) -> Result {
        if self.has_stopped() {
            return Ok(());
        }
        self.wait_checked(|_, _| {
            self.check_not_entered()?;
            self.stop();
            Ok(())
        })
    }

    #[cold]
    fn deadlock(&self) -> Error {
        log_err!(
            EDEADLK,
            "cannot wait for {} from a callback or a post that it would wait for",
            self
        )
    }

    fn is_in_subtree_of(&self, root: &Node) -> bool {
        let mut dependencies = self.dependencies.iter();
        self.id == root.id || dependencies.any(|node| node.is_in_subtree_of(root))
    }

    /// Fails with `EDEADLK` in an interrupt, or in a handler of a CQ that the object depends on.
    pub(crate) fn check_may_wait(&self) -> Result {
        context::check_may_wait()?;
        let is_caller = |&work: &usize| work != 0 && work == context::work();
        if self.pollers().iter().any(is_caller) {
            return Err(self.deadlock());
        }
        Ok(())
    }

    /// Records the work items that poll a new queue's CQs; 0 stands for none. Sleeps.
    pub(crate) fn set_pollers(self: &Arc<Self>, works: [usize; 2]) -> Result {
        self.add_pollers(self.id, || works)
    }

    /// Makes a new object depend on the same CQs as `other`, until their queue is released. Sleeps.
    pub(crate) fn share_pollers(self: &Arc<Self>, other: &Node) -> Result {
        self.add_pollers(other.polled_queue.load(Relaxed), || other.pollers())
    }

    /// `works` is called under the mutex, which orders it against [`Node::clear_pollers`].
    fn add_pollers(self: &Arc<Self>, queue: u64, works: impl Fn() -> [usize; 2]) -> Result {
        self.polled_queue.store(queue, Relaxed);
        let reserve = || RBTreeNodeReservation::new(GFP_KERNEL);
        let entries = [reserve()?, reserve()?];
        let mut state = self.owner.wait_graph.state.lock();
        for ((poller, work), entry) in self.pollers.iter().zip(works()).zip(entries) {
            poller.set(work);
            if work != 0 {
                let key = (work, queue, self.id);
                state.polled.insert(entry.into_node(key, self.clone()));
            }
        }
        Ok(())
    }

    /// Called when the object is released. A released queue's CQs may be freed and their addresses
    /// reused, so for a queue this also clears the objects that share its pollers.
    pub(super) fn clear_pollers(&self) {
        if !self.is_polled() {
            return;
        }
        let queue = self.polled_queue.load(Relaxed);
        let mut state = self.owner.wait_graph.state.lock();
        for work in self.pollers() {
            // The objects that share a queue's pollers have higher IDs than the queue.
            while let Some(key) = state.lower_bound((work, queue, self.id)) {
                if (key.0, key.1) != (work, queue) || (queue != self.id && key.2 != self.id) {
                    break;
                }
                if let Some(node) = state.polled.remove(&key) {
                    node.pollers.iter().for_each(|poller| poller.set(0));
                }
            }
        }
    }

    fn pollers(&self) -> [usize; 2] {
        self.pollers.each_ref().map(ReadOnce::get)
    }

    /// Whether the object depends on a CQ that a work item polls.
    pub(crate) fn is_polled(&self) -> bool {
        self.pollers.iter().any(|poller| poller.get() != 0)
    }

    /// Records that the current task returns to a ULP with an active reference, or has dropped it.
    #[inline]
    pub(crate) fn set_entered(&self, entered: bool) {
        let task = if entered { context::task() } else { 0 };
        self.entered_by.set(task);
    }

    /// Fails with `EDEADLK` if `entered_by` of an object in the subtree is the current task.
    fn check_not_entered(&self) -> Result {
        if self.is_entered_by(context::task()) {
            return Err(self.deadlock());
        }
        Ok(())
    }

    fn is_entered_by(&self, task: usize) -> bool {
        self.entered_by.get() == task || self.dependents().any(|node| node.is_entered_by(task))
    }
}
