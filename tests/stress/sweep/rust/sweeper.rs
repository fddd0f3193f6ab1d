// SPDX-License-Identifier: GPL-2.0

//! The sweeper of `sweep.h`, and what the stories in Rust share.

use crate::rig::*;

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

/// It has room for registrations.
pub(crate) fn deep_loopback(rig: &Rig) -> Result<Queue> {
    rig.queue().send_depth(16).loopback(PORT)
}

/// # Safety
///
/// `device` is a C string.
unsafe extern "C" fn run(story: &Story, device: *const c_char) {
    // SAFETY: The caller passes a C string.
    let device = unsafe { CStr::from_char_ptr(device) };
    let told = Rig::open(c"sweep", device).and_then(|rig| {
        let told = (story.tell)(&rig);
        swept_end(c"Client::close", c"", || rig.client.close());
        told
    });
    // Under a fault, the error of a failed check could pass for the fault's.
    if FAILED_CHECKS.set(0) != 0 {
        complain(c"a check in Rust", line!());
    } else if let Err(error) = told {
        pr_err!("the story's error is {:?}\n", error);
        complain(c"a story in Rust", line!());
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

pub(crate) const FILL: u8 = 0x5a;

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

/// On a queue of its own, since a refusal ends one.
pub(crate) fn works(rig: &Rig, from: Remote) -> Result<bool> {
    let queue = deep_loopback(rig)?;
    let read = rdma_read(&queue, from, 64);
    queue.destroy();
    Ok(read.is_ok_and(|bytes| is_filled(&bytes)))
}
