// SPDX-License-Identifier: GPL-2.0

//! Taking memory back before its invalidation.
//!
//! error: E0599

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(exposed: Exposed<Buffer>) -> Result {
    let _buffer: Buffer = exposed.cancel(); // wrong
    Ok(exposed.finish(drop)?)
}
