// SPDX-License-Identifier: GPL-2.0

//! The soak's ULP in Rust. Each device has a thread, which runs session after session on it.
//!
//! Nothing here stops for a removal: a session goes on until ibal refuses it.

mod fast_reg;
mod lasting;
mod mad;
#[path = "../../../modules/common/rig.rs"]
mod rig;
mod session;
mod slow;

use kernel::{bindings, workqueue};
use rig::*;
use session::*;

test_module!(
    "ibal_soak_rust",
    "The ULP of ibal's soak in Rust",
    Threads = Threads::start()
);

/// It leaves the ULP in C and the disturbances enough of an emulated CPU.
const PAUSE_MS: usize = 400;
/// On average, unless the device goes first.
const STEPS_PER_SESSION: usize = 40;

/// `enum soak_provider` of `counts.h`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
enum Provider {
    Rxe,
    Siw,
    MockBounce,
    MockIommu,
}

extern "C" {
    static soak_rust_threads: *mut c_void;
    fn soak_rust_applies(operation: *const c_char, provider: Provider) -> bool;
    fn soak_rust_count(operation: *const c_char, provider: Provider);
    fn soak_rust_fault();
    fn soak_next_seed() -> u32;
}

impl Provider {
    fn can_do(self, operation: &CStr) -> bool {
        // SAFETY: `operation` is a C string.
        unsafe { soak_rust_applies(operation.as_char_ptr(), self) }
    }

    fn count(self, operation: &CStr) {
        // SAFETY: `operation` is a C string.
        unsafe { soak_rust_count(operation.as_char_ptr(), self) }
    }
}

fn fault(what: &CStr, device: &CStr, error: Error) {
    pr_err!("ibal_soak: fault in {what:?} on {device:?}: {error:?}\n");
    // SAFETY: It only adds to an atomic counter.
    unsafe { soak_rust_fault() };
}

static UNLOADING: Counter = Counter::new();
/// The operations that have been completed on any device.
static PROGRESS: Counter = Counter::new();

/// Its name in `counts.h`, and its steps. It returns whether to count it now.
type Operation = (&'static CStr, fn(&mut Session<'_>) -> Result<bool>);

const OPERATIONS: &[Operation] = &[
    (c"MR exposed", fast_reg::expose),
    (c"FMR transfer", lasting::fmr),
    (slow::COMPLETION, slow::completion),
    (c"MR invalidated by the peer", fast_reg::invalidate_remotely),
    (c"FMR pool transfer", lasting::fmr_pool),
    (c"MAD sent to an endpoint", mad::endpoint),
    (c"MR revoked", fast_reg::revoke),
    (c"region transfer", lasting::region),
    (slow::AVAILABLE, slow::available),
    (c"MR for local use", fast_reg::transfer),
    (c"chain from storage", fast_reg::chain),
    (c"lease transfer", lasting::lease),
    (c"MAD request to an agent", mad::request),
    (c"FMR transfer, async", lasting::fmr_async),
    (slow::RELEASED, slow::released),
    (c"FMR pool transfer, async", lasting::fmr_pool_async),
    (c"lease transfer, async", lasting::lease_async),
];

/// The next operation, which carries over from session to session so that short ones reach all.
fn next_operation(provider: Provider) -> &'static Operation {
    static TURNS: [Counter; 4] = [const { Counter::new() }; 4];
    loop {
        let operation = &OPERATIONS[TURNS[provider as usize].bump() % OPERATIONS.len()];
        if provider.can_do(operation.0) {
            return operation;
        }
    }
}

fn work(session: &mut Session<'_>) -> Result<(), (&'static CStr, Error)> {
    while UNLOADING.get() == 0 && session.random.below(STEPS_PER_SESSION) != 0 {
        let &(name, run) = next_operation(session.provider);
        if run(session).map_err(|error| (name, error))? {
            session.provider.count(name);
            PROGRESS.bump();
        }
        sleep_ms(session.random.below(2 * PAUSE_MS) as i64);
    }
    Ok(())
}

/// Returns at once if the device is absent.
fn run_session(name: &'static CStr, provider: Provider) -> Result {
    let removal = Removal::new(name)?;
    let client = open_client(c"soak_rust", removal.clone())?;
    let Some(device) = find_device(&client, name) else {
        client.close();
        return Ok(());
    };
    // SAFETY: It only reads the run's seed, and adds to an atomic counter.
    let mut random = Random(unsafe { soak_next_seed() }.into());
    let closes = random.below(2) == 0;

    let session = Session::new(&client, device, provider, removal.clone(), random);
    let ended = session
        .map_err(|error| (c"the set-up", error))
        .and_then(|mut session| work(&mut session));
    // A removal explains any error but a failed check or a callback that never came.
    if let Err((what, error)) = ended {
        if !removal.has_begun() || error == EBADMSG || error == ETIMEDOUT {
            fault(what, name, error);
        }
    }
    if closes {
        client.close();
    }
    Ok(())
}

struct Threads;

impl Threads {
    fn start() -> Result<Self> {
        // SAFETY: `ibal_soak_tally` made the queue as it loaded, and outlives this module.
        let queue = unsafe { workqueue::Queue::from_raw(soak_rust_threads.cast()) };
        let threads = Self;
        for (name, provider) in [
            (c"soak0", Provider::Rxe),
            (c"soak1", Provider::Rxe),
            (env().siw_device(), Provider::Siw),
            (MOCK_BOUNCE, Provider::MockBounce),
            (MOCK_IOMMU, Provider::MockIommu),
        ] {
            let body = move || {
                while UNLOADING.get() == 0 {
                    if let Err(error) = run_session(name, provider) {
                        fault(c"opening a client", name, error);
                    }
                    sleep_ms(PAUSE_MS as i64);
                }
            };
            start_on(queue, KBox::new(body, GFP_KERNEL)?)?;
        }
        Ok(threads)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        UNLOADING.set(1);
        // SAFETY: `ibal_soak_tally` made the queue as it loaded, and outlives this module.
        unsafe { bindings::__flush_workqueue(soak_rust_threads.cast()) };
    }
}
