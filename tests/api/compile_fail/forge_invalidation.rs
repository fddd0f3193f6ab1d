// SPDX-License-Identifier: GPL-2.0

//! Making up a remote invalidation.
//!
//! error: E0616

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(exposed: &mut Exposed<Buffer>, received: &mut Received) -> Result {
    received.invalidated = Some(1); // wrong
    exposed.note(received)
}
