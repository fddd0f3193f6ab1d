// SPDX-License-Identifier: GPL-2.0

//! Stopping the queues whose work requests may name some memory, so that it can be released.
//!
//! Every forced teardown of memory calls [`stop_queues`], with a scan that reports those queues.
//! Each kind of memory records them where its I/O path writes anyway, since a shared list would
//! cost every I/O a lock: an MR has the ID of the queue that it is bound to, a region counts its
//! transfers for each queue, and a MAD element notes that a ULP has its SGE.

use crate::{
    object::Node,
    sys::{timeout::TIMEOUTS, watchdog::watch_progress},
};
use kernel::sync::Arc;

/// How many queues one scan finds. They are kept on the stack, since a teardown must not allocate.
const BATCH: usize = 16;

/// Calls its argument with each queue, in any order and any number of times. It may sleep, but must
/// not wait for a ULP.
pub(crate) type QueueScan<'a> = &'a (dyn Fn(&mut dyn FnMut(Arc<Node>)) + Sync);

/// Returns once all the queues of `scan` have stopped. Sleeps.
///
/// A stop may sleep in a ULP's callback. The other queues are then stopped in the background, and
/// `stalled` is called on another thread.
pub(crate) fn stop_queues(scan: QueueScan<'_>, stalled: impl Fn() + Sync) {
    let stop_others = || {
        scan(&mut |queue| queue.stop_async());
        stalled();
    };
    loop {
        let mut batch = [const { None::<Arc<Node>> }; BATCH];
        scan(&mut |queue| {
            let fits =
                |place: &&mut Option<_>| place.as_ref().is_none_or(|it| Arc::ptr_eq(it, &queue));
            if let Some(place) = batch.iter_mut().find(fits).filter(|_| !queue.has_stopped()) {
                *place = Some(queue);
            }
        });
        // A stop runs a ULP's callbacks, so it must not come under the locks of the scan.
        watch_progress(TIMEOUTS.stall.msecs(), &stop_others, |progress| {
            for queue in batch.iter().flatten() {
                queue.stop();
                progress.step();
            }
        });
        if batch.iter().any(Option::is_none) {
            return;
        }
    }
}
