// SPDX-License-Identifier: GPL-2.0

//! Delayed work on ibal's own threads, and slots on workqueues.

use crate::{
    rig::*,
    sys::work::{ClientThreads, DelayedWork, Workqueue},
};

/// Each run lasts until it is let go.
#[derive(Default)]
struct Runs {
    begun: Counter,
    let_go: Counter,
    ended: Counter,
}

impl Runs {
    fn run(&self) {
        let turn = self.begun.bump();
        eventually(|| self.let_go.get() >= turn);
        self.ended.bump();
    }
}

fn started(work: Result<DelayedWork>) -> Result<(DelayedWork, Arc<Runs>)> {
    let (work, runs) = (work?, Arc::new(Runs::default(), GFP_KERNEL)?);
    work.start(&runs, |runs| runs.run())?;
    Ok((work, runs))
}

#[kunit_tests(ibal_jobs)]
mod tests {
    use super::*;

    #[test]
    fn a_job_runs_again_only_after_its_run() -> Result {
        let (work, runs) = started(DelayedWork::new(Workqueue::Callbacks))?;
        work.schedule_in(NEVER_MS);
        work.schedule();
        assert!(eventually(|| runs.begun.get() == 1));
        work.schedule();
        // Work items start in order, so a second run would have begun by the end of this one.
        let (later, later_runs) = started(DelayedWork::new(Workqueue::Callbacks))?;
        later_runs.let_go.set(1);
        later.schedule_in(1);
        assert!(eventually(|| later_runs.ended.get() == 1));
        assert_eq!(runs.begun.get(), 1);
        runs.let_go.set(2);
        assert!(eventually(|| runs.ended.get() == 2));
        work.stop();
        later.stop();
        Ok(())
    }

    #[test]
    fn a_stop_waits_for_all_parallel_runs() -> Result {
        let (work, runs) = started(DelayedWork::parallel(ClientThreads::shared().callbacks()))?;
        for count in 1..=3 {
            work.schedule();
            assert!(eventually(|| runs.begun.get() == count));
        }
        let seen = runs.clone();
        let stopped = spawn(move || {
            work.stop();
            work.schedule();
            seen.ended.get()
        })?;
        for count in 1..=3 {
            runs.let_go.set(count);
            assert!(eventually(|| runs.ended.get() == count));
        }
        assert_eq!((stopped.take()?, runs.begun.get()), (3, 3));
        Ok(())
    }

    #[test]
    fn no_workqueue_has_more_slots_than_it_can_run() -> Result {
        let (threads, mut slots) = (ClientThreads::shared(), KVec::new());
        for _ in 0..=kernel::bindings::wq_consts_WQ_MAX_ACTIVE {
            slots.push(threads.completions().reserve()?, GFP_KERNEL)?;
        }
        let first = slots[0].workqueue();
        assert!(slots.iter().any(|slot| slot.workqueue() != first));
        slots.clear();
        assert_eq!(threads.completions().reserve()?.workqueue(), first);
        Ok(())
    }
}
