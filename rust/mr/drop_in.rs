// SPDX-License-Identifier: GPL-2.0

//! The `ib_mr_pool` calls on the pool engine.
//!
//! Their callers hold bare MRs and lend us nothing, so a pool hangs from the root of the tree,
//! where no device removal reaches it, and only its caller ends it. The core deregisters whatever
//! is on a QP's lists, so those stay empty: a list's address leads to its pools, and a mark in an
//! MR to its entry. MRs without a mark are the core's, and go through the core's calls.

use crate::{
    object::{Kind, Node, Owner, Place, Resource},
    pool::{Held, Limits, Pool, Shelf, Stock},
    sys::{address_map::AddressMap, hint::Hint, log::explain, module::ModulePin},
    verbs::{
        self, kinds,
        mr::{BarePd, MrList, MrRecipe, RawMr},
    },
};
use kernel::{alloc::Flags, fmt, prelude::*, sync::Arc};

/// Some providers take more pages than they admit to, and warn only where their allocator gives up.
const TOLERATED_PAGES: u32 = 1 << 16;

/// Each `init` on a list adds a pool under its address.
static POOLS: AddressMap<DropInPool> = AddressMap::new();

/// Frees the table of pools when the module goes.
pub(crate) struct Table(());

impl Table {
    /// # Safety
    ///
    /// The result is dropped only when no ULP is loaded.
    pub(crate) unsafe fn new() -> Self {
        Self(())
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // SAFETY: No ULP is left to make a call.
        unsafe { POOLS.free() };
    }
}

const IDLE: u8 = 0;
const OUT: u8 = 1;
/// Out, and its pool has been destroyed.
const ORPHANED: u8 = 2;

/// # Invariants
///
/// Unless `state` is `IDLE`, the MR's mark is from [`Held::into_raw`], and owns the entry.
struct BareMr {
    raw: RawMr,
    state: Hint<u8>,
}

/// # Invariants
///
/// `pd` is valid until the pool is released.
struct BareStock {
    pd: BarePd,
}

impl Stock for BareStock {
    type Item = BareMr;
    type Private = ();
    type Label = MrRecipe;

    fn make(&self, recipe: &MrRecipe, _flags: Flags) -> impl PinInit<BareMr, Error> {
        // The MR is made only once its entry's memory is there, as nothing else would free it.
        try_init!(BareMr {
            state: Hint::new(IDLE),
            // SAFETY: By the invariant; and the caller of `init` vouches for MRs that stay out.
            raw: unsafe { self.pd.allocate(*recipe) }?,
        })
    }

    fn retire(&self, mr: &BareMr, _recipe: &MrRecipe) {
        if mr.state.get() != IDLE {
            return mr.state.set(ORPHANED);
        }
        // SAFETY: The MR was given back, which no work request of its holder outlasts.
        if let Err(error) = unsafe { mr.raw.destroy() } {
            explain(error, fmt!("an MR cannot be destroyed"));
        }
    }
}

struct DropInPool {
    shelf: Arc<Shelf<BareStock>>,
    node: Arc<Node>,
    /// The device's index and the QP's number.
    numbers: (u32, u32),
    /// The PD of a pool that its ULP forgot may be gone, so not even unloading may end it.
    _pin: ModulePin,
}

impl Resource for DropInPool {
    fn kind() -> Kind {
        kinds::MR_POOL
    }

    fn node(&self) -> &Arc<Node> {
        &self.node
    }

    fn release(&self) {
        self.shelf.pool().release();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (device, qpn) = self.numbers;
        f.write_fmt(fmt!(
            " ibdev={} qpn={} {}",
            device,
            qpn,
            *self.shelf.label()
        ))
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.shelf.pool().stats().report(report);
    }
}

/// Adds `count` MRs to `list`. A failure destroys those that it had before, too. Sleeps.
///
/// # Safety
///
/// As for [`destroy`]. The QP's PD outlives the MRs.
pub(crate) unsafe fn init(list: MrList, count: usize, recipe: MrRecipe) -> Result {
    if count == 0 {
        return Ok(());
    }
    // SAFETY: By this function's contract.
    unsafe { add_pool(list, count, recipe).inspect_err(|_| destroy(list)) }
}

/// # Safety
///
/// The QP's PD outlives the MRs.
unsafe fn add_pool(list: MrList, count: usize, recipe: MrRecipe) -> Result {
    let pd = list.pd().ok_or(EINVAL)?;
    // SAFETY: The QP holds its PD.
    let owner = Owner::new(unsafe { pd.creator() }.unwrap_or(c"unknown"), None)?;
    // SAFETY: As above.
    let limit = unsafe { pd.max_pages() }.max(TOLERATED_PAGES);
    if recipe.entries > limit {
        return Err(explain(
            EINVAL,
            fmt!("an MR cannot have {} pages", recipe.entries),
        ));
    }
    let root = verbs::root().ok_or(ENODEV)?;
    let limits = Limits {
        min: count,
        max: count,
        grow: 1,
        extra_bytes: RawMr::bytes(recipe.all_entries()),
        idle_msecs: 0,
        // ULPs have a queue for each CPU, and a pool for each queue.
        per_cpu: false,
    };
    // INVARIANT: By this function's contract.
    let pool = Pool::new(BareStock { pd }, limits)?;
    let added = pool.add_shelf(recipe, 0, None).and_then(|shelf| {
        let init = |node| {
            Ok(DropInPool {
                shelf,
                node,
                numbers: list.numbers(),
                _pin: ModulePin::new(),
            })
        };
        Place::under(&root).owned_by(owner).create(init, |_| Ok(()))
    });
    let added = added.inspect_err(|_| pool.release())?;
    added.node.keep();
    POOLS
        .insert(list.address(), added.arc().clone())
        .inspect_err(|_| added.node.destroy())
}

/// Takes an MR, or gives `None` if all are out. Any context.
///
/// # Safety
///
/// [`destroy`] does not run on `list` meanwhile.
#[inline]
pub(crate) unsafe fn get(list: MrList) -> Option<RawMr> {
    // SAFETY: Only `destroy` removes pools.
    let held = unsafe { POOLS.find_map(list.address(), |pool| pool.shelf.get().ok()) };
    let Some(held) = held else { return list.get() };
    let mr = held.item().raw.alias();
    held.item().state.set(OUT);
    // SAFETY: An entry's MR is valid and on no list, and we hold the entry.
    // INVARIANT: The mark takes the entry over.
    unsafe { mr.set_mark(Some(held.into_raw())) };
    Some(mr)
}

/// Gives an MR back. Any context.
///
/// # Safety
///
/// As for [`get`]. `mr` is valid, any mark in it is from [`get`], and nobody else uses it.
#[inline]
pub(crate) unsafe fn put(list: MrList, mr: RawMr) {
    // SAFETY: By this function's contract.
    let Some(item) = (unsafe { mr.mark::<BareMr>() }) else {
        // SAFETY: The MR is the caller's to give up.
        return unsafe { list.put(mr) };
    };
    // SAFETY: An entry lasts as long as its MR is valid and marked.
    let state = &unsafe { item.as_ref() }.state;
    match state.get() {
        OUT => {
            state.set(IDLE);
            // SAFETY: The mark owned the entry until the state became `IDLE`.
            drop(unsafe { Held::<BareStock>::from_raw(item.cast()) });
        }
        // SAFETY: The mark owns the entry, and the MR is the caller's to give up.
        ORPHANED => unsafe {
            mr.set_mark::<BareMr>(None);
            drop(Held::<BareStock>::from_raw(item.cast()));
            list.put(mr);
        },
        _ => put_twice(),
    }
}

#[cold]
fn put_twice() {
    explain(EINVAL, fmt!("ib_mr_pool_put() of an MR that is not out"));
}

/// Deregisters the MRs of `list` that are not out, and leaves the others to the core. Sleeps.
///
/// # Safety
///
/// No other call runs on `list` meanwhile.
pub(crate) unsafe fn destroy(list: MrList) {
    // SAFETY: By this function's contract.
    while let Some(pool) = unsafe { POOLS.remove(list.address()) } {
        pool.node.destroy();
        list.count_as_taken(pool.shelf.pool().stats().out);
    }
    list.destroy();
}
