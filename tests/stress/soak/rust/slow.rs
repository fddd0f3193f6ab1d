// SPDX-License-Identifier: GPL-2.0

//! Callbacks that sleep until other operations have completed, and so hang if they hold those up.
//!
//! Each operation drops its objects at once, which leaves their teardown behind the callback too.

use crate::*;

pub(crate) const COMPLETION: &CStr = c"slow completion";
pub(crate) const AVAILABLE: &CStr = c"slow available";
pub(crate) const RELEASED: &CStr = c"slow when_released";

const OPERATIONS_MEANWHILE: usize = 5;

static HAS_SLEEPER: [Counter; 4] = [const { Counter::new() }; 4];

/// A provider's one right to sleep. rxe has two threads, so not all can be waiting behind a sleeper.
struct Sleeper(&'static CStr, Provider);

impl Sleeper {
    fn new(name: &'static CStr, session: &Session<'_>) -> Option<Self> {
        let provider = session.provider;
        (HAS_SLEEPER[provider as usize].set(1) == 0).then(|| Self(name, provider))
    }

    fn sleep(self) {
        let goal = PROGRESS.get() + OPERATIONS_MEANWHILE;
        let woken = eventually(|| {
            sleep_ms(50);
            PROGRESS.get() >= goal || UNLOADING.get() != 0
        });
        if !woken {
            fault(self.0, c"any device", ETIMEDOUT);
        } else if UNLOADING.get() == 0 {
            self.1.count(self.0);
        }
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        HAS_SLEEPER[self.1 as usize].set(0);
    }
}

pub(crate) fn completion(session: &mut Session<'_>) -> Result<bool> {
    if let Some(sleeper) = Sleeper::new(COMPLETION, session) {
        let link = session.new_link()?;
        link.peer.recv(Buffer::new(8)?, |_, _| sleeper.sleep())?;
        link.ours.send(Buffer::new(8)?, |_, _| ())?;
    }
    Ok(false)
}

pub(crate) fn available(session: &mut Session<'_>) -> Result<bool> {
    if let Some(sleeper) = Sleeper::new(AVAILABLE, session) {
        let pool = FastRegPool::builder(&session.domain).min(1).max(1);
        let (pool, sleepers) = (pool.max_pages(1).build()?, Mailbox::new()?);
        sleepers.post(sleeper);
        let waiter = MrWaiter::new(&pool, move |_| {
            sleepers.try_take().map_or((), Sleeper::sleep)
        })?;
        let demand = Demand { count: 1, pages: 1 };
        let only = pool.get_wait(demand, None, limit())?;
        ensure!(waiter.get(demand)?.is_none());
        drop(only);
    }
    Ok(false)
}

pub(crate) fn released(session: &mut Session<'_>) -> Result<bool> {
    if let Some(sleeper) = Sleeper::new(RELEASED, session) {
        Domain::new(&session.device)?.when_released(|| sleeper.sleep())?;
    }
    Ok(false)
}
