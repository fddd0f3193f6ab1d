// SPDX-License-Identifier: GPL-2.0

//! The `ib_mr_pool` calls on the pool engine.
//!
//! Their callers hold bare MRs and lend us nothing, so a pool hangs from the root of the tree,
//! where no device removal reaches it, and only its caller ends it. The core deregisters whatever
//! is on a QP's lists, so those stay empty: a list's address leads to its pools, and a mark in an
//! MR to its entry. MRs that no pool knows are the core's, and go through the core's calls.
//!
//! A list that is freed without its destroy leaves its pools under the address. They are hidden
//! from a list of another PD, and are never ended for it: their own PD may be gone.

use super::reg::dereg_or_leak;
use crate::{
    object::{Kind, Node, NodeBuilder, Owner, Resource},
    pool::{EntryGuard, FreeList, Pool, PoolLimits, PoolOps},
    sys::{
        address_map::{synchronize_expedited, AddressMap},
        atomic_ptr::AtomicPtr,
        log::log_err,
        module::ModulePin,
        read_once::ReadOnce,
    },
    verbs::{
        self, kinds,
        mr::{ListOwner, MrInitAttr, MrList, RawMr, RawPd},
    },
};
use core::ptr::{null_mut, NonNull};
use kernel::{
    alloc::Flags,
    fmt,
    prelude::*,
    rbtree::RBTree,
    sync::{rcu, Arc},
};

/// Some providers take more pages than they admit to, and warn only where their allocator gives up.
const TOLERATED_PAGES: u32 = 1 << 16;

/// Each `init` on a list adds a pool under its address. Lookups are under RCU.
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

/// Set in the `holder` of an MR that is out, once its pool has been destroyed.
const ORPHANED: usize = 1;

/// # Invariants
///
/// `holder` is null while the MR is idle. Otherwise it is from [`EntryGuard::into_raw`], but for
/// `ORPHANED`, and owns the entry.
struct BareMr {
    raw: RawMr,
    holder: AtomicPtr,
}

/// An entry of a pool that is not released.
struct EntryPtr(NonNull<BareMr>);

// SAFETY: It stands for a shared reference to a `BareMr`, which is `Sync`.
unsafe impl Send for EntryPtr {}
// SAFETY: It gives only shared access to a `BareMr`, which is `Sync`.
unsafe impl Sync for EntryPtr {}

/// # Invariants
///
/// `pd` is valid until the pool is released.
struct BareStock {
    pd: RawPd,
    /// The MRs that were out when the pool was released.
    orphans: Arc<ReadOnce<usize>>,
}

impl PoolOps for BareStock {
    type Item = BareMr;
    type Private = ();
    type Class = MrInitAttr;

    fn alloc(&self, recipe: &MrInitAttr, _flags: Flags) -> impl PinInit<BareMr, Error> {
        // The MR is made only once its entry's memory is there, as nothing else would free it.
        try_init!(BareMr {
            holder: AtomicPtr::new(null_mut()),
            // SAFETY: By the invariant; and the caller of `init` vouches for MRs that stay out.
            raw: unsafe { self.pd.allocate(*recipe) }?,
        })
    }

    fn destroy(&self, mr: &BareMr, _recipe: &MrInitAttr) {
        // No get can run any more, but a put can.
        let held = mr.holder.read();
        let orphaned = held.map_addr(|address| address | ORPHANED);
        if !held.is_null() && mr.holder.cmpxchg(held, orphaned).is_some() {
            return self.orphans.set(self.orphans.get() + 1);
        }
        // SAFETY: The MR was given back, which no work request of its holder outlasts.
        // It is not used again. Its memory is the ULP's, so there is none to leak.
        let _ = unsafe { dereg_or_leak(&mr.raw, || false) };
    }
}

struct DropInPool {
    free_list: Arc<FreeList<BareStock>>,
    owner: ListOwner,
    /// By the address of the MR.
    entries: RBTree<usize, EntryPtr>,
    orphans: Arc<ReadOnce<usize>>,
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
        self.free_list.pool().release();
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (device, qpn) = self.numbers;
        f.write_fmt(fmt!(
            " ibdev={} qpn={} {}",
            device,
            qpn,
            *self.free_list.class()
        ))
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.free_list.pool().stats().report(report);
    }
}

/// Adds `count` MRs to `list`. A failure destroys those that it had before, too. Sleeps.
///
/// # Safety
///
/// The QP's PD outlives the MRs.
pub(crate) unsafe fn init(list: MrList, count: usize, recipe: MrInitAttr) -> Result {
    if count == 0 {
        return Ok(());
    }
    disown_forgotten_pools(list, recipe);
    // SAFETY: By this function's contract.
    unsafe { add_pool(list, count, recipe) }.inspect_err(|_| destroy(list))
}

/// Looks for the pools of an earlier list at the same address.
fn disown_forgotten_pools(list: MrList, recipe: MrInitAttr) {
    let owner = list.owner();
    let of_another_pd = |pool: &DropInPool| owner.shares_only_address(pool.owner).then_some(());
    let mut found = find(list, &rcu::read_lock(), of_another_pd).is_some();
    // A list may outlast its QP and get more MRs through the next, unless it is a part of the QP.
    let of_another_qp = |pool: &DropInPool| {
        pool.owner == owner
            && pool.numbers != list.numbers()
            && (list.is_in_qp() || *pool.free_list.class() != recipe)
    };
    while end_pool(list, of_another_qp).is_some() {
        found = true;
    }
    if found {
        log_err!(
            EEXIST,
            "an earlier list at this address was freed without ib_mr_pool_destroy()"
        );
    }
}

/// # Safety
///
/// The QP's PD outlives the MRs.
unsafe fn add_pool(list: MrList, count: usize, recipe: MrInitAttr) -> Result {
    let pd = list.pd().ok_or(EINVAL)?;
    // SAFETY: The QP holds its PD.
    let owner = Owner::new(unsafe { pd.creator() }.unwrap_or(c"unknown"), None)?;
    // SAFETY: As above.
    let limit = unsafe { pd.max_pages() }.max(TOLERATED_PAGES);
    if recipe.entries > limit {
        return Err(log_err!(
            EINVAL,
            "an MR cannot have {} pages",
            recipe.entries
        ));
    }
    let root = verbs::root().ok_or(ENODEV)?;
    let limits = PoolLimits {
        min: count,
        max: count,
        grow: 1,
        extra_bytes: RawMr::bytes(recipe.all_entries()),
        idle_msecs: 0,
        // ULPs have a queue for each CPU, and a pool for each queue.
        per_cpu: false,
    };
    let orphans = Arc::new(ReadOnce::new(0), GFP_KERNEL)?;
    // INVARIANT: By this function's contract.
    let pool = Pool::new(
        BareStock {
            pd,
            orphans: orphans.clone(),
        },
        limits,
    )?;
    let added = pool.add_free_list(recipe, 0, None).and_then(|free_list| {
        let entries = index(&pool)?;
        let init = |node| {
            Ok(DropInPool {
                free_list,
                owner: list.owner(),
                entries,
                orphans,
                node,
                numbers: list.numbers(),
                _pin: ModulePin::new(),
            })
        };
        NodeBuilder::under(&root)
            .owned_by(owner)
            .create(init, |_| Ok(()))
    });
    let added = added.inspect_err(|_| pool.release())?;
    added.node.keep();
    POOLS
        .insert(list.address(), added.arc().clone())
        .inspect_err(|_| added.node.destroy())
}

/// The pool's size is fixed, so the result holds until its release.
fn index(pool: &Pool<BareStock>) -> Result<RBTree<usize, EntryPtr>> {
    let (mut entries, mut outcome) = (RBTree::new(), Ok(()));
    pool.for_each(|mr, _| {
        let (address, entry) = (mr.raw.as_raw().addr(), EntryPtr(mr.into()));
        outcome = outcome.and_then(|()| {
            entries
                .try_create_and_insert(address, entry, GFP_KERNEL)
                .map(drop)
        });
    });
    outcome.map(|()| entries)
}

/// Takes an MR, or gives `None` if all are out. Any context.
#[inline]
pub(crate) fn get(list: MrList) -> Option<RawMr> {
    let owner = list.owner();
    let taken = find(list, &rcu::read_lock(), |pool| {
        let held = (pool.owner == owner).then(|| pool.free_list.get().ok())??;
        let mr = held.item().raw.alias();
        let entry = held.into_raw();
        // SAFETY: The pointer leads to the item, and keeps it.
        // INVARIANT: `holder` takes the entry over.
        unsafe { entry.cast::<BareMr>().as_ref() }
            .holder
            .set(entry.as_ptr());
        // SAFETY: An entry's MR is valid and on no list, and we hold the entry.
        unsafe { mr.set_mark(Some(entry)) };
        Some(mr)
    });
    taken.or_else(|| list.get())
}

/// The first answer that `ask` gives for a pool under the address of `list`, or under another.
#[inline]
fn find<R>(
    list: MrList,
    _rcu: &rcu::Guard,
    ask: impl FnMut(&DropInPool) -> Option<R>,
) -> Option<R> {
    // SAFETY: A pool that is removed is kept for a grace period.
    unsafe { POOLS.find_map(list.address(), ask) }
}

/// Gives an MR back. Any context.
///
/// # Safety
///
/// `mr` is valid, any mark in it is from [`get`], and nobody else uses it.
#[inline]
pub(crate) unsafe fn put(list: MrList, mr: RawMr) {
    // SAFETY: By this function's contract.
    match unsafe { mr.mark::<BareMr>() } {
        // SAFETY: An entry lasts as long as its MR is valid and marked.
        Some(entry) => unsafe { put_entry(list, mr, entry) },
        // SAFETY: The MR is the caller's to give up.
        None => unsafe { put_unmarked(list, mr) },
    }
}

/// The MR is the core's, or its holder has used the list link that had the mark.
///
/// # Safety
///
/// `mr` is valid, on no list, and given up.
#[cold]
unsafe fn put_unmarked(list: MrList, mr: RawMr) {
    let (owner, rcu) = (list.owner(), rcu::read_lock());
    let entry = find(list, &rcu, |pool| {
        let entry = pool.entries.get(&mr.as_raw().addr())?;
        (pool.owner == owner).then_some(entry.0)
    });
    match entry {
        // SAFETY: The pool is not released within the RCU read section.
        Some(entry) => unsafe { put_entry(list, mr, entry) },
        // SAFETY: The MR is the caller's to give up.
        None => unsafe { list.put(mr) },
    }
}

/// # Safety
///
/// `entry` is that of `mr`, and is valid until it is put. `mr` is on no list, and is given up.
#[inline]
unsafe fn put_entry(list: MrList, mr: RawMr, entry: NonNull<BareMr>) {
    // SAFETY: The entry is valid until it is put, which comes after this.
    let holder = &unsafe { entry.as_ref() }.holder;
    let Some(held) = NonNull::new(holder.read().map_addr(|address| address & !ORPHANED)) else {
        return put_twice();
    };
    // A destroy may orphan the MR at any moment, and deregisters it once it is idle.
    let idle = holder.cmpxchg(held.as_ptr(), null_mut()).is_some();
    if !idle && holder.xchg(null_mut()).is_null() {
        return put_twice();
    }
    // SAFETY: By the invariant, and we have taken the pointer out of `holder`.
    drop(unsafe { EntryGuard::<BareStock>::from_raw(held) });
    if !idle {
        // SAFETY: No pool has the MR any more, and the core's link replaces the mark.
        unsafe { list.put(mr) };
    }
}

#[cold]
fn put_twice() {
    log_err!(EINVAL, "ib_mr_pool_put() of an MR that is not out");
}

/// Deregisters the MRs of `list` that are not out, and leaves the others to the core. Sleeps.
pub(crate) fn destroy(list: MrList) {
    let owner = list.owner();
    while let Some(orphans) = end_pool(list, |pool| pool.owner == owner) {
        list.count_as_taken(orphans);
    }
    list.destroy();
}

/// Ends a pool under the address of `list` that is `wanted`, and returns its MRs that are out.
fn end_pool(list: MrList, wanted: impl Fn(&DropInPool) -> bool) -> Option<usize> {
    let rcu = rcu::read_lock();
    // SAFETY: This is an RCU read section, and the pool is kept for a grace period.
    let pool = unsafe { POOLS.remove_if(list.address(), wanted) }?;
    drop(rcu);
    // A ULP has a pool or two for each queue, and ends them one by one.
    synchronize_expedited();
    pool.node.destroy();
    Some(pool.orphans.get())
}
