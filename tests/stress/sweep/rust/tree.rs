// SPDX-License-Identifier: GPL-2.0

//! Stories of clients, domains and the life cycle.

use crate::{rig::*, sweeper::*};

pub(crate) fn sweep_all() {
    sweep(c"rust_basics", c"mock_bounce", basics);
    sweep(c"rust_domains", c"mock_bounce", domains);
    sweep(c"rust_life_cycle", c"mock_bounce", life_cycle);
}

fn basics(rig: &Rig) -> Result {
    let client = swept(c"Client::open", c"memory", || open_client(c"second", ()))?;
    ensure!(client.devices().count() == rig.client.devices().count());
    client.close();
    ensure!(swept(c"Buffer::new", c"memory", || Buffer::new(100))?.len() == 100);
    ensure!(swept(c"Buffer::paged", c"memory", || Buffer::paged(9000))?.len() == 9000);
    ensure!(is_filled(&swept(c"Buffer::try_from", c"memory", || {
        Buffer::try_from(&[FILL][..])
    })?));
    let prepare = || {
        let (promise, pending) = Pending::new()?;
        promise.keep(());
        Ok(pending)
    };
    drop(swept(c"Pending::new", c"memory", Pending::<()>::new)?);
    swept_after(c"Pending::wait", c"none", prepare, |pending| {
        pending.wait(limit())
    })
}

fn domains(rig: &Rig) -> Result {
    let (faults, path) = (c"memory alloc_pd", rig.path()?);
    let own = swept(c"Domain::new", faults, || Domain::new(&rig.device))?;
    let shared = swept(c"Domain::shared", faults, || Domain::shared(&rig.device))?;
    Address::new(&own, &path)?;
    Address::new(&shared, &path).map(drop)
}

fn life_cycle(rig: &Rig) -> Result {
    let id = swept(c"Object::id", c"memory", || rig.domain.id())?;
    let found: Domain = swept(c"Client::find", c"none", || rig.client.find(id))?;
    let released = swept_after(
        c"Object::when_released",
        c"memory",
        Pending::new,
        |(promise, pending)| {
            rig.domain
                .when_released(move || promise.keep(()))
                .map(|()| pending)
        },
    )?;
    swept(c"Destroy::try_destroy", c"none", || found.try_destroy())?;
    released.wait(limit())
}
