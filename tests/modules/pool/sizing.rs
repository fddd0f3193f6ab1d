// SPDX-License-Identifier: GPL-2.0

//! Limits, growth, shrinking, and the end of a pool.

use crate::{
    fixture::{exhaust, limits, wait_for, Label::*, Quick, Slow},
    pool::Limits,
    rig::eventually,
    sys::shrinker::Shrink,
};
use kernel::prelude::*;

#[kunit_tests(ibal_pool_sizing)]
mod tests {
    use super::*;

    #[test]
    fn bad_limits_are_refused() -> Result {
        for (min, max, grow) in [(2, 1, 1), (0, 0, 1), (1, 1, 0), (0, usize::MAX, 1)] {
            assert_eq!(Slow::new(limits(min, max, grow)).err(), Some(EINVAL));
        }
        let huge = Limits {
            extra_bytes: 1 << 20,
            ..limits(1 << 24, 1 << 24, 1)
        };
        assert_eq!(Slow::new(huge).err(), Some(ENOMEM));

        let rig = Slow::new(limits(0, 8, 1))?;
        let shelf = rig.shelf(Class(0), 5)?;
        assert_eq!(rig.shelf(Class(1), 4).err(), Some(EINVAL));
        assert_eq!(shelf.get_many(0).err(), Some(EINVAL));
        assert_eq!(shelf.get_many(9).err(), Some(EINVAL));
        assert_eq!(wait_for(&shelf, usize::MAX).err(), Some(EINVAL));
        assert!(rig.ends_clean());
        Ok(())
    }

    #[test]
    fn grows_in_steps_up_to_max() -> Result {
        let rig = Slow::new(limits(3, 12, 4))?;
        let shelf = rig.shelf(Class(0), 0)?;
        assert_eq!(rig.tally.made.get(), 3);
        let mut held = KVec::new();
        held.push(shelf.get_many(3)?, GFP_KERNEL)?;
        for (count, total) in [(4, 7), (4, 11), (1, 12)] {
            assert_eq!(shelf.get().err(), Some(EAGAIN));
            assert!(eventually(|| rig.pool.stats().allocated == total));
            held.push(shelf.get_many(count)?, GFP_KERNEL)?;
        }
        assert_eq!(shelf.get().err(), Some(EAGAIN));
        let stats = rig.pool.stats();
        assert_eq!((stats.out, stats.gets, stats.misses), (12, 12, 4));
        drop(held);
        assert_eq!(rig.pool.stats().out, 0);
        assert_eq!(rig.tally.made.get(), 12);
        assert!(rig.ends_clean());
        Ok(())
    }

    #[test]
    fn a_get_grows_the_pool_with_interrupts_off() -> Result {
        let rig = Quick::new(limits(0, 4, 1))?;
        let shelf = rig.shelf(Key(0), 0)?;
        let interrupts_off = kernel::interrupt::local_interrupt_disable();
        let got = shelf.get().map(drop);
        drop(interrupts_off);
        assert_eq!(got, Ok(()));
        assert!(rig.ends_clean());
        Ok(())
    }

    #[test]
    fn a_failed_fill_leaves_nothing() -> Result {
        let rig = Slow::new(limits(0, 8, 1))?;
        rig.tally.failing.set(1);
        assert_eq!(rig.shelf(Class(0), 8).err(), Some(ENOMEM));
        rig.tally.failing.set(0);
        assert_eq!(rig.shelf(Class(0), 8)?.stats().allocated, 8);
        assert!(rig.ends_clean());
        Ok(())
    }

    #[test]
    fn the_shrinker_spares_min_and_what_is_out() -> Result {
        let rig = Slow::new(limits(10, 100, 1))?;
        let shelf = rig.shelf(Class(0), 0)?;
        let mut all = wait_for(&shelf, 100)?;
        assert_eq!(rig.pool.count(), 0);
        all.by_ref().take(70).for_each(drop);
        assert_eq!(rig.pool.scan(1000), 70);
        assert!(eventually(|| rig.tally.freed.get() == 70));
        drop(all);
        assert_eq!(rig.pool.scan(1000), 20);
        assert!(eventually(|| rig.tally.freed.get() == 90));
        assert_eq!(rig.pool.count(), 0);
        assert_eq!(shelf.get_many(10)?.len(), 10);
        assert!(rig.ends_clean());
        Ok(())
    }

    #[test]
    fn unused_entries_go_by_themselves() -> Result {
        let rig = Slow::new(Limits {
            idle_msecs: 20,
            ..limits(0, 64, 1)
        })?;
        let shelf = rig.shelf(Class(0), 4)?;
        drop(wait_for(&shelf, 64)?);
        assert!(eventually(|| rig.pool.stats().allocated == 4));
        assert!(rig.ends_clean());
        Ok(())
    }

    #[test]
    fn a_discarded_entry_is_replaced() -> Result {
        let rig = Slow::new(limits(2, 2, 1))?;
        let shelf = rig.shelf(Class(0), 0)?;
        shelf.get()?.discard();
        rig.pool.reap();
        assert_eq!(rig.tally.retired.get(), 1);
        assert!(wait_for(&shelf, 2)?.all(|held| held.item().retired.get() == 0));
        assert_eq!((rig.tally.made.get(), rig.pool.stats().discards), (3, 1));
        assert!(rig.ends_clean());
        Ok(())
    }

    #[test]
    fn closing_waits_for_what_is_out() -> Result {
        let rig = Slow::new(limits(8, 8, 1))?;
        let shelf = rig.shelf(Class(0), 0)?;
        let held = shelf.get()?;
        assert!(!rig.pool.try_close() && !shelf.try_close());
        let second = shelf.get()?;
        assert!(!rig.pool.abandon());
        assert_eq!(shelf.get().err(), Some(ENODEV));
        drop(second);
        assert_eq!(rig.tally.drained.get(), 0);
        drop(held);
        assert_eq!(rig.tally.drained.get(), 1);
        assert!(rig.pool.try_close());
        assert!(rig.ends_clean());
        Ok(())
    }

    #[test]
    fn entries_outlive_their_pool() -> Result {
        let rig = Slow::new(limits(8, 8, 1))?;
        let tally = rig.tally.clone();
        let shelf = rig.shelf(Class(0), 0)?;
        let (put, discarded) = (shelf.get()?, shelf.get()?);
        let mut visited = 0;
        rig.pool.for_each(|item, _| {
            visited += usize::from(item.holders.bump() == 1);
        });
        assert_eq!(visited, 8);
        drop((shelf, rig));
        assert_eq!((tally.retired.get(), tally.freed.get()), (8, 6));
        assert_eq!(put.item().retired.get(), 1);

        let interrupts_off = kernel::interrupt::local_interrupt_disable();
        drop(put);
        discarded.discard();
        drop(interrupts_off);
        assert_eq!((tally.freed.get(), tally.faults.get()), (8, 0));
        Ok(())
    }

    #[test]
    fn holds_a_hundred_thousand() -> Result {
        let rig = Slow::new(limits(100_000, 100_000, 1))?;
        let shelf = rig.shelf(Class(0), 0)?;
        assert_eq!(exhaust(&shelf)?.len(), 100_000);
        assert_eq!(shelf.get_many(100_000)?.len(), 100_000);
        assert!(rig.ends_clean());
        Ok(())
    }
}
