// SPDX-License-Identifier: GPL-2.0

//! Seeded random trees, checked against a model of the teardown order.

use crate::{
    object::{Handle, Resource},
    probe::{Probe, Record},
    rig::*,
};
use kernel::sync::{new_mutex, Mutex};

/// Appends, in the order of their teardown, `top` and its subtree: dependents come first, newest
/// first. `dependencies[n]` lists what object `n` is a child of, or uses.
fn model_order(dependencies: &[[usize; 2]], top: usize, order: &mut KVec<usize>) -> Result {
    if !order.contains(&top) {
        for dependent in (top + 1..dependencies.len())
            .rev()
            .filter(|&n| dependencies[n].contains(&top))
        {
            model_order(dependencies, dependent, order)?;
        }
        order.push(top, GFP_KERNEL)?;
    }
    Ok(())
}

fn one_teardown_follows_the_model(seed: u64) -> Result<bool> {
    let mut random = Random(seed);
    let (mut probes, mut dependencies) = (KVec::new(), KVec::new());
    probes.push(Probe::root()?, GFP_KERNEL)?;
    dependencies.push([usize::MAX; 2], GFP_KERNEL)?;
    while probes.len() < 40 {
        let picks = [random.below(probes.len()), random.below(probes.len())];
        match Probe::under(&picks.map(|pick| &probes[pick])) {
            Err(error) if error == EMLINK => continue,
            probe => probes.push(probe?, GFP_KERNEL)?,
        }
        dependencies.push(picks, GFP_KERNEL)?;
    }
    let top = random.below(6);
    let mut order = KVec::new();
    model_order(&dependencies, top, &mut order)?;
    probes[top].node().destroy();

    let times = |step: fn(&Record) -> &Counter| {
        let probes = &probes;
        order.iter().map(move |&n| step(&probes[n].record).get())
    };
    let last_refusal = times(|record| &record.refused).max();
    let stops_then_releases = Iterator::chain(times(|r| &r.stopped), times(|r| &r.released));
    let as_modelled = Iterator::chain(last_refusal.into_iter(), stops_then_releases).is_sorted()
        && (0..probes.len()).all(|n| {
            let goes = order.contains(&n);
            probes[n].record.is_released() == goes && probes[n].node().is_live() != goes
        });
    probes[0].node().destroy();
    Ok(as_modelled)
}

const THREADS: usize = 4;
const SLOTS: usize = 24;
/// The first slots hold what stands for devices: the others use one, and it is unplugged.
const DEVICES: usize = 2;

#[pin_data]
struct Arena {
    root: Handle<Probe>,
    #[pin]
    slots: Mutex<[Option<Handle<Probe>>; SLOTS]>,
    records: Mailbox<Arc<Record>>,
    /// Synchronous destroys that returned before the release.
    early: Counter,
    unplugs: Counter,
}

impl Arena {
    fn get(&self, slot: usize) -> Option<Handle<Probe>> {
        self.slots.lock()[slot].clone()
    }

    fn create(&self, slot: usize, dependencies: &[&Handle<Probe>]) {
        let made = Probe::create(dependencies, |probe| {
            self.records.post(probe.record.clone());
            probe.listen()
        });
        let _old = core::mem::replace(&mut self.slots.lock()[slot], made.ok());
    }

    fn destroy(&self, probe: &Probe) {
        probe.node().destroy();
        if probe.record.told.get() == 0 {
            self.early.bump();
        }
    }

    fn act(&self, random: &mut Random) {
        let (device_slot, slot) = (
            random.below(DEVICES),
            DEVICES + random.below(SLOTS - DEVICES),
        );
        let Some(device) = self
            .get(device_slot)
            .filter(|device| device.node().is_live())
        else {
            return self.create(device_slot, &[&self.root]);
        };
        let picked = self.get(DEVICES + random.below(SLOTS - DEVICES));
        match (random.below(24), picked) {
            (0, _) => {
                self.destroy(&device);
                self.unplugs.bump();
            }
            (1..=2, Some(probe)) => self.destroy(&probe),
            (3, Some(probe)) => probe.node().destroy_async(),
            (4, Some(probe)) => drop(probe.node().try_destroy()),
            (5, Some(probe)) => probe.node().stop(),
            (6..=7, _) => drop(self.slots.lock()[slot].take()),
            (8..=10, Some(probe)) => {
                let _guard = probe.node().enter();
                sleep_ms(1);
            }
            (_, Some(probe)) if probe.node().is_live() => self.create(slot, &[&probe, &device]),
            _ => self.create(slot, &[&self.root, &device]),
        }
    }
}

#[kunit_tests(ibal_tree_random)]
mod tests {
    use super::*;

    #[test]
    fn teardown_has_the_order_of_the_model() -> Result {
        let _one_thread = Timeout::Stall.shorten(NEVER_MS);
        for seed in 1..=20 {
            assert!(one_teardown_follows_the_model(seed)?);
        }
        Ok(())
    }

    #[test]
    fn racing_creates_destroys_and_unplugs_keep_the_order() -> Result {
        let arena = try_pin_init!(Arena {
            root: Probe::root()?,
            slots <- new_mutex!([const { None }; SLOTS]),
            records: Mailbox::new()?,
            early: Counter::new(),
            unplugs: Counter::new(),
        });
        let arena = Arc::pin_init(arena, GFP_KERNEL)?;
        let shared = arena.clone();
        in_parallel(THREADS, move |thread| {
            let mut random = Random(100 + thread as u64);
            (0..500).for_each(|_| shared.act(&mut random));
            Ok(())
        })?;
        arena.root.node().destroy();
        arena.slots.lock().fill(None);

        assert!(arena.records.count() > 500 && arena.unplugs.get() > 20);
        assert_eq!(arena.early.get(), 0);
        while let Some(record) = arena.records.try_take() {
            assert!(eventually(|| record.freed.get() != 0));
            assert!(record.is_orderly() && record.told.get() != 0);
        }
        Ok(())
    }
}
