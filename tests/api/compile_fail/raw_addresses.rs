// SPDX-License-Identifier: GPL-2.0

//! Mapping raw DMA addresses from safe code.
//!
//! error: E0133

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(fmr: &Fmr) -> Result {
    fmr.map_addresses(&[0x1000], 0)?; // wrong
    fmr.unmap()
}
