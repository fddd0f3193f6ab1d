// SPDX-License-Identifier: GPL-2.0

//! Small tools for the test modules, each of which includes this file.

#![allow(dead_code)]

use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
    time::{delay::fsleep, Delta, Instant, Monotonic},
    workqueue::{self, impl_has_work, new_work, Work, WorkItem},
};

pub(crate) struct Counter(Atomic<usize>);

impl Default for Counter {
    fn default() -> Self {
        Self::new()
    }
}

impl Counter {
    pub(crate) const fn new() -> Self {
        Self(Atomic::new(0))
    }

    pub(crate) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Returns the old value.
    pub(crate) fn set(&self, value: usize) -> usize {
        self.0.xchg(value, Full)
    }

    /// Returns the new value.
    pub(crate) fn bump(&self) -> usize {
        self.0.fetch_add(1, Full) + 1
    }

    pub(crate) fn lower(&self) {
        self.0.fetch_sub(1, Full);
    }
}

/// A seeded linear congruential generator.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }
}

pub(crate) fn sleep_ms(msecs: i64) {
    fsleep(Delta::from_millis(msecs));
}

/// Whether `condition` comes true. The limit only keeps a failing test from hanging.
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::<Monotonic>::now();
    while !condition() {
        if start.elapsed() > Delta::from_secs(30) {
            return false;
        }
        sleep_ms(1);
    }
    true
}

/// `Queue::try_spawn` gives all modules one lock class under different names, which lockdep rejects.
#[pin_data]
struct Task {
    #[pin]
    work: Work<Self>,
    body: KBox<dyn FnMut() + Send>,
}

impl_has_work! {
    impl HasWork<Self> for Task { self.work }
}

impl WorkItem for Task {
    type Pointer = Pin<KBox<Self>>;

    fn run(mut this: Pin<KBox<Self>>) {
        (this.as_mut().project().body)();
    }
}

fn start(body: KBox<dyn FnMut() + Send>) -> Result {
    let task = pin_init!(Task { work <- new_work!("ibal test task"), body });
    workqueue::system_long().enqueue(KBox::pin_init(task, GFP_KERNEL)?);
    Ok(())
}

/// Runs `task` on another thread.
pub(crate) fn spawn(task: impl FnOnce() + Send + 'static) -> Result {
    let mut task = Some(task);
    start(KBox::new(
        move || task.take().map_or((), |task| task()),
        GFP_KERNEL,
    )?)
}

/// Runs `task(0)` to `task(threads - 1)` side by side, and waits for them.
pub(crate) fn in_parallel(threads: usize, task: impl Fn(usize) + Send + Sync + 'static) -> Result {
    let shared = Arc::new((task, Counter::new()), GFP_KERNEL)?;
    for thread in 0..threads {
        let shared = shared.clone();
        spawn(move || {
            (shared.0)(thread);
            shared.1.bump();
        })?;
    }
    eventually(|| shared.1.get() == threads)
        .then_some(())
        .ok_or(ETIMEDOUT)
}

/// Carries values out of callbacks, from any context, oldest first.
pub(crate) struct Mailbox<T>(Arc<SpinLockIrq<KVec<T>>>);

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Unpin> Mailbox<T> {
    pub(crate) fn new() -> Result<Self> {
        // An injected fault must not lose the first values.
        let values = KVec::with_capacity(4, GFP_KERNEL)?;
        Arc::pin_init(new_spinlock_irq!(values), GFP_KERNEL).map(Self)
    }

    pub(crate) fn post(&self, value: T) {
        if self.0.lock().push(value, GFP_ATOMIC).is_err() {
            pr_err!("a mailbox lost a value\n");
        }
    }

    pub(crate) fn try_take(&self) -> Option<T> {
        self.0.lock().remove(0).ok()
    }

    /// Waits for the next value.
    pub(crate) fn take(&self) -> Result<T> {
        eventually(|| self.count() != 0);
        self.try_take().ok_or(ETIMEDOUT)
    }

    pub(crate) fn count(&self) -> usize {
        self.0.lock().len()
    }
}
