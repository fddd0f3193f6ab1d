// SPDX-License-Identifier: GPL-2.0

//! The loops that every pool shares. `pool_loops.h` has the same in C.

use crate::harness::{Args, Fixture, Thread};
use ibal::{Client, Device};
use kernel::{
    prelude::*,
    sync::{new_mutex, Mutex},
};

/// A pool, whose entries are put by dropping them.
pub(crate) trait Source: Send + Sync + Sized {
    type Entry: Send + Sync;

    fn new(client: &Client, device: &Device, entries: u32) -> Result<Self>;
    fn get(&self) -> Result<Self::Entry>;
}

type Bin<S> = Pin<KBox<Mutex<KVec<<S as Source>::Entry>>>>;

/// The arguments are the pool's size, how many entries stay out, and a burst's length.
pub(crate) struct Bins<S: Source> {
    _held: KVec<S::Entry>,
    bins: [Bin<S>; 2],
    burst: usize,
    source: S,
}

fn fill<S: Source>(source: &S, bin: &mut KVec<S::Entry>, size: usize) -> Result {
    for _ in 0..size {
        bin.push_within_capacity(source.get()?)?;
    }
    Ok(())
}

impl<S: Source> Fixture for Bins<S> {
    fn new(client: &Client, device: &Device, [entries, held, burst, _]: Args) -> Result<Self> {
        let source = S::new(client, device, entries.try_into()?)?;
        let (held, burst) = (held.try_into()?, burst.try_into()?);
        let mut _held = KVec::with_capacity(held, GFP_KERNEL)?;
        fill(&source, &mut _held, held)?;
        let bin = || -> Result<Bin<S>> {
            let entries = KVec::with_capacity(burst, GFP_KERNEL)?;
            KBox::pin_init(new_mutex!(entries), GFP_KERNEL)
        };
        Ok(Self {
            _held,
            bins: [bin()?, bin()?],
            burst,
            source,
        })
    }
}

impl<S: Source> Bins<S> {
    pub(crate) fn get_put(&self, _: &Thread, count: u64) -> Result {
        for _ in 0..count {
            drop(self.source.get()?);
        }
        Ok(())
    }

    pub(crate) fn burst(&self, thread: &Thread, count: u64) -> Result {
        let [first, second] = &self.bins;
        let bin = &mut *if thread.is_first() { first } else { second }.lock();
        for _ in 0..count {
            fill(&self.source, bin, self.burst)?;
            bin.clear();
        }
        Ok(())
    }

    /// Thread 0 gets bursts, and thread 1 puts them.
    pub(crate) fn relay(&self, thread: &Thread, count: u64) -> Result {
        for _ in 0..count {
            let bin = &mut *thread.relay(&self.bins)?.lock();
            match thread.is_first() {
                true if bin.is_empty() => fill(&self.source, bin, self.burst)?,
                false if bin.len() == self.burst => bin.clear(),
                _ => return Err(EIO),
            }
        }
        Ok(())
    }
}
