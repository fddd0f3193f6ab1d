// SPDX-License-Identifier: GPL-2.0

//! What the management classes and methods mean for an agent.

use crate::{
    mad::{
        header::{MadHeader, VendorHeader},
        rmpp::RESPONSE_BIT,
    },
    sys::log::log_err,
    verbs::mad::Class,
};
use kernel::prelude::*;

const BASE_VERSION: u8 = 1;
/// `ib_mad` has no table for later ones.
const MAX_VERSION: u8 = 0x82;

const SUBNET_ADMINISTRATION: u8 = 0x03;
const BASEBOARD: u8 = 0x05;
const DEVICE_MANAGEMENT: u8 = 0x06;
const COMMUNICATION_MANAGEMENT: u8 = 0x07;
const DEVICE_ADMINISTRATION: u8 = 0x10;
const BOOT_INFORMATION: u8 = 0x12;

const GET: u8 = 0x01;
const SET: u8 = 0x02;
const TRAP: u8 = 0x05;
const TRAP_REPRESS: u8 = 0x07;

pub(super) fn is_response(header: &MadHeader) -> bool {
    header.method() & RESPONSE_BIT != 0
        || header.method() == TRAP_REPRESS
        || (header.class() == BASEBOARD && header.attribute_modifier() & 1 != 0)
}

/// The method that answers a request with `method`.
pub(super) fn response_method(method: u8) -> u8 {
    match method {
        SET => GET | RESPONSE_BIT,
        TRAP => TRAP_REPRESS,
        _ => method | RESPONSE_BIT,
    }
}

impl Class {
    fn has_oui(&self) -> bool {
        matches!(self.number, 0x30..=0x4f)
    }

    pub(super) fn check(&self) -> Result {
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

    /// Where the data starts, if the class has RMPP.
    pub(super) fn rmpp_header_bytes(&self) -> Option<usize> {
        match self.number {
            SUBNET_ADMINISTRATION => Some(56),
            DEVICE_MANAGEMENT | DEVICE_ADMINISTRATION | BOOT_INFORMATION => Some(64),
            _ => self.has_oui().then_some(40),
        }
    }

    /// Whether `ib_mad` limits the class's requests on the wire, and queues the others.
    pub(super) fn is_flow_controlled(&self) -> bool {
        matches!(
            self.number,
            SUBNET_ADMINISTRATION | COMMUNICATION_MANAGEMENT
        )
    }

    pub(super) fn serves(&self, method: u8) -> bool {
        (self.methods >> (method & !RESPONSE_BIT)) & 1 != 0
    }

    /// Fills in the fields that name the class. `EINVAL` if `mad` is shorter than its headers.
    pub(super) fn stamp(&self, mad: &mut [u8]) -> Result {
        if mad.len() < self.rmpp_header_bytes().unwrap_or(size_of::<MadHeader>()) {
            return Err(log_err!(EINVAL, "a MAD is shorter than its headers"));
        }
        MadHeader::of_mut(mad)?
            .set_base_version(BASE_VERSION)
            .set_class(self.number)
            .set_class_version(self.version);
        if self.has_oui() {
            VendorHeader::of_mut(mad)?.set_oui(self.oui);
        }
        Ok(())
    }

    /// `ib_mad` routes responses by transaction ID alone, so they may be of any class.
    pub(super) fn covers(&self, header: &MadHeader) -> bool {
        header.base_version() == BASE_VERSION && header.class() == self.number
    }
}
