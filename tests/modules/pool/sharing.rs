// SPDX-License-Identifier: GPL-2.0

//! Free lists that share entries, waiters, and races.

use crate::{
    fixture::{exhaust, limits, wait_for, Counted, Kind::*, Quick, Slow, Tally},
    pool::FreeList,
    rig::*,
    sys::shrinker::Shrink,
};

/// Gets, checks and returns entries in every way, as `seed` dictates.
fn churn<const ATOMIC: bool>(
    free_list: &Arc<FreeList<Counted<ATOMIC>>>,
    tally: &Tally,
    seed: u64,
) -> Result {
    let mut dice = Random(seed);
    for _ in 0..2000 {
        let count = 1 + dice.below(6);
        let batch = match dice.below(3) {
            0 => wait_for(free_list, count),
            _ => free_list.get_many(count),
        };
        let batch = match batch {
            Err(error) if error == EAGAIN => continue,
            other => other?,
        };
        for held in batch {
            let item = held.item();
            let shared = item.holders.bump() != 1;
            kernel::task::might_sleep();
            if shared || item.holders.set(0) != 1 || item.destroyed.get() != 0 {
                tally.faults.bump();
            }
            match dice.below(100) {
                0 => held.discard(),
                1 => drop(free_list.pool().scan(4)),
                _ => {}
            }
        }
    }
    Ok(())
}

fn race<const ATOMIC: bool, const N: usize>(
    free_lists: [Arc<FreeList<Counted<ATOMIC>>>; N],
    tally: &Arc<Tally>,
) -> Result {
    let tally = tally.clone();
    in_parallel(4, move |thread| {
        churn(&free_lists[thread % N], &tally, thread as u64 + 1)
    })
}

#[kunit_tests(ibal_pool_sharing)]
mod tests {
    use super::*;

    #[test]
    fn a_converted_entry_stays() -> Result {
        let fx = Quick::new(limits(4, 4, 1))?;
        let (first, key) = (fx.free_list(Key(0), 0)?, fx.free_list(Key(1), 0)?);
        for _ in 0..100 {
            assert_eq!(*key.get()?.free_list().class(), Key(1));
        }
        assert_eq!(fx.tally.converted.get(), 1);

        let mut held = exhaust(&key)?;
        assert_eq!((key.stats().out, first.stats().allocated), (4, 0));
        held.truncate(1);
        assert!(!key.close_when_idle());
        key.release();
        assert_eq!((first.stats().allocated, fx.tally.destroyed.get()), (3, 1));
        assert_eq!(first.get_many(4).err(), Some(EAGAIN));
        drop(held);
        assert_eq!(wait_for(&first, 4)?.len(), 4);
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn a_failed_conversion_costs_no_capacity() -> Result {
        let fx = Quick::new(limits(2, 2, 1))?;
        let (_first, key) = (fx.free_list(Key(0), 0)?, fx.free_list(Key(1), 0)?);
        drop(key.get()?);
        fx.tally.failing.set(1);
        assert_eq!(key.get_many(2).err(), Some(EIO));
        assert_eq!(fx.pool.stats().out, 0);
        fx.tally.failing.set(0);
        assert_eq!(wait_for(&key, 2)?.len(), 2);
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn classes_borrow_and_make_room() -> Result {
        let fx = Slow::new(limits(0, 6, 1))?;
        let (small, large) = (fx.free_list(Class(0), 0)?, fx.free_list(Class(1), 2)?);
        let borrowed = small.get()?;
        assert_eq!(*borrowed.free_list().class(), Class(1));
        assert!(eventually(|| small.stats().allocated == 1));
        drop(borrowed);
        assert_eq!(*small.get()?.free_list().class(), Class(0));

        drop(wait_for(&small, 6)?);
        assert_eq!(small.stats().allocated, 4);
        assert!(wait_for(&large, 6)?.all(|held| *held.free_list().class() == Class(1)));
        assert_eq!(small.stats().allocated, 0);
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn a_reserve_serves_when_nothing_can_be_made() -> Result {
        let fx = Slow::new(limits(0, 16, 1))?;
        let shared = fx.free_list(Class(0), 2)?;
        let reserve = fx.reserve(&shared, 2)?;
        fx.tally.failing.set(1);
        let waiter = fx.waiter()?;
        let queued = waiter.as_ref().get_or_call(&shared, 3, fx.callback()?)?;
        assert!(queued.is_none());
        for _ in 0..10 {
            assert_eq!(wait_for(&reserve, 2)?.len(), 2);
        }
        fx.tally.failing.set(0);
        assert!(eventually(|| fx.tally.called.get() == 1));
        drop(waiter);
        assert_eq!(wait_for(&reserve, 18)?.len(), 18);
        assert_eq!(wait_for(&reserve, 19).err(), Some(EINVAL));
        assert_eq!(reserve.stats().allocated, 2);
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn a_reserve_serves_its_own_waiters_in_order_whoever_else_waits() -> Result {
        let fx = Slow::new(limits(1, 1, 1))?;
        let shared = fx.free_list(Class(0), 1)?;
        let (stuck, ours) = (fx.reserve(&shared, 1)?, fx.reserve(&shared, 2)?);
        let (_shared, _stuck) = (shared.get()?, stuck.get()?);
        let mut own = ours.get_many(2)?;
        let [first, big, cancelled, little] = core::array::from_fn(|_| fx.waiter());
        let (first, big, cancelled, little) = (first?, big?, cancelled?, little?);
        for (waiter, list, count) in [
            (&first, &stuck, 1),
            (&big, &ours, 2),
            (&cancelled, &ours, 3),
            (&little, &ours, 1),
        ] {
            let queued = waiter.as_ref().get_or_call(list, count, fx.callback()?);
            assert!(queued?.is_none());
        }

        drop(own.next());
        assert_eq!(ours.get().err(), Some(EAGAIN));
        assert!(big.take_result().is_none() && little.take_result().is_none());
        drop(own.next());
        assert_eq!(big.take_result().ok_or(ENOENT)??.len(), 2);
        assert!(little.take_result().is_none());
        assert!(cancelled.cancel());
        let last = little.take_result().ok_or(ENOENT)??;

        assert!(big
            .as_ref()
            .get_or_call(&ours, 2, fx.callback()?)?
            .is_none());
        ours.refuse();
        assert_eq!(big.take_result().ok_or(ENOENT)?.err(), Some(ENODEV));
        assert!(first.take_result().is_none());
        drop((first, last, _shared, _stuck));
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn reserves_come_and_go_and_refill_beside_a_full_pool() -> Result {
        let fx = Slow::new(limits(2, 2, 1))?;
        let shared = fx.free_list(Class(0), 2)?;
        let mut reserves = KVec::new();
        for round in 0..40 {
            reserves.push(fx.reserve(&shared, 1)?, GFP_KERNEL)?;
            if round % 3 == 2 {
                reserves.remove(round / 3)?.release();
            }
        }
        let all_shared = shared.get_many(2)?;
        for reserve in &reserves {
            reserve.get()?.discard();
        }
        for reserve in &reserves {
            assert_eq!(wait_for(reserve, 1)?.len(), 1);
            assert_eq!(reserve.stats().allocated, 1);
        }
        assert_eq!(fx.pool.stats().allocated, 2 + reserves.len());
        assert!(!fx.pool.try_close());
        drop(all_shared);
        assert!(fx.pool.try_close());
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn a_reserve_destroys_an_entry_before_it_replaces_it() -> Result {
        let fx = Slow::new(limits(1, 1, 1))?;
        let shared = fx.free_list(Class(0), 0)?;
        let (held, reserve) = (shared.get()?, fx.reserve(&shared, 2)?);
        // Discard each new entry at once, while the pool is still looking for more to do.
        in_parallel(2, move |_| {
            let mut discarded = 0;
            while discarded < 3000 {
                discarded += reserve.get().map(|entry| entry.discard()).map_or(0, |()| 1);
                kernel::task::might_sleep();
            }
            Ok(())
        })?;
        drop(held);
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn waiters_are_served_in_order() -> Result {
        let fx = Slow::new(limits(4, 4, 1))?;
        let free_list = fx.free_list(Class(0), 0)?;
        let mut all = free_list.get_many(4)?;
        let (big, little) = (fx.waiter()?, fx.waiter()?);
        for (waiter, count) in [(&big, 3), (&little, 1)] {
            let queued = waiter
                .as_ref()
                .get_or_call(&free_list, count, fx.callback()?);
            assert!(queued?.is_none());
        }
        let again = big.as_ref().get_or_call(&free_list, 1, fx.callback()?);
        assert_eq!(again.err(), Some(EBUSY));

        all.by_ref().take(2).for_each(drop);
        assert_eq!(free_list.get().err(), Some(EAGAIN));
        assert!(big.take_result().is_none() && little.take_result().is_none());
        drop(all.next());
        assert!(eventually(|| fx.tally.called.get() == 1));
        assert!(little.take_result().is_none());
        assert_eq!(big.take_result().ok_or(ENOENT)??.len(), 3);
        assert!(eventually(|| fx.tally.called.get() == 2));
        drop((little, all));
        assert_eq!(fx.pool.stats().out, 0);
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn a_wait_can_end_without_entries() -> Result {
        let fx = Slow::new(limits(2, 2, 1))?;
        let free_list = fx.free_list(Class(0), 0)?;
        let held = free_list.get()?;
        assert_eq!(
            free_list.get_wait(2, Some(1), || Ok(())).err(),
            Some(ETIMEDOUT)
        );

        let waiter = fx.waiter()?;
        waiter.as_ref().get_or_call(&free_list, 2, fx.callback()?)?;
        assert!(waiter.cancel());
        drop(free_list.get()?);

        let sleeper = |tally: Arc<Tally>| {
            let free_list = free_list.clone();
            let check = move || (tally.failing.get() == 0).then_some(()).ok_or(EPIPE);
            spawn(move || free_list.get_wait(2, None, &check).map(drop))
        };
        let thread = sleeper(fx.tally.clone())?;
        assert!(eventually(|| free_list.stats().misses == 3));
        fx.tally.failing.set(1);
        fx.pool.wake_waiters();
        assert_eq!(thread.take()?, Err(EPIPE));

        fx.tally.failing.set(0);
        let thread = sleeper(fx.tally.clone())?;
        waiter.as_ref().get_or_call(&free_list, 2, fx.callback()?)?;
        assert!(eventually(|| free_list.stats().misses == 5));
        fx.pool.stop();
        assert_eq!(thread.take()?, Err(ENODEV));
        assert_eq!(fx.tally.called.get(), 1);
        assert_eq!(waiter.take_result().ok_or(ENOENT)?.err(), Some(ENODEV));
        drop(held);
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn no_entry_hides_on_another_cpu() -> Result {
        let fx = Slow::new(limits(64, 64, 1))?;
        let free_list = fx.free_list(Class(0), 0)?;
        // Four threads hold at most 64, so no get may fail.
        let shared = free_list.clone();
        in_parallel(4, move |_| {
            for _ in 0..2000 {
                let held: [_; 16] = core::array::from_fn(|_| shared.get());
                held.into_iter().try_for_each(|held| held.map(drop))?;
                kernel::task::might_sleep();
            }
            Ok(())
        })?;
        assert_eq!(exhaust(&free_list)?.len(), 64);
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn classes_survive_a_race() -> Result {
        let fx = Slow::new(limits(0, 10, 2))?;
        let (small, large) = (fx.free_list(Class(0), 0)?, fx.free_list(Class(1), 2)?);
        let reserve = fx.reserve(&large, 2)?;
        race([small, large.clone(), reserve.clone()], &fx.tally)?;
        race([fx.reserve(&large, 1)?, large, reserve], &fx.tally)?;
        assert!(fx.pool.try_close());
        assert!(fx.ends_clean());
        Ok(())
    }

    #[test]
    fn keys_survive_a_race() -> Result {
        let fx = Quick::new(limits(2, 10, 2))?;
        fx.free_list(Key(0), 0)?;
        race(
            [fx.free_list(Key(1), 0)?, fx.free_list(Key(2), 0)?],
            &fx.tally,
        )?;
        assert!(fx.pool.try_close());
        assert!(fx.ends_clean());
        Ok(())
    }
}
