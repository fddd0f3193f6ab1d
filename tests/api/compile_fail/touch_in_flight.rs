// SPDX-License-Identifier: GPL-2.0

//! Touching a buffer that an operation has.
//!
//! error: E0382

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(queue: &Queue, mut buffer: Buffer) -> Result {
    buffer.fill(1);
    queue.send(buffer, |_, _| ())?;
    buffer.fill(2); // wrong
    Ok(())
}
