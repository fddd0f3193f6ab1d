// SPDX-License-Identifier: GPL-2.0

//! Keeping a view of a MAD that has gone to the device.
//!
//! error: E0505

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(endpoint: &MadEndpoint, to: &Address, mut mad: Mad) -> Result {
    let header = MadHeader::of_mut(mad.bytes_mut())?;
    endpoint.send(mad, to, |_, _| ())?; // wrong
    header.set_method(1);
    Ok(())
}
