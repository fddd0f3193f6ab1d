// SPDX-License-Identifier: GPL-2.0

//! The part of the rig that needs no `ibal` crate: settings, checks, waits and threads.

#![allow(dead_code, unused_imports, unused_macros)]

pub(crate) use kernel::{prelude::*, sync::Arc, time::Delta};

use core::net::IpAddr;
use kernel::{
    bindings,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        new_spinlock_irq, SpinLockIrq,
    },
    time::{delay::fsleep, Instant, Monotonic},
    workqueue::{self, impl_has_work, new_work, Work, WorkItem},
};

/// `struct ibal_test_env` of `env.h`.
#[repr(C)]
pub(crate) struct Env {
    time_limit: u32,
    device: [u8; 64],
    ip4: [u8; 48],
    ip6: [u8; 48],
    siw_device: [u8; 64],
    siw_ip4: [u8; 48],
    pub(crate) old_rxe: bool,
    pub(crate) mock_only: bool,
}

/// The fields of `struct ibal_timeouts`, in their order.
#[derive(Clone, Copy)]
pub(crate) enum Timeout {
    Stuck,
    Stall,
    Add,
    Flush,
    Resolve,
    CmEvent,
    Reassembly,
    Grace,
    Registration,
    Idle,
    Response,
    Ack,
    Establish,
}

extern "C" {
    static ibal_test_env: Env;
    /// In a module with a copy of ibal's code, this is the copy's.
    static ibal_timeouts: [Atomic<u32>; 13];
    fn ibal_test_skip(reason: *const c_char);
    fn ibal_test_is_left_out() -> bool;
}

pub(crate) fn is_left_out() -> bool {
    // SAFETY: It only reads a module parameter and the current task's state.
    unsafe { ibal_test_is_left_out() }
}

pub(crate) fn env() -> &'static Env {
    // SAFETY: It is written only while its module loads, and this module depends on that one.
    unsafe { &ibal_test_env }
}

fn text(field: &[u8]) -> &CStr {
    CStr::from_bytes_until_nul(field).unwrap_or_default()
}

fn ip(field: &[u8]) -> Option<IpAddr> {
    text(field).to_str().ok()?.parse().ok()
}

/// A name is empty, and an address is `None`, if the machine has no such thing.
impl Env {
    pub(crate) fn device(&self) -> &CStr {
        text(&self.device)
    }

    pub(crate) fn ip4(&self) -> Option<IpAddr> {
        ip(&self.ip4)
    }

    pub(crate) fn ip6(&self) -> Option<IpAddr> {
        ip(&self.ip6)
    }

    pub(crate) fn siw_device(&self) -> &CStr {
        text(&self.siw_device)
    }

    pub(crate) fn siw_ip4(&self) -> Option<IpAddr> {
        ip(&self.siw_ip4)
    }
}

/// The one limit of every wait, which only a hang reaches.
pub(crate) fn limit_ms() -> u32 {
    env().time_limit.saturating_mul(1000)
}

/// The same, as ibal's waits take it.
pub(crate) fn limit() -> Option<Delta> {
    Some(Delta::from_millis(limit_ms().into()))
}

/// A time-out that does not pass during a test.
pub(crate) const NEVER_MS: u32 = 3_600_000;
pub(crate) const NEVER: Delta = Delta::from_millis(NEVER_MS as i64);

impl Timeout {
    /// Lets this time-out of ibal's pass after `msecs`, until the guard is dropped.
    pub(crate) fn shorten(self, msecs: u32) -> impl Sized {
        // SAFETY: ibal defines it as that many atomics, and outlives this module.
        let field = unsafe { &ibal_timeouts[self as usize] };
        let old = field.xchg(msecs, Full);
        kernel::types::ScopeGuard::new(move || field.store(old, Relaxed))
    }
}

/// Marks the KUnit case as skipped, unless it fails. The case goes on.
pub(crate) fn skip(reason: &CStr) {
    // SAFETY: `reason` is a C string, which the callee copies.
    unsafe { ibal_test_skip(reason.as_char_ptr()) }
}

/// Counts each failed `ensure!`, for callers that expect errors and so could miss one.
pub(crate) static FAILED_CHECKS: Counter = Counter::new();

#[cold]
pub(crate) fn check_failed(check: &str) -> Error {
    pr_err!("{}\n", check);
    FAILED_CHECKS.bump();
    EBADMSG
}

/// Logs a false condition and returns `EBADMSG`. KUnit's `assert!` works only in a case's body.
macro_rules! ensure {
    ($condition:expr) => {
        if !$condition {
            let check = concat!(file!(), ":", line!(), ": not ", stringify!($condition));
            return Err($crate::rig::check_failed(check));
        }
    };
}
pub(crate) use ensure;

/// Declares a module. It loads if `init` succeeds, and keeps the value until it unloads.
macro_rules! test_module {
    ($name:tt, $description:tt) => {
        test_module!($name, $description, () = Ok::<_, Error>(()));
    };
    ($name:tt, $description:tt, $state:ty = $init:expr $(, $($params:tt)*)?) => {
        module! {
            type: TestModule,
            name: $name,
            description: $description,
            license: "GPL",
            $($($params)*)?
        }

        struct TestModule {
            _state: $state,
            _threads: $crate::rig::JoinThreads,
        }

        impl kernel::Module for TestModule {
            fn init(_module: &'static ThisModule) -> Result<Self> {
                let _threads = $crate::rig::JoinThreads;
                $init.map(|_state| Self { _state, _threads })
            }
        }
    };
}
pub(crate) use test_module;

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

/// The strictest context in which a task may call ibal, until the guard is dropped. On
/// `PREEMPT_RT` that is an RCU read section: see `context.h`.
pub(crate) fn interrupts_off() -> impl Sized {
    let is_rt = cfg!(CONFIG_PREEMPT_RT);
    (
        is_rt.then(kernel::sync::rcu::read_lock),
        (!is_rt).then(kernel::interrupt::local_interrupt_disable),
    )
}

/// For pacing and jitter. No result may depend on it.
pub(crate) fn sleep_ms(msecs: i64) {
    fsleep(Delta::from_millis(msecs));
}

/// Whether `condition` comes true within the limit.
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::<Monotonic>::now();
    while !condition() {
        if start.elapsed().as_millis() > limit_ms().into() {
            return false;
        }
        sleep_ms(1);
    }
    true
}

/// `Queue::try_spawn` would give one lock class a name in each module, which lockdep rejects.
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

static SPAWNED: Counter = Counter::new();

/// It is unbound, so its tasks run on all CPUs at once.
fn task_queue() -> &'static workqueue::Queue {
    // SAFETY: The system's workqueues are set at boot, and are never destroyed.
    unsafe { workqueue::Queue::from_raw(bindings::system_dfl_long_wq) }
}

/// Runs `body` once on `queue`, which the caller flushes before the module goes.
pub(crate) fn start_on(queue: &workqueue::Queue, body: KBox<dyn FnMut() + Send>) -> Result {
    let task = pin_init!(Task { work <- new_work!("ibal test task"), body });
    queue.enqueue(KBox::pin_init(task, GFP_KERNEL)?);
    Ok(())
}

fn start(body: KBox<dyn FnMut() + Send>) -> Result {
    SPAWNED.bump();
    start_on(task_queue(), body)
}

/// Flushes work that is not for reclaim, and returns whether the kernel allows that here. Its own
/// warning comes only once in a boot.
pub(crate) fn flush_ordinary_work() -> bool {
    // SAFETY: It only reads the current task's state.
    let allowed = !unsafe { bindings::current_is_workqueue_mem_reclaim() };
    // SAFETY: The system's workqueues are set at boot, and are never destroyed.
    unsafe { bindings::__flush_workqueue(bindings::system_dfl_long_wq) };
    allowed
}

/// Its drop waits until every task has left this module's code.
pub(crate) struct JoinThreads;

impl Drop for JoinThreads {
    fn drop(&mut self) {
        if SPAWNED.get() != 0 {
            // SAFETY: The system's workqueues are set at boot, and are never destroyed.
            unsafe { bindings::__flush_workqueue(bindings::system_dfl_long_wq) };
        }
    }
}

/// Runs `task` on another thread. Its value arrives in the mailbox.
pub(crate) fn spawn<T: Unpin + Send + 'static>(
    task: impl FnOnce() -> T + Send + 'static,
) -> Result<Mailbox<T>> {
    let (mut task, value) = (Some(task), Mailbox::new()?);
    let post = value.sender();
    let body = move || task.take().map_or((), |task| post(task()));
    start(KBox::new(body, GFP_KERNEL)?).map(|()| value)
}

/// Runs `task(0)` to `task(threads - 1)` side by side, waits for all, and returns the first error.
pub(crate) fn in_parallel(
    threads: usize,
    task: impl Fn(usize) -> Result + Send + Sync + 'static,
) -> Result {
    let (task, mut running) = (Arc::new(task, GFP_KERNEL)?, KVec::new());
    for thread in 0..threads {
        let task = task.clone();
        running.push(spawn(move || task(thread))?, GFP_KERNEL)?;
    }
    let mut verdict = Ok(());
    for thread in running {
        verdict = verdict.and(thread.take()?);
    }
    verdict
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

    /// A closure that posts its argument.
    pub(crate) fn sender(&self) -> impl Fn(T) + Clone {
        let mailbox = self.clone();
        move |value| mailbox.post(value)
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
