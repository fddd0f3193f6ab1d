// SPDX-License-Identifier: GPL-2.0

//! The requester.

use crate::{agent, new_key, put_value, value_of, GET, SET, STATUS_BAD_KEY, VALUE};
use core::net::IpAddr;
use ibal::{Client, CmId, MadHeader, MadPeer, Pending, Retry};
use kernel::{prelude::*, time::Delta};

pub(crate) struct Request<'a> {
    peer: IpAddr,
    key: u32,
    /// `None` asks for the value.
    text: Option<&'a str>,
}

impl<'a> Request<'a> {
    /// Reads "ADDRESS KEY" or "ADDRESS KEY TEXT".
    pub(crate) fn parse(line: &'a [u8]) -> Option<Self> {
        let mut words = core::str::from_utf8(line).ok()?.trim().splitn(3, ' ');
        Some(Self {
            peer: words.next()?.parse().ok()?,
            key: words.next()?.parse().ok()?,
            text: words.next(),
        })
    }

    /// Returns the value in the response. Fails with `ENOKEY` for a key that the peer lacks.
    pub(crate) fn send(&self, client: &Client) -> Result<KVec<u8>> {
        let route = CmId::resolve(client, (self.peer, 0).into())?;
        let (device, path) = (route.device()?, route.path()?);
        let key = new_key(&device)?;
        let agent = agent(&device, path.port, &key).build()?;

        let mut mad = key.get_wait(None)?;
        MadHeader::of_mut(mad.bytes_mut())?
            .set_method(if self.text.is_some() { SET } else { GET })
            .set_attribute_id(VALUE)
            .set_attribute_modifier(self.key);
        put_value(&mut mad, self.text.unwrap_or_default().as_bytes())?;

        let (promise, response) = Pending::new()?;
        let timeout_ms = crate::module_parameters::timeout_ms.value();
        let retry = Retry::new(Delta::from_millis(timeout_ms.into()), 9);
        agent.request(mad, &MadPeer::new(path), retry, |response, _| {
            promise.keep(response)
        })?;
        let response = response.wait(None)??;
        match MadHeader::of(response.bytes())?.status() {
            0 => value_of(&response),
            STATUS_BAD_KEY => Err(ENOKEY),
            _ => Err(EREMOTEIO),
        }
    }
}
