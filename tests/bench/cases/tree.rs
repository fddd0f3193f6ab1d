// SPDX-License-Identifier: GPL-2.0

//! Tearing down a client with `args[0]` alias domains. It runs once for each set-up.

use crate::harness::{name_of, open_client, timed, Args, Fixture, Loop, Thread};
use ibal::{Client, Device, Domain, Object};
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex},
};

pub(crate) const LOOPS: &[Loop] = &[timed!(c"rust/teardown", Tree, close), Loop::END];

type Objects = (Option<Client>, KVVec<Domain>);

struct Tree(Pin<KBox<Mutex<Objects>>>);

impl Fixture for Tree {
    fn new(_: &Client, device: &Device, [size, ..]: Args) -> Result<Self> {
        // Closing takes the client by value.
        let (client, device) = open_client(&name_of(device)?)?;
        let mut domains = KVVec::with_capacity(size.try_into()?, GFP_KERNEL)?;
        for _ in 0..size {
            domains.push(Domain::shared(&device)?, GFP_KERNEL)?;
        }
        KBox::pin_init(new_mutex!((Some(client), domains)), GFP_KERNEL).map(Self)
    }
}

impl Tree {
    /// An object's memory goes with its last handle, so the drops are part of the cost.
    fn close(&self, _: &Thread, count: u64) -> Result {
        let (client, domains) = &mut *self.0.lock();
        client.take_if(|_| count == 1).ok_or(EINVAL)?.close();
        while let Some(domain) = domains.pop() {
            if domain.is_live() {
                return Err(EBUSY);
            }
        }
        Ok(())
    }
}
