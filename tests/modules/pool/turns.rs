// SPDX-License-Identifier: GPL-2.0

//! Gets that cannot wait, beside waiters. Neither starves the other.

use crate::{
    fixture::{limits, Counted, Kind::*, Slow},
    pool::{EntryBatch, FreeList, PoolWaiter},
    rig::*,
};

type Ops = Counted<false>;

fn join(
    fx: &Slow,
    free_list: &Arc<FreeList<Ops>>,
    count: usize,
) -> Result<Pin<KBox<PoolWaiter<Ops>>>> {
    let waiter = fx.waiter()?;
    let now = waiter
        .as_ref()
        .get_or_call(free_list, count, fx.callback()?)?;
    ensure!(now.is_none());
    Ok(waiter)
}

/// Waiters for one entry each, who hold all of a pool, and of whom two are always in line.
struct Line<'a> {
    fx: &'a Slow,
    free_list: &'a Arc<FreeList<Ops>>,
    held: KVec<EntryBatch<Ops>>,
    waiting: KVec<Pin<KBox<PoolWaiter<Ops>>>>,
    served: usize,
}

impl<'a> Line<'a> {
    fn new(fx: &'a Slow, free_list: &'a Arc<FreeList<Ops>>) -> Result<Self> {
        let mut line = Self {
            fx,
            free_list,
            held: KVec::new(),
            waiting: KVec::new(),
            served: 0,
        };
        line.fill().map(|()| line)
    }

    fn fill(&mut self) -> Result {
        while self.waiting.len() < 2 {
            let (waiter, callback) = (self.fx.waiter()?, self.fx.callback()?);
            match waiter.as_ref().get_or_call(self.free_list, 1, callback)? {
                Some(one) => self.held.push(one, GFP_KERNEL)?,
                None => self.waiting.push(waiter, GFP_KERNEL)?,
            }
        }
        Ok(())
    }

    /// Replaces the waiters that were served, and puts one entry back.
    fn step(&mut self) -> Result {
        while let Some(answer) = self.waiting.first().and_then(|first| first.take_result()) {
            self.held.push(answer?, GFP_KERNEL)?;
            self.waiting.remove(0)?;
            self.served += 1;
        }
        self.fill()?;
        drop(self.held.remove(0));
        Ok(())
    }
}

#[kunit_tests(ibal_pool_turns)]
mod tests {
    use super::*;

    #[test]
    fn gets_pass_a_waiter_that_cannot_be_served_yet() -> Result {
        let fx = Slow::new(limits(32, 32, 1))?;
        let free_list = fx.free_list(Class(0), 0)?;
        let out = free_list.get()?;
        let waiter = join(&fx, &free_list, 32)?;
        assert_eq!(free_list.get().err(), Some(EAGAIN));
        // Their uses overlap, so some entry is always out.
        let mut last = free_list.get_many(3)?;
        for _ in 0..100 {
            last = free_list.get_many(3)?;
        }
        // From here on the waiter lacks only what passed it.
        drop(out);
        assert_eq!(free_list.get().err(), Some(EAGAIN));
        assert!(waiter.take_result().is_none());
        drop(last);
        assert_eq!(waiter.take_result().ok_or(ENOENT)??.len(), 32);
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn an_entry_that_passed_and_stays_out_starves_nobody() -> Result {
        let fx = Slow::new(limits(4, 4, 1))?;
        let free_list = fx.free_list(Class(0), 0)?;
        let out = free_list.get()?;
        let waiter = join(&fx, &free_list, 4)?;
        assert_eq!(free_list.get().err(), Some(EAGAIN));
        let stays = free_list.get()?;
        drop(out);
        assert!(eventually(|| free_list.get().is_ok()));
        drop(stays);
        assert_eq!(waiter.take_result().ok_or(ENOENT)??.len(), 4);
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn gets_have_turns_in_a_line_that_is_never_empty() -> Result {
        for (size, count) in [(1, 1), (4, 1), (4, 3)] {
            let fx = Slow::new(limits(size, size, 1))?;
            let free_list = fx.free_list(Class(0), 0)?;
            let (mut line, mut turns) = (Line::new(&fx, &free_list)?, 0);
            assert!(eventually(|| {
                turns += usize::from(free_list.get_many(count).is_ok());
                line.step().is_ok() && turns >= 10
            }));
            assert!(line.served >= turns - 1);
            drop(line);
            assert!(fx.pool.try_close() && fx.ends_clean());
        }
        Ok(())
    }

    #[test]
    fn a_turn_that_is_not_taken_goes_back_to_the_line() -> Result {
        let fx = Slow::new(limits(1, 1, 1))?;
        let free_list = fx.free_list(Class(0), 0)?;
        let mut line = Line::new(&fx, &free_list)?;
        assert_eq!(free_list.get().err(), Some(EAGAIN));
        assert!(eventually(|| line.step().is_ok() && line.served >= 5));
        drop(line);
        assert!(fx.pool.try_close() && fx.ends_clean());
        Ok(())
    }

    #[test]
    fn entries_that_are_set_aside_do_not_keep_a_free_list() -> Result {
        let fx = Slow::new(limits(1, 1, 1))?;
        let free_list = fx.free_list(Class(0), 0)?;
        let out = free_list.get()?;
        let (first, second) = (join(&fx, &free_list, 1)?, join(&fx, &free_list, 1)?);
        assert_eq!(free_list.get().err(), Some(EAGAIN));
        drop(out);
        drop(first.take_result());
        // On a slow machine the handoff has expired, and the second waiter has the entry.
        let idle = free_list.close_when_idle();
        let answer = second.take_result().ok_or(ENOENT)?;
        assert_eq!(idle, answer.is_err());
        drop(answer);
        assert_eq!(fx.tally.drained.get(), usize::from(!idle));
        assert!(fx.ends_clean());
        Ok(())
    }
}
