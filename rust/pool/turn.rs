// SPDX-License-Identifier: GPL-2.0

//! How gets that cannot wait have their turn while others wait in line.
//!
//! Once such a get has been refused, there are two ways:
//!
//! - It *overtakes* a first waiter that is short of entries anyway. That delays the waiter by at
//!   most one use of an entry, since overtaking ends when the waiter lacks only what was overtaken.
//! - If the line moves, entries never lie idle. So after the next waiter, those that the get asked
//!   for are *set aside* for its retry. They go back if the line then stands still.

use super::{
    entry::{OwnedEntry, Stack},
    share::Refusal,
    state::PoolState,
    FreeList, Pool, PoolOps,
};
use kernel::{
    sync::Arc,
    time::{Instant, Monotonic},
};

/// How long the line may stand still for a retry that may never come.
const SET_ASIDE_MSECS: u32 = 20;
/// After it has not come, nothing is set aside for this long.
const PAUSE_MSECS: u32 = 10 * SET_ASIDE_MSECS;
/// After this long, entries that overtook count like any others that are out. It doubles each time,
/// so the waiter still wins in the end.
const OVERTAKEN_MSECS: u32 = 100;

type Time = Instant<Monotonic>;

fn has_passed(since: Time, msecs: u32) -> bool {
    since.elapsed().as_millis() >= msecs.into()
}

/// A get that was refused.
struct Retry<S: PoolOps> {
    free_list: Arc<FreeList<S>>,
    count: usize,
    /// Set once its turn has come: when it, or the line, last made progress.
    progress: Option<Time>,
    /// What it lacked at the last look.
    short: usize,
    /// All its entries, and since when.
    set_aside: Option<(Stack<S>, Time)>,
}

/// All but `round` and `missed` starts afresh when nobody waits.
pub(super) struct Turns<S: PoolOps> {
    retry: Option<Retry<S>>,
    /// When a retry last failed to come.
    missed: Option<Time>,
    /// A get was refused since the line formed.
    refused: bool,
    /// What the first waiter lacks.
    pub(super) first_short: usize,
    /// The entries that are out, and marked with `round`.
    overtaken: usize,
    /// Never zero, which is the mark of other entries.
    round: usize,
    /// Since when the first waiter lacks only those, and how long that may last.
    draining: Option<Time>,
    drain_msecs: u32,
}

impl<S: PoolOps> Turns<S> {
    pub(super) fn new() -> Self {
        Self {
            retry: None,
            missed: None,
            refused: false,
            first_short: 0,
            overtaken: 0,
            round: 1,
            draining: None,
            drain_msecs: OVERTAKEN_MSECS,
        }
    }

    /// An entry is no longer out.
    pub(super) fn returned(&mut self, token: &mut OwnedEntry<S>) {
        if core::mem::take(token.mark()) == self.round {
            self.overtaken = self.overtaken.saturating_sub(1);
        }
    }

    /// A waiter has left the line with its answer.
    pub(super) fn line_moved(&mut self) {
        (self.draining, self.drain_msecs) = (None, OVERTAKEN_MSECS);
        if self.missed.is_none_or(|at| has_passed(at, PAUSE_MSECS)) {
            if let Some(retry) = &mut self.retry {
                if retry.progress.replace(Time::now()).is_none() {
                    retry
                        .free_list
                        .pool()
                        .callback_work
                        .schedule_in(SET_ASIDE_MSECS);
                }
            }
        }
    }

    fn forget_overtaken(&mut self) {
        self.round = self.round.checked_add(1).unwrap_or(1);
        (self.overtaken, self.draining) = (0, None);
    }

    fn may_overtake(&mut self) -> bool {
        if self.overtaken != 0 && self.first_short <= self.overtaken {
            let since = *self.draining.get_or_insert_with(Time::now);
            if has_passed(since, self.drain_msecs) {
                self.forget_overtaken();
                self.drain_msecs = self.drain_msecs.saturating_mul(2);
            }
        }
        self.refused && self.first_short > self.overtaken
    }
}

impl<S: PoolOps> PoolState<S> {
    /// Serves a get that cannot wait, and that the waiters have kept from its entries, if it is its
    /// turn. Otherwise it notes the refusal.
    pub(super) fn take_turn(
        &mut self,
        free_list: &Arc<FreeList<S>>,
        count: usize,
    ) -> Option<Stack<S>> {
        let taken = self
            .take_set_aside(free_list, count)
            .or_else(|| self.overtake(free_list, count));
        if taken.is_none() {
            self.turns.refused = true;
            let set_aside = self.turns.retry.as_ref().map(|retry| &retry.set_aside);
            match set_aside {
                // Entries that another get left lying must not stand in this one's way.
                Some(Some((_, since))) if has_passed(*since, SET_ASIDE_MSECS) => self.end_retry(),
                Some(_) => return None,
                None => {}
            }
            self.turns.retry = Some(Retry {
                free_list: free_list.clone(),
                count,
                progress: None,
                short: usize::MAX,
                set_aside: None,
            });
        }
        self.serve();
        taken
    }

    fn take_set_aside(&mut self, free_list: &Arc<FreeList<S>>, count: usize) -> Option<Stack<S>> {
        let retry = self.turns.retry.as_mut()?;
        let suits = Arc::ptr_eq(&retry.free_list, free_list) && count <= retry.count;
        let (entries, _) = retry.set_aside.as_mut().filter(|_| suits)?;
        let mut taken = Stack::new();
        while taken.len() < count {
            taken.push(entries.pop()?);
        }
        self.end_retry();
        Some(taken)
    }

    fn overtake(&mut self, free_list: &Arc<FreeList<S>>, count: usize) -> Option<Stack<S>> {
        if !self.turns.may_overtake() {
            return None;
        }
        self.drop_claims();
        let Ok(mut entries) = self.take(free_list, count) else {
            // This renews the claims.
            self.serve();
            return None;
        };
        let mut taken = Stack::new();
        while let Some(mut token) = entries.pop() {
            *token.mark() = self.turns.round;
            taken.push(token);
        }
        self.turns.overtaken += count;
        self.end_retry();
        Some(taken)
    }

    /// Serves a refused get whose turn has come, as if it were the next waiter.
    pub(super) fn serve_retry(&mut self) {
        let due = |retry: &mut Retry<S>| retry.progress.is_some() && retry.set_aside.is_none();
        let Some(mut retry) = self.turns.retry.take_if(due) else {
            return;
        };
        match self.take(&retry.free_list, retry.count) {
            Ok(entries) => {
                retry.progress = Some(Time::now());
                retry.set_aside = Some((entries, Time::now()));
            }
            Err(Refusal::Short(short)) => {
                if short < retry.short {
                    (retry.short, retry.progress) = (short, Some(Time::now()));
                }
                self.claim(&retry.free_list, short);
            }
            Err(Refusal::Failed(_)) => return,
        }
        self.turns.retry = Some(retry);
    }

    /// Forgets the refused get, and puts back what was set aside. The caller then serves the line.
    pub(super) fn end_retry(&mut self) {
        let set_aside = self.turns.retry.take().and_then(|retry| retry.set_aside);
        if let Some((mut entries, _)) = set_aside {
            while let Some(token) = entries.pop() {
                self.put_free(token);
            }
        }
    }

    /// Nobody waits any more.
    pub(super) fn end_turns(&mut self) {
        self.end_retry();
        self.drop_claims();
        self.turns.forget_overtaken();
        (self.turns.refused, self.turns.drain_msecs) = (false, OVERTAKEN_MSECS);
    }

    /// Ends a turn for which the line has stood still too long, or else looks again later.
    pub(super) fn expire_retry(&mut self, pool: &Pool<S>) {
        match self.turns.retry.as_ref().and_then(|retry| retry.progress) {
            Some(progress) if has_passed(progress, SET_ASIDE_MSECS) => {
                self.turns.missed = Some(Time::now());
                self.end_retry();
                self.serve();
            }
            Some(_) => pool.callback_work.schedule_in(SET_ASIDE_MSECS),
            None => {}
        }
    }
}
