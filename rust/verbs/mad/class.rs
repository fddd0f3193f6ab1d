// SPDX-License-Identifier: GPL-2.0

//! The management class that an agent registers for, and how `ib_mad` treats each class.

use super::METHOD_RESP;
use crate::{bindings, sys::log_err};
use kernel::prelude::*;

/// `ib_mad` has no table for higher class versions.
const MAX_VERSION: u8 = 0x82;

const SUBN_ADM: u8 = 0x03;
const DEVICE_MGMT: u8 = 0x06;
const CM: u8 = 0x07;
const DEVICE_ADM: u8 = 0x10;
const BIS: u8 = 0x12;

/// The contents of a `struct ib_mad_reg_req`.
#[derive(Clone, Copy, Default)]
pub(crate) struct MgmtClass {
    pub(crate) number: u8,
    pub(crate) version: u8,
    pub(crate) oui: u32,
    /// A bit for each method whose requests the agent receives.
    pub(crate) methods: u128,
}

impl MgmtClass {
    /// Returns whether this is a vendor class of the second range, whose MADs carry an OUI.
    pub(crate) fn has_oui(&self) -> bool {
        matches!(self.number, 0x30..=0x4f)
    }

    /// Fails with `EINVAL` unless the class can be registered on QP1.
    pub(crate) fn check(&self) -> Result {
        let why = if !matches!(self.number, 0x02..=0x4f) {
            "QP1 has the classes from 0x02 to 0x4f"
        } else if self.version > MAX_VERSION {
            "the class version is above 0x82"
        } else if self.has_oui() != (self.oui != 0) || self.oui >> 24 != 0 {
            "the classes from 0x30 to 0x4f, and only those, need a 24-bit OUI"
        } else {
            return Ok(());
        };
        Err(log_err!(EINVAL, "{}", why))
    }

    /// Returns the offset of the data in an RMPP segment, or `None` if the class has no RMPP.
    pub(crate) fn rmpp_data_offset(&self) -> Option<usize> {
        match self.number {
            SUBN_ADM => Some(56),
            DEVICE_MGMT | DEVICE_ADM | BIS => Some(64),
            _ => self.has_oui().then_some(40),
        }
    }

    /// Returns whether `ib_mad` limits the class's outstanding requests, and queues the others.
    pub(crate) fn is_flow_controlled(&self) -> bool {
        matches!(self.number, SUBN_ADM | CM)
    }

    /// Returns whether the agent receives `method`, ignoring the response bit.
    pub(crate) fn serves(&self, method: u8) -> bool {
        (self.methods >> (method & !METHOD_RESP)) & 1 != 0
    }

    pub(super) fn to_raw(self) -> bindings::ib_mad_reg_req {
        let [_, oui @ ..] = self.oui.to_be_bytes();
        bindings::ib_mad_reg_req {
            mgmt_class: self.number,
            mgmt_class_version: self.version,
            oui,
            method_mask: core::array::from_fn(|word| {
                (self.methods >> (word * c_ulong::BITS as usize)) as c_ulong
            }),
        }
    }
}
