// SPDX-License-Identifier: GPL-2.0

//! Stopping the queues whose work requests may name some memory, so that it can be released.
//!
//! Every forced teardown of memory calls [`stop_queues`], with a scan that reports those queues.
//! Each kind of memory records them where its I/O path writes anyway, since a shared list would
//! cost every I/O a lock: an MR has the ID of the queue that it is bound to, a region counts its
//! transfers for each queue, and a MAD element notes that a ULP has its SGE.

use crate::{
    object::Node,
    sys::{watch_progress, TIMEOUTS},
};
use kernel::sync::Arc;

/// The most queues that one scan collects. They are on the stack: a teardown must not allocate.
const BATCH: usize = 16;

/// Calls its argument with each queue, in any order, and perhaps more than once. It may sleep, but
/// must not wait for a ULP.
pub(crate) type QueueScan<'a> = &'a (dyn Fn(&mut dyn FnMut(Arc<Node>)) + Sync);

/// Returns once all the queues of `scan` have stopped. Sleeps.
///
/// If one stop stalls in a ULP's callback, the other queues are stopped in the background, and
/// `stalled` is called on another thread.
pub(crate) fn stop_queues(scan: QueueScan<'_>, stalled: impl Fn() + Sync) {
    let stop_others = || {
        scan(&mut |queue| queue.stop_async());
        stalled();
    };
    loop {
        let mut batch = [const { None::<Arc<Node>> }; BATCH];
        scan(&mut |queue| {
            // Its own slot if it was reported before, or else the first empty one.
            let fits =
                |slot: &&mut Option<_>| slot.as_ref().is_none_or(|it| Arc::ptr_eq(it, &queue));
            if let Some(slot) = batch.iter_mut().find(fits).filter(|_| !queue.has_stopped()) {
                *slot = Some(queue);
            }
        });
        // A stop runs a ULP's callbacks, so it must not be called under the scan's locks.
        watch_progress(TIMEOUTS.stall.msecs(), &stop_others, |touch| {
            for queue in batch.iter().flatten() {
                queue.stop();
                touch();
            }
        });
        // A full batch may have left some queues out.
        if batch.iter().any(Option::is_none) {
            return;
        }
    }
}
