// SPDX-License-Identifier: GPL-2.0

//! The sweeper of `sweep.h`, and what each round of a story in Rust starts with.

use ibal::{Buffer, Client, Destroy, Device, Domain, Pending, Promise, Queue, Remote};
use kernel::{prelude::*, str::CString, time::Delta};

/// A `struct sweep_story`, and what it tells.
#[repr(C)]
struct Story {
    name: *const c_char,
    devices: *const c_char,
    run: unsafe extern "C" fn(&Story, *const c_char),
    tidy: Option<extern "C" fn(bool)>,
    tell: fn(&Rig) -> Result,
}

extern "C" {
    #[link_name = "sweep"]
    fn sweep_story(story: *const c_void);
    fn sweep_begin(call: *const c_char, faults: *const c_char);
    fn sweep_end(result: c_long) -> bool;
    fn sweep_complain(what: *const c_char, line: c_int);
}

pub(crate) const BOTH_MOCKS: &CStr = c"mock_bounce mock_iommu";
pub(crate) const PATIENCE: Option<Delta> = Some(Delta::from_secs(10));

pub(crate) struct Rig {
    pub(crate) client: Client,
    pub(crate) device: Device,
    pub(crate) domain: Domain,
}

pub(crate) fn open(name: &CStr) -> Result<Client> {
    Client::open(kernel::module::this_module::<crate::Sweep>(), name, ())
}

impl Rig {
    fn new(device: &CStr) -> Result<Self> {
        let client = open(c"sweep")?;
        let is_ours =
            |it: &Device| CString::try_from_fmt(fmt!("{}", it)).is_ok_and(|it| *it == *device);
        let device = client.devices().find(is_ours).ok_or(ENODEV)?;
        Ok(Self {
            domain: Domain::new(&device)?,
            client,
            device,
        })
    }

    pub(crate) fn loopback(&self) -> Result<Queue> {
        Queue::builder(&self.domain)
            .send_depth(16)
            .recv_depth(2)
            .loopback(1)
    }
}

/// # Safety
///
/// `device` is a C string.
unsafe extern "C" fn run(story: &Story, device: *const c_char) {
    // SAFETY: By this function's contract.
    let told = Rig::new(unsafe { CStr::from_char_ptr(device) }).and_then(|rig| {
        let told = (story.tell)(&rig);
        swept_end(c"Client::close", c"", || rig.client.close());
        told
    });
    if let Err(error) = told {
        complain(error.name().unwrap_or(c"an error"), line!());
    }
}

pub(crate) fn sweep(name: &CStr, devices: &CStr, tell: fn(&Rig) -> Result) {
    let story = Story {
        name: name.as_char_ptr(),
        devices: devices.as_char_ptr(),
        run,
        tidy: None,
        tell,
    };
    // SAFETY: The story starts with a `struct sweep_story`, and outlives the call.
    unsafe { sweep_story(core::ptr::from_ref(&story).cast()) }
}

pub(crate) fn complain(what: &CStr, line: u32) {
    // SAFETY: `what` is a C string.
    unsafe { sweep_complain(what.as_char_ptr(), line as c_int) }
}

macro_rules! ensure {
    ($condition:expr) => {
        if !$condition {
            $crate::sweeper::complain(c"a check in Rust", line!());
        }
    };
}

/// Returns the outcome, and whether the call is to be repeated.
fn attempt<T, E: Into<Error>>(
    name: &'static CStr,
    faults: &'static CStr,
    call: impl FnOnce() -> Result<T, E>,
) -> (Result<T>, bool) {
    // SAFETY: Both strings are static.
    unsafe { sweep_begin(name.as_char_ptr(), faults.as_char_ptr()) };
    let outcome = call().map_err(Into::into);
    let errno = outcome
        .as_ref()
        .map_or_else(|error| error.to_errno(), |_| 0);
    // SAFETY: The call has begun.
    (outcome, unsafe { sweep_end(errno as c_long) })
}

/// For a call that ends something, and has no error to give.
pub(crate) fn swept_end(name: &'static CStr, faults: &'static CStr, call: impl FnOnce()) {
    let _ = attempt(name, faults, || {
        call();
        Ok::<_, Error>(())
    });
}

/// Makes `call`, and again if a fault made it fail. No fault reaches `prepare`.
pub(crate) fn swept_after<P, T, E: Into<Error>>(
    name: &'static CStr,
    faults: &'static CStr,
    mut prepare: impl FnMut() -> Result<P>,
    mut call: impl FnMut(P) -> Result<T, E>,
) -> Result<T> {
    loop {
        let prepared = prepare()?;
        if let (outcome, false) = attempt(name, faults, || call(prepared)) {
            return outcome;
        }
    }
}

pub(crate) fn swept<T, E: Into<Error>>(
    name: &'static CStr,
    faults: &'static CStr,
    mut call: impl FnMut() -> Result<T, E>,
) -> Result<T> {
    swept_after(name, faults, || Ok(()), |()| call())
}

/// Starts an operation, and waits for what its closure is given.
pub(crate) fn wait<T: Unpin, R, E: Into<Error>>(
    start: impl FnOnce(Promise<T>) -> Result<R, E>,
) -> Result<T> {
    let (promise, pending) = Pending::new()?;
    start(promise).map_err(Into::into)?;
    pending.wait(PATIENCE)
}

pub(crate) const FILL: u8 = 0x5a;
pub(crate) const QKEY: u32 = 0x1234;

pub(crate) fn filled(len: usize) -> Result<Buffer> {
    let mut buffer = Buffer::new(len)?;
    buffer.fill(FILL);
    Ok(buffer)
}

pub(crate) fn is_filled(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.iter().all(|&byte| byte == FILL)
}

/// Lets a story go on after the device kept a key, whose memory stays for good.
pub(crate) fn unless_kept<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error == EIO || error == ENOTRECOVERABLE => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub(crate) fn read_on(queue: &Queue, from: Remote) -> Result<Buffer> {
    let sink = Buffer::new(64)?;
    wait(|promise| {
        queue.read(sink, from, move |read, sink| {
            promise.keep(read.map(|()| sink))
        })
    })?
}

/// On a queue of its own, since a refusal ends one.
pub(crate) fn works(rig: &Rig, from: Remote) -> Result<bool> {
    let queue = rig.loopback()?;
    let read = read_on(&queue, from);
    queue.destroy();
    Ok(read.is_ok_and(|bytes| is_filled(&bytes)))
}
