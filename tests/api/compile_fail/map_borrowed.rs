// SPDX-License-Identifier: GPL-2.0

//! Mapping memory that is only borrowed, so that forgetting the mapping would free it.
//!
//! error: E0277

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(mrs: MrSet, buffer: &'static mut Buffer) -> Result {
    core::mem::forget(mrs.map(buffer, Access::PeerWrite)?); // wrong
    Ok(())
}
