// SPDX-License-Identifier: GPL-2.0

//! When a pool's flush returns, on a copy of the private code that decides it.

#[path = "../../../rust/mr/fmr/pool/batches.rs"]
mod source;

use crate::rig::*;
use source::FlushBatches;

/// Starts and ends invalidations in a random order, with a flush that starts to wait after each.
fn flushes_return_neither_early_nor_never(seed: u64) -> Result<bool> {
    let mut random = Random(seed);
    let mut batches = FlushBatches::default();
    // Each invalidation's batch, and what the first flush after it waits for.
    let mut in_flight = KVec::new();
    let mut last_end = 0;
    for step in 0.. {
        if step < 8 && (in_flight.is_empty() || random.below(2) == 0) {
            let batch = batches.begin_flush();
            in_flight.push((batch, batches.end()), GFP_KERNEL)?;
        } else if in_flight.is_empty() {
            break;
        } else {
            let (batch, end) = in_flight.remove(random.below(in_flight.len()))?;
            if batches.oldest >= end {
                return Ok(false);
            }
            batches.leave(batch);
        }
        last_end = last_end.max(batches.end());
    }
    Ok(batches.is_idle() && batches.oldest >= last_end)
}

#[kunit_tests(ibal_fmr_rust_flush_batches)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_returns_whatever_the_order_of_completions() -> Result {
        for seed in 0..200 {
            assert!(flushes_return_neither_early_nor_never(seed)?);
        }
        Ok(())
    }
}
