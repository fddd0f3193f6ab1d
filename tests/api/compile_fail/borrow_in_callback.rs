// SPDX-License-Identifier: GPL-2.0

//! Leaving a completion with a reference to the stack.
//!
//! error: E0373

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(queue: &Queue, buffer: Buffer, local: Device) -> Result {
    queue.send(buffer, |_, _| drop(local.ports()))?; // wrong
    local.id().map(drop)
}
