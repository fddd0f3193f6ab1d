// SPDX-License-Identifier: GPL-2.0

//! Deadlock detection: a call that would wait for its own caller gets `EDEADLK`.
//!
//! Each client has a wait-for graph. A task adds a [`Frame`] to it while it runs a callback or a
//! step of a teardown, and while it waits for an object. Whoever waits for an object waits for the
//! callbacks and steps at or below it, whichever task runs those. So a cycle is also found if it
//! leads through other tasks.
//!
//! Completion handlers are hot, and a C ULP's are not called by ibal at all. They add no frame, and
//! are known by the work item that polls their CQ.
//!
//! The graph's mutex is taken before a node's lock, and nothing is allocated under it.

use super::{node::Phase, Node};
use crate::sys::{context, log::log_err, read_once::ReadOnce};
use core::{cell::Cell, iter::successors, ptr::NonNull};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{
        atomic::{Atomic, Relaxed},
        new_condvar, new_mutex, Arc, CondVar, Mutex,
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The object's teardown waits for the task.
    Callback,
    /// The task waits for the object, and all below it.
    Wait,
    /// Both: the task stops or releases the object.
    Step,
}

/// What one task is doing with one object. It lives on that task's stack.
struct Frame {
    role: Role,
    node: NonNull<Node>,
    task: usize,
    /// The work item that the task runs, or 0.
    work: usize,
    older: Cell<Option<NonNull<Frame>>>,
    /// During a search: the frame cannot end before the searching task goes on.
    blocked: Cell<bool>,
}

/// The work item that polls a CQ, the ID of a queue on it, and that of the queue or of a user of it.
type PolledKey = (usize, u64, u64);

/// # Invariants
///
/// The frames that `newest` leads to, and their nodes, are valid. Their cells are used only under
/// the lock around this.
struct Frames {
    newest: Cell<Option<NonNull<Frame>>>,
    /// The objects that depend on a CQ.
    polled: RBTree<PolledKey, Arc<Node>>,
}

// SAFETY: By the invariant, the lock hands the frames from one task to the next.
unsafe impl Send for Frames {}

#[pin_data]
pub(super) struct WaitGraph {
    #[pin]
    frames: Mutex<Frames>,
    #[pin]
    changed: CondVar,
}

/// What a node knows of the callers that have no frame.
pub(super) struct Unframed {
    /// The work items that poll the CQs which it depends on, until it is released; or 0.
    pollers: [ReadOnce<usize>; 2],
    /// The ID of the queue whose CQs those are.
    queue: Atomic<u64>,
    /// The task that entered the gate last, unless somebody has left since; or 0.
    entered_by: ReadOnce<usize>,
}

impl WaitGraph {
    pub(super) fn new() -> impl PinInit<Self> {
        let frames = Frames {
            newest: Cell::new(None),
            polled: RBTree::new(),
        };
        pin_init!(Self {
            frames <- new_mutex!(frames, "ibal::WaitGraph"),
            changed <- new_condvar!(),
        })
    }
}

impl Unframed {
    pub(super) const fn new() -> Self {
        Self {
            pollers: [ReadOnce::new(0), ReadOnce::new(0)],
            queue: Atomic::new(0),
            entered_by: ReadOnce::new(0),
        }
    }
}

impl Frames {
    /// `first` is a link of this list.
    fn starting_at(&self, first: Option<NonNull<Frame>>) -> impl Iterator<Item = &Frame> {
        // SAFETY: By the invariant, and `&self` shows that the lock is held.
        let follow = |link: Option<NonNull<Frame>>| link.map(|frame| unsafe { frame.as_ref() });
        successors(follow(first), move |frame| follow(frame.older.get()))
    }

    fn all(&self) -> impl Iterator<Item = &Frame> {
        self.starting_at(self.newest.get())
    }

    /// `frame`, and those that it is nested in.
    fn stack_of<'a>(&'a self, frame: &'a Frame) -> impl Iterator<Item = &'a Frame> {
        self.starting_at(Some(frame.into()))
            .filter(|outer| outer.task == frame.task)
    }

    fn remove(&self, frame: &Frame) {
        let newer = self
            .all()
            .find(|newer| newer.older.get() == Some(frame.into()));
        newer
            .map_or(&self.newest, |newer| &newer.older)
            .set(frame.older.get());
    }

    fn key_from(&self, least: PolledKey) -> Option<PolledKey> {
        Some(*self.polled.cursor_lower_bound(&least)?.current().0)
    }

    /// Whether `test` holds for an object that cannot be torn down before `frame` ends.
    fn holds(&self, frame: &Frame, test: &dyn Fn(&Node) -> bool) -> bool {
        let next = |&(work, queue, id): &PolledKey| self.key_from((work, queue, id + 1));
        (frame.role != Role::Wait && test(frame.node()))
            || successors(self.key_from((frame.work, 0, 0)), next)
                .take_while(|key| key.0 == frame.work)
                .any(|key| self.polled.get(&key).is_some_and(|node| test(node)))
    }

    /// The same, for `frame` or one that it is nested in.
    fn holds_around(&self, frame: &Frame, test: &dyn Fn(&Node) -> bool) -> bool {
        self.stack_of(frame).any(|frame| self.holds(frame, test))
    }

    /// Whether `wait`, the caller's innermost frame, would never end.
    fn is_in_cycle(&self, wait: &Frame) -> bool {
        self.all().for_each(|frame| frame.blocked.set(false));
        let blocked = || self.all().filter(|frame| frame.blocked.get());
        let mut found = Some(wait);
        while let Some(frame) = found {
            self.stack_of(frame)
                .for_each(|frame| frame.blocked.set(true));
            if blocked().any(|held| self.holds(held, &|node| wait.waits_for(node))) {
                return true;
            }
            found = blocked().find_map(|held| {
                self.all().find(|frame| {
                    !frame.blocked.get() && self.holds(held, &|node| frame.waits_for(node))
                })
            });
        }
        false
    }
}

impl Frame {
    fn node(&self) -> &Node {
        // SAFETY: `Node::framed` borrows the node for longer than the frame exists.
        unsafe { self.node.as_ref() }
    }

    fn waits_for(&self, node: &Node) -> bool {
        self.role != Role::Callback && node.is_at_or_below(self.node())
    }
}

impl Node {
    /// Runs `body` with a frame in the client's graph. Sleeps.
    fn framed<T>(&self, role: Role, body: impl FnOnce(&Frame) -> T) -> T {
        let graph = &self.owner.waits;
        let frame = Frame {
            role,
            node: self.into(),
            task: context::task(),
            work: context::work(),
            older: Cell::new(None),
            blocked: Cell::new(false),
        };
        // INVARIANT: The frame stays in place until it is removed below; nothing unwinds.
        let frames = graph.frames.lock();
        frame
            .older
            .set(frames.newest.replace(Some((&frame).into())));
        drop(frames);
        graph.changed.notify_all();
        let outcome = body(&frame);
        graph.frames.lock().remove(&frame);
        graph.changed.notify_all();
        outcome
    }

    /// Runs `body`, which does to the object what `role` says. Sleeps.
    pub(super) fn in_role<T>(&self, role: Role, body: impl FnOnce() -> T) -> T {
        self.framed(role, |_| body())
    }

    /// Runs `body`, which calls a ULP, and which the object's teardown waits for. Sleeps.
    pub(crate) fn callback<T>(&self, body: impl FnOnce() -> T) -> T {
        self.in_role(Role::Callback, body)
    }

    /// Runs `body`, which waits for callbacks or completions at or below the object. Sleeps.
    ///
    /// Fails with `EDEADLK` instead if those wait for the caller, or if that is an interrupt.
    pub(crate) fn wait_for<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.checked_wait(|_, _| body())
    }

    /// `body` also learns whether the caller keeps a queue from stopping.
    fn checked_wait<T>(&self, body: impl FnOnce(&Frame, bool) -> Result<T>) -> Result<T> {
        context::may_wait()?;
        self.framed(Role::Wait, |wait| {
            let frames = self.owner.waits.frames.lock();
            let holds_any = frames.holds_around(wait, &|_| true);
            if holds_any && frames.is_in_cycle(wait) {
                return Err(self.deadlock());
            }
            let holds_queue = frames.holds_around(wait, &Node::is_polled);
            drop(frames);
            body(wait, holds_queue)
        })
    }

    /// [`Node::destroy`] for a ULP. After `EDEADLK` the teardown goes on in the background.
    pub(crate) fn destroy_checked(self: &Arc<Self>) -> Result {
        let destroy = |wait: &Frame, holds_queue: bool| {
            self.check_not_entered()?;
            if !holds_queue {
                self.destroy();
                return Ok(());
            }
            // A teardown also stops the queues that use its memory, and finds those only on its
            // way. So another task runs it, and this one can still give up.
            self.destroy_async();
            let graph = &self.owner.waits;
            let mut frames = graph.frames.lock();
            while self.state.lock().phase != Phase::Dead {
                if frames.is_in_cycle(wait) {
                    return Err(self.deadlock());
                }
                graph.changed.wait(&mut frames);
            }
            Ok(())
        };
        self.checked_wait(destroy)
            .inspect_err(|_| self.destroy_async())
    }

    /// [`Node::stop`] for a ULP. After `EDEADLK` nothing has changed.
    pub(crate) fn stop_checked(&self) -> Result {
        if self.has_stopped() {
            return Ok(());
        }
        self.wait_for(|| {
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

    fn is_at_or_below(&self, other: &Node) -> bool {
        self.id == other.id || self.above.iter().any(|above| above.is_at_or_below(other))
    }

    /// Fails with `EDEADLK` in an interrupt, or in a handler of a CQ that the object depends on.
    pub(crate) fn may_wait(&self) -> Result {
        context::may_wait()?;
        let is_caller = |&work: &usize| work != 0 && work == context::work();
        match self.pollers().iter().any(is_caller) {
            true => Err(self.deadlock()),
            false => Ok(()),
        }
    }

    /// Names the work items that poll a new queue's CQs; 0 is none. Sleeps.
    pub(crate) fn set_pollers(self: &Arc<Self>, works: [usize; 2]) -> Result {
        self.unframed.queue.store(self.id, Relaxed);
        self.add_pollers(|| works)
    }

    /// Has a new object depend on the CQs that `other` does, until their queue is released. Sleeps.
    pub(crate) fn share_pollers(self: &Arc<Self>, other: &Node) -> Result {
        let queue = other.unframed.queue.load(Relaxed);
        self.unframed.queue.store(queue, Relaxed);
        self.add_pollers(|| other.pollers())
    }

    /// `works` is asked under the lock, which orders this against [`Node::clear_pollers`].
    fn add_pollers(self: &Arc<Self>, works: impl Fn() -> [usize; 2]) -> Result {
        let reserve = || RBTreeNodeReservation::new(GFP_KERNEL);
        let entries = [reserve()?, reserve()?];
        let queue = self.unframed.queue.load(Relaxed);
        let mut frames = self.owner.waits.frames.lock();
        for ((poller, work), entry) in self.unframed.pollers.iter().zip(works()).zip(entries) {
            poller.set(work);
            if work != 0 {
                let key = (work, queue, self.id);
                frames.polled.insert(entry.into_node(key, self.clone()));
            }
        }
        Ok(())
    }

    /// Called once the object is released. After a queue's release its CQs may be freed, and their
    /// addresses used again, so the objects that share its pollers lose them too.
    pub(super) fn clear_pollers(&self) {
        if !self.is_polled() {
            return;
        }
        let queue = self.unframed.queue.load(Relaxed);
        let mut frames = self.owner.waits.frames.lock();
        for work in self.pollers() {
            // Those that share them are younger than the queue.
            while let Some(key) = frames.key_from((work, queue, self.id)) {
                if (key.0, key.1) != (work, queue) || (queue != self.id && key.2 != self.id) {
                    break;
                }
                if let Some(node) = frames.polled.remove(&key) {
                    node.unframed.pollers.iter().for_each(|work| work.set(0));
                }
            }
        }
    }

    fn pollers(&self) -> [usize; 2] {
        self.unframed.pollers.each_ref().map(ReadOnce::get)
    }

    /// Whether the object depends on a CQ.
    pub(crate) fn is_polled(&self) -> bool {
        self.unframed.pollers.iter().any(|work| work.get() != 0)
    }

    /// Notes that the caller stays inside the gate when it returns to a ULP, or has left it.
    #[inline]
    pub(crate) fn set_entered(&self, inside: bool) {
        let task = if inside { context::task() } else { 0 };
        self.unframed.entered_by.set(task);
    }

    fn check_not_entered(&self) -> Result {
        match self.is_entered_by(context::task()) {
            true => Err(self.deadlock()),
            false => Ok(()),
        }
    }

    fn is_entered_by(&self, task: usize) -> bool {
        self.unframed.entered_by.get() == task
            || self.dependents().any(|node| node.is_entered_by(task))
    }
}
