// SPDX-License-Identifier: GPL-2.0

//! Touching a buffer that has moved into MRs.
//!
//! error: E0382

use ibal::*;
use kernel::prelude::*;

/// Lines marked "wrong" must not compile, and the rest must.
pub fn case(mrs: MrSet, mut buffer: Buffer) -> Result {
    buffer.fill(1);
    let _mapped = mrs.map(buffer, Access::PeerWrite)?;
    buffer.fill(2); // wrong
    Ok(())
}
