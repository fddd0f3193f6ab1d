// SPDX-License-Identifier: GPL-2.0

//! `bench.h` for Rust, so that the loops need no `unsafe`.

use core::cell::UnsafeCell;
use ibal::{Client, Device};
use kernel::{
    bindings, error::to_result, prelude::*, str::CString, sync::Completion, types::Opaque,
};

/// The numbers that a case gives its loop. Those that it leaves out are zero.
pub(crate) type Args = [u64; 4];

/// The start of `struct bench_env`.
#[repr(C)]
struct Env {
    args: Args,
    device_name: [u8; 64],
}

/// `struct bench_thread`.
#[repr(transparent)]
pub(crate) struct Thread(Opaque<()>);

#[allow(improper_ctypes)]
extern "C" {
    fn ibal_bench_register(owner: *mut bindings::module, areas: *const Area);
    fn ibal_bench_unregister();
    fn ibal_bench_set_softirqs(enabled: bool);
    fn ibal_bench_relay(thread: *const Thread) -> c_int;
    fn ibal_bench_thread_index(thread: *const Thread) -> c_uint;
}

impl Thread {
    /// Whether this is thread 0, the process that set the loop up.
    pub(crate) fn is_first(&self) -> bool {
        // SAFETY: A `&Thread` exists only on its own thread, during its run.
        unsafe { ibal_bench_thread_index(self) == 0 }
    }

    /// Waits for this thread's next bin, as `ibal_bench_relay()` describes.
    pub(crate) fn relay<'a, T>(&self, [even, odd]: &'a [T; 2]) -> Result<&'a T> {
        // SAFETY: A `&Thread` exists only on its own thread, during its run.
        let bin = unsafe { ibal_bench_relay(self) };
        to_result(bin).map(|()| if bin == 0 { even } else { odd })
    }
}

/// Runs `body`, which must not sleep, and then the softirqs that it has raised.
#[inline(always)]
pub(crate) fn without_softirqs<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: A loop runs in a task with interrupts enabled, and the calls are balanced.
    unsafe { ibal_bench_set_softirqs(false) };
    let result = body();
    // SAFETY: Softirqs were disabled above.
    unsafe { ibal_bench_set_softirqs(true) };
    result
}

/// Carries one value from a completion closure to the task that waits for it, as a C ULP would
/// with a `struct completion`.
pub(crate) struct Outcome<T>(*const Shared<T>);

#[pin_data]
struct Shared<T> {
    #[pin]
    done: Completion,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: The value moves to the waiting task, and a completion may be signalled from anywhere.
unsafe impl<T: Send> Send for Outcome<T> {}

impl<T> Outcome<T> {
    /// Calls `start`, and waits until the `Outcome` that it was given is dropped.
    pub(crate) fn wait(start: impl FnOnce(Self) -> Result) -> Result<T> {
        pin_init::stack_pin_init!(let shared = pin_init!(Shared {
            done <- Completion::new(),
            value: UnsafeCell::new(None),
        }));
        let shared = shared.into_ref().get_ref();
        let started = start(Self(shared));
        shared.done.wait_for_completion();
        // SAFETY: The value is ours once the `Outcome` is dropped.
        let value = unsafe { (*shared.value.get()).take() };
        started.and(value.ok_or(EIO))
    }

    pub(crate) fn give(self, value: T) {
        // SAFETY: The waiter leaves the place alone, and allocated, until `self` is dropped.
        unsafe { *(*self.0).value.get() = Some(value) };
    }
}

impl<T> Drop for Outcome<T> {
    fn drop(&mut self) {
        // SAFETY: The waiter keeps the completion until this has signalled it.
        unsafe { (*self.0).done.complete_all() };
    }
}

/// What a loop works on. Its drop is not timed.
pub(crate) trait Fixture: Send + Sync + Sized {
    /// `client` is for this fixture alone, and is closed after the drop.
    fn new(client: &Client, device: &Device, args: Args) -> Result<Self>;
}

/// Something to time. [`timed!`] makes one from a function.
pub(crate) trait Timed {
    type Fixture: Fixture;

    /// Does `count` operations, and checks each.
    fn run(fixture: &Self::Fixture, thread: &Thread, count: u64) -> Result;
}

/// The [`Loop`] called `$name`, which runs a method of a [`Fixture`].
macro_rules! timed {
    ($name:literal, $fixture:ty, $method:ident) => {{
        struct Method;

        impl $crate::harness::Timed for Method {
            type Fixture = $fixture;

            fn run(fixture: &$fixture, thread: &$crate::harness::Thread, count: u64) -> Result {
                fixture.$method(thread, count)
            }
        }

        $crate::harness::Loop::of::<Method>($name)
    }};
}
pub(crate) use timed;

/// Opens a client, and finds the device called `name`.
pub(crate) fn open_client(name: &CStr) -> Result<(Client, Device)> {
    let client = Client::open(kernel::module::this_module::<crate::Bench>(), c"bench", ())?;
    let is_named = |device: &Device| name_of(device).is_ok_and(|its| *its == *name);
    let device = client.devices().find(is_named).ok_or(ENODEV)?;
    Ok((client, device))
}

pub(crate) fn name_of(device: &Device) -> Result<CString> {
    CString::try_from_fmt(fmt!("{}", device))
}

/// The state that C allocates and zeroes.
type State<F> = Option<KBox<(F, Client)>>;

/// `struct bench_loop`.
#[repr(C)]
pub(crate) struct Loop {
    name: *const c_char,
    size: usize,
    setup: Option<unsafe extern "C" fn(*mut c_void, *const Env) -> c_int>,
    run: Option<unsafe extern "C" fn(*mut c_void, *const Thread, u64) -> c_int>,
    finish: Option<unsafe extern "C" fn(*mut c_void)>,
}

fn errno(result: Result) -> c_int {
    result.err().map_or(0, Error::to_errno)
}

impl Loop {
    pub(crate) const END: Self = Self {
        name: core::ptr::null(),
        size: 0,
        setup: None,
        run: None,
        finish: None,
    };

    pub(crate) const fn of<T: Timed>(name: &'static CStr) -> Self {
        Self {
            name: kernel::str::as_char_ptr_in_const_context(name),
            size: size_of::<State<T::Fixture>>(),
            setup: Some(Self::setup::<T::Fixture>),
            run: Some(Self::run::<T>),
            finish: Some(Self::finish::<T::Fixture>),
        }
    }

    /// # Safety
    ///
    /// `state` is a `State<F>` that nothing else uses. `env` starts a `struct bench_env`.
    unsafe extern "C" fn setup<F: Fixture>(state: *mut c_void, env: *const Env) -> c_int {
        // SAFETY: By the contract.
        let (state, env) = unsafe { (&mut *state.cast::<State<F>>(), &*env) };
        let name = CStr::from_bytes_until_nul(&env.device_name).map_err(|_| EINVAL);
        errno(name.and_then(open_client).and_then(|(client, device)| {
            *state = Some(KBox::new(
                (F::new(&client, &device, env.args)?, client),
                GFP_KERNEL,
            )?);
            Ok(())
        }))
    }

    /// # Safety
    ///
    /// `state` is a `State<T::Fixture>` that only runs use, and `thread` is the calling one.
    unsafe extern "C" fn run<T: Timed>(
        state: *mut c_void,
        thread: *const Thread,
        count: u64,
    ) -> c_int {
        // SAFETY: By the contract.
        let (state, thread) = unsafe { (&*state.cast::<State<T::Fixture>>(), &*thread) };
        let state = state.as_ref().ok_or(EINVAL);
        errno(state.and_then(|state| T::run(&state.0, thread, count)))
    }

    /// # Safety
    ///
    /// `state` is a `State<F>` that nothing else uses.
    unsafe extern "C" fn finish<F: Fixture>(state: *mut c_void) {
        // SAFETY: By the contract.
        if let Some(state) = unsafe { &mut *state.cast::<State<F>>() }.take() {
            let (fixture, client) = KBox::into_inner(state);
            drop(fixture);
            client.close();
        }
    }
}

/// The loops of one file in `cases/`.
///
/// # Invariants
///
/// The pointer is null, or to a static array that `Loop::END` ends.
#[repr(transparent)]
pub(crate) struct Area(*const Loop);

// SAFETY: The loops are immutable, and their names static.
unsafe impl Sync for Area {}

impl Area {
    pub(crate) const END: Self = Self(core::ptr::null());

    /// For constants, where a missing `Loop::END` stops the build.
    pub(crate) const fn new(loops: &'static [Loop]) -> Self {
        assert!(matches!(loops, [.., Loop { run: None, .. }]));
        // INVARIANT: Checked above.
        Self(loops.as_ptr())
    }
}

/// Offers loops to `ibal_bench` until it is dropped.
pub(crate) struct Registration(());

impl Registration {
    pub(crate) fn new(areas: &'static [Area]) -> Result<Self> {
        areas.last().filter(|end| end.0.is_null()).ok_or(EINVAL)?;
        let module = kernel::module::this_module::<crate::Bench>();
        // SAFETY: The arrays are static and ended, and C holds the module while it uses a loop.
        unsafe { ibal_bench_register(module.as_ptr(), areas.as_ptr()) };
        Ok(Self(()))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: This may be called at any time in process context.
        unsafe { ibal_bench_unregister() };
    }
}

/// Lets a closure reach its request without a reference count or a lock, as a baseline does.
pub(crate) struct Unlocked<T>(*const T);

impl<T> Unlocked<T> {
    /// # Safety
    ///
    /// `value` must outlive every copy of the result. Those must be used only in softirqs of this
    /// CPU, and `value` itself only in [`without_softirqs`].
    #[inline(always)]
    pub(crate) unsafe fn new(value: &T) -> Self {
        Self(value)
    }
}

impl<T> Clone for Unlocked<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Unlocked<T> {}

// SAFETY: The caller of `new` keeps all uses on one CPU, and apart.
unsafe impl<T> Send for Unlocked<T> {}

impl<T> core::ops::Deref for Unlocked<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: The value outlives `self`.
        unsafe { &*self.0 }
    }
}
