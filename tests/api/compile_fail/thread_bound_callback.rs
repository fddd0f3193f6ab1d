// SPDX-License-Identifier: GPL-2.0

//! Giving another thread a closure that is tied to this one.
//!
//! error: E0277

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(queue: &Queue, tied: kernel::types::NotThreadSafe) -> Result {
    queue.when_released(move || drop(tied))?; // wrong
    Ok(())
}
