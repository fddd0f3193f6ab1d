// SPDX-License-Identifier: GPL-2.0

//! Destroying an address handle, which a posted send may name.
//!
//! error: E0599

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(address: &Address) -> Result {
    address.destroy(); // wrong
    address.id().map(drop)
}
