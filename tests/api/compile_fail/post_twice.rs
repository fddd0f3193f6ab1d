// SPDX-License-Identifier: GPL-2.0

//! Posting one mapping twice.
//!
//! error: E0382

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(queue: &Queue, mapped: Mapped<Buffer>, from: Remote) -> Result {
    queue.read_into(mapped, from, drop)?;
    queue.read_into(mapped, from, drop)?; // wrong
    Ok(())
}
