// SPDX-License-Identifier: GPL-2.0

//! What a pool's lock guards: where every entry is.

use super::{
    entry::{Entry, Stack, Token},
    queue::Queue,
    turn::Turns,
    Shelf, Stats, Stock,
};
use crate::sys::memory::AnyVec;
use kernel::{
    list::{List, ListArc},
    prelude::*,
    sync::Arc,
};

/// The shelf on which a pool's `min` is made, and which inherits from released shelves.
pub(super) const HOME: usize = 0;

/// How far a pool or a shelf has come towards its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// Closed, and the stock is to be told when the last entry is back.
    Abandoned,
    Closed,
}

/// The locked half of a shelf.
///
/// # Invariants
///
/// `roster` lists the `owned` entries that name `shelf` and are not doomed.
pub(super) struct Bin<S: Stock> {
    pub(super) shelf: Arc<Shelf<S>>,
    pub(super) phase: Phase,
    pub(super) depot: Stack<S>,
    pub(super) roster: List<Entry<S>>,
    pub(super) owned: usize,
    /// Entries that neither shrinking nor another shelf's need takes away.
    pub(super) floor: usize,
    /// The bin that grows when this one is short.
    pub(super) grows_on: usize,
    /// Entries still to be made.
    pub(super) wanted: usize,
    /// Idle entries still to be destroyed.
    pub(super) unwanted: usize,
    /// While sealed, the untroubled operations left until it is unsealed.
    pub(super) sealed: Option<usize>,
    /// Its idle entries are kept for a waiter.
    pub(super) claimed: bool,
    /// A waiter on this shelf was passed over, so those behind it are too.
    pub(super) blocked: bool,
    /// The least that the depot has held since the last sweep.
    pub(super) low_water: usize,
    pub(super) gets_at_sweep: u64,
    /// Only the counters are kept up, and without the magazines' gets.
    pub(super) counts: Stats,
}

impl<S: Stock> Bin<S> {
    pub(super) fn new(shelf: Arc<Shelf<S>>, floor: usize, grows_on: usize) -> Self {
        Self {
            shelf,
            phase: Phase::Open,
            depot: Stack::new(),
            roster: List::new(),
            owned: 0,
            floor,
            grows_on,
            wanted: 0,
            unwanted: 0,
            sealed: None,
            claimed: false,
            blocked: false,
            low_water: 0,
            gets_at_sweep: 0,
            counts: Stats::default(),
        }
    }

    /// Brings all idle entries to the depot, and keeps them coming there for a while.
    pub(super) fn seal(&mut self) {
        let magazines = &self.shelf.magazines;
        if self.sealed.replace(magazines.slot_count()).is_none() {
            magazines.seal(&mut self.depot);
        }
    }

    /// Whether no entry is out, for certain.
    pub(super) fn is_whole(&mut self) -> bool {
        self.seal();
        self.depot.len() == self.owned
    }

    pub(super) fn above_floor(&self) -> usize {
        self.owned.saturating_sub(self.floor)
    }

    pub(super) fn pop(&mut self) -> Option<Token<S>> {
        let token = self.depot.pop();
        self.low_water = self.low_water.min(self.depot.len());
        token
    }

    pub(super) fn enrol(&mut self, listed: ListArc<Entry<S>>) {
        self.roster.push_back(listed);
        self.owned += 1;
    }

    /// Takes the entry of `token` off the roster, if it is of this shelf. The caller then dooms
    /// it or enrols it elsewhere.
    pub(super) fn strike(&mut self, token: &Token<S>) -> Option<ListArc<Entry<S>>> {
        if !Arc::ptr_eq(token.shelf(), &self.shelf) {
            return None;
        }
        // SAFETY: The entry names this shelf, so it is on this roster or, if doomed, on none.
        let listed = unsafe { self.roster.remove(token.entry()) }?;
        self.owned -= 1;
        Some(listed)
    }

    pub(super) fn gets(&self) -> u64 {
        self.counts.gets.wrapping_add(self.shelf.magazines.gets())
    }

    pub(super) fn stats(&self) -> Stats {
        let idle = self.depot.len() + self.shelf.magazines.count();
        Stats {
            allocated: self.owned,
            out: self.owned.saturating_sub(idle),
            gets: self.gets(),
            ..self.counts
        }
    }
}

/// The locked half of a pool. `live + in_transit` is what `max` bounds.
pub(super) struct Ledger<S: Stock> {
    pub(super) phase: Phase,
    /// Indexed by [`Shelf::index`]. A released shelf leaves a gap for a later one.
    pub(super) bins: AnyVec<Option<Bin<S>>>,
    /// Entries that are idle or out, those of released shelves included.
    pub(super) live: usize,
    /// Entries being made or retired.
    pub(super) in_transit: usize,
    /// Those of `in_transit` that are being made.
    pub(super) making: usize,
    /// Entries to be retired.
    pub(super) doomed: Stack<S>,
    pub(super) queue: Queue<S>,
    pub(super) turns: Turns<S>,
    /// The sweeper is scheduled.
    pub(super) sweeping: bool,
    /// The counters of released shelves.
    pub(super) past: Stats,
}

// Nothing is pinned in place: entries and waiters do not point back at their lists.
impl<S: Stock> Unpin for Ledger<S> {}

impl<S: Stock> Ledger<S> {
    pub(super) fn new() -> Self {
        Self {
            phase: Phase::Open,
            bins: AnyVec::new(),
            live: 0,
            in_transit: 0,
            making: 0,
            doomed: Stack::new(),
            queue: Queue::new(),
            turns: Turns::new(),
            sweeping: false,
            past: Stats::default(),
        }
    }

    pub(super) fn at(&mut self, index: usize) -> Option<&mut Bin<S>> {
        self.bins.get_mut(index)?.as_mut()
    }

    /// The bin of `shelf`, unless that was released.
    pub(super) fn bin(&mut self, shelf: &Shelf<S>) -> Option<&mut Bin<S>> {
        self.at(shelf.index)
            .filter(|bin| core::ptr::eq(&*bin.shelf, shelf))
    }

    /// The bin of `shelf`, if it still serves gets.
    pub(super) fn open_bin(&mut self, shelf: &Shelf<S>) -> Result<&mut Bin<S>> {
        self.bin(shelf)
            .filter(|bin| bin.phase == Phase::Open)
            .ok_or(ENODEV)
    }

    pub(super) fn bins(&mut self) -> impl Iterator<Item = &mut Bin<S>> {
        self.bins.iter_mut().flatten()
    }

    /// Whether no entry is out, for certain.
    pub(super) fn is_whole(&mut self) -> bool {
        let mut idle = 0;
        for bin in self.bins() {
            bin.seal();
            idle += bin.depot.len();
        }
        idle == self.live
    }

    /// Queues an entry of a shelf that has not been released for retirement.
    pub(super) fn doom(&mut self, mut token: Token<S>) {
        self.turns.returned(&mut token);
        if let Some(bin) = self.bin(token.shelf()) {
            bin.strike(&token);
        }
        self.live -= 1;
        self.in_transit += 1;
        self.doomed.push(token);
    }

    /// Returns an entry to its depot, or hands it back if its shelf was released.
    pub(super) fn shelve(&mut self, mut token: Token<S>) -> Option<Token<S>> {
        self.turns.returned(&mut token);
        match self.bin(token.shelf()) {
            Some(bin) => {
                bin.depot.push(token);
                None
            }
            None => {
                self.live -= 1;
                Some(token)
            }
        }
    }

    /// Moves an entry from its depot to the shelf `to`, or dooms it if it cannot be converted.
    pub(super) fn refit(&mut self, mut token: Token<S>, to: &Arc<Shelf<S>>) -> Result<Token<S>> {
        let pool = to.pool();
        let (item, from) = (&token.entry().item, token.shelf());
        if let Err(error) = pool.stock.refit(item, from.label(), to.label()) {
            self.doom(token);
            pool.keeper.schedule();
            return Err(error);
        }
        let listed = self.bin(from).and_then(|bin| bin.strike(&token));
        if let (Some(listed), Some(bin)) = (listed, self.bin(to)) {
            // INVARIANT: The entry changes roster and shelf together.
            bin.enrol(listed);
            token.set_shelf(to.clone());
        }
        Ok(token)
    }

    /// Ends a locked get or put: gives the next ones their lock-free path back, if it is time.
    pub(super) fn relax(&mut self, shelf: &Shelf<S>, after_put: bool) {
        if self.queue.has_waiting() {
            return;
        }
        let Ok(bin) = self.open_bin(shelf) else {
            return;
        };
        if let Some(left) = bin.sealed {
            bin.sealed = left.checked_sub(1);
            if bin.sealed.is_some() {
                return;
            }
            shelf.magazines.unseal();
        }
        shelf.magazines.level(&mut bin.depot, after_put);
        bin.low_water = bin.low_water.min(bin.depot.len());
    }

    pub(super) fn stats(&mut self) -> Stats {
        let mut sum = Stats {
            allocated: self.live,
            out: self.live,
            ..self.past
        };
        for bin in self.bins() {
            let stats = bin.stats();
            sum.out = sum.out.saturating_sub(stats.allocated - stats.out);
            sum.add_counters(&stats);
        }
        sum
    }
}

impl Stats {
    pub(super) fn add_counters(&mut self, other: &Self) {
        self.gets = self.gets.wrapping_add(other.gets);
        self.misses += other.misses;
        self.discards += other.discards;
    }
}
