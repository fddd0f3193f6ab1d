// SPDX-License-Identifier: GPL-2.0

//! The responder: an agent on each port of each device.

use crate::{
    agent, new_key, put_value, value_of, GET, SET, STATUS_BAD_ATTRIBUTE, STATUS_BAD_KEY,
    STATUS_BUSY, VALUE,
};
use ibal::{ClientOps, Device, Mad, MadHeader, Object};
use kernel::prelude::*;

/// An agent runs its handler for one request at a time, so this needs no lock.
type Values = [KVec<u8>; 16];

pub(crate) struct Server;

impl ClientOps for Server {
    fn add(&self, device: &Device) {
        match serve(device) {
            // iWARP has no MADs.
            Ok(()) | Err(EOPNOTSUPP) => {}
            Err(error) => pr_warn!("cannot serve on {}: {:?}\n", device, error),
        }
    }
}

fn serve(device: &Device) -> Result {
    let key = new_key(device)?;
    let mut agents = KVec::new();
    for port in device.ports() {
        let mut values = Values::default();
        let agent = agent(device, port, &key).serve(&[GET, SET], move |mut mad, _from| {
            let status = answer(&mut values, &mut mad).unwrap_or(STATUS_BUSY);
            MadHeader::of_mut(mad.bytes_mut()).ok()?.set_status(status);
            Some(mad)
        })?;
        agents.push(agent, GFP_KERNEL)?;
    }
    // The device keeps the handles, and so the agents, for as long as it lasts.
    device.when_released(move || drop(agents))
}

/// Turns a request into its response, and returns the status for that.
fn answer(values: &mut Values, mad: &mut Mad) -> Result<u16> {
    let header = MadHeader::of(mad.bytes())?;
    if header.attribute_id() != VALUE {
        return Ok(STATUS_BAD_ATTRIBUTE);
    }
    let Some(value) = values.get_mut(header.attribute_modifier() as usize) else {
        return Ok(STATUS_BAD_KEY);
    };
    if header.method() == SET {
        *value = value_of(mad)?;
    }
    put_value(mad, value)?;
    Ok(0)
}
