// SPDX-License-Identifier: GPL-2.0

//! Registrations that outlast many transfers: what regions and the cache are both made of.

pub(crate) mod backing;
pub(crate) mod keeper;
pub(crate) mod registration;
pub(crate) mod terms;
pub(crate) mod transfer;
