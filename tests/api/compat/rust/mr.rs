// SPDX-License-Identifier: GPL-2.0

//! The pins for registered memory.

use crate::names::*;

implements! { Access => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
implements! { MapOptions => From<Access> }
constant! { Access::WriteFrom => Access }
constant! { Access::ReadInto => Access }
constant! { Access::PeerRead => Access }
constant! { Access::PeerWrite => Access }
constant! { Access::PeerReadWrite => Access }

implements! { Cache => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { Cache::builder => fn(&Domain) -> CacheBuilder<'_> }
function! { Cache::flush => fn(&Cache, CacheRange) -> Result<usize> }

implements! { for ['a] CacheBuilder<'a> => Sized + Send + Sync }
function! {
    for ['a] CacheBuilder::<'a>::max_entries => fn(CacheBuilder<'a>, u32) -> CacheBuilder<'a>
}
function! {
    for ['a] CacheBuilder::<'a>::max_bytes => fn(CacheBuilder<'a>, usize) -> CacheBuilder<'a>
}
function! {
    for ['a] CacheBuilder::<'a>::covering => fn(CacheBuilder<'a>, bool) -> CacheBuilder<'a>
}
function! {
    for ['a] CacheBuilder::<'a>::lazy_remote => fn(CacheBuilder<'a>, bool) -> CacheBuilder<'a>
}
function! { for ['a] CacheBuilder::<'a>::queue => fn(CacheBuilder<'a>, &Queue) -> CacheBuilder<'a> }
function! { for ['a] CacheBuilder::<'a>::build => fn(CacheBuilder<'a>) -> Result<Cache> }

implements! { CacheLease => Sized + Send + Sync + Unpin + Registered }
function! { CacheLease::extent => fn(&CacheLease) -> Extent }
function! { CacheLease::is_stale => fn(&CacheLease) -> bool }
function! { CacheLease::release => fn(CacheLease) -> Result }
function! {
    for [A: FnOnce(Result) + Send + 'static] as [fn(Result)]
    CacheLease::release_async => fn(CacheLease, A)
}

implements! { CacheOwner => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { CacheOwner::new => fn(&Cache) -> Result<CacheOwner> }
function! { CacheOwner::lease => fn(&CacheOwner, CacheRange, Permissions) -> Result<CacheLease> }
function! { CacheOwner::find => fn(&CacheOwner, CacheRange, Permissions) -> Result<CacheLease> }

implements! { CacheRange => Sized + Send + Sync + Unpin + Clone + Copy }
function! { CacheRange::user => fn(UserPtr, usize) -> CacheRange }
function! { CacheRange::kernel => unsafe fn(*mut u8, usize) -> CacheRange }

implements! { Demand => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
field! { Demand => count: u32 }
field! { Demand => pages: u32 }
exhaustive! { Demand => Demand { count: _, pages: _ } }

implements! { DmaOrdering => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
constant! { DmaOrdering::Strong => DmaOrdering }
constant! { DmaOrdering::Relaxed => DmaOrdering }
constant! { DmaOrdering::DeviceDefined => DmaOrdering }

implements! { for [M: Send + 'static] Exposed<M> => Sized + Send }
implements! { for [M: Send + 'static + Sync] Exposed<M> => Sync }
implements! { for [M: Send + 'static + Unpin] Exposed<M> => Unpin }
function! {
    for [M: Send + 'static] as [Buffer]
    Exposed::<M>::note => fn(&mut Exposed<M>, &Received) -> Result
}
function! {
    for [M: Send + 'static, A: FnOnce(Result<M, Failed<M>>) + Send + 'static] as [Buffer,
        fn(Result<Buffer, Failed<Buffer>>)]
    Exposed::<M>::finish => fn(Exposed<M>, A) -> Result<(), Refused<Exposed<M>>>
}
function! {
    for [M: Send + 'static] as [Buffer]
    Exposed::<M>::revoke => fn(Exposed<M>) -> Result<M, Failed<M>>
}
function! {
    for [M: Send + 'static, A: FnOnce(Result<M, Failed<M>>) + Send + 'static] as [Buffer,
        fn(Result<Buffer, Failed<Buffer>>)]
    Exposed::<M>::revoke_then => fn(Exposed<M>, A) -> Result<(), Refused<Exposed<M>>>
}

implements! { Extent => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
field! { Extent => address: u64 }
field! { Extent => size: u64 }
field! { Extent => lkey: u32 }
field! { Extent => rkey: u32 }
field! { Extent => ordering: DmaOrdering }
function! { Extent::remote => fn(&Extent) -> Remote }

implements! { for [M] Failed<M> => Sized + Debug }
implements! { for [M: Send] Failed<M> => Send }
implements! { for [M: Sync] Failed<M> => Sync }
implements! { for [M: Unpin] Failed<M> => Unpin }
implements! { Error => From<Failed<Buffer>> }
field! { for [M] Failed<M> => error: Error }
field! { for [M] Failed<M> => memory: Option<M> }
field! { for [M] Failed<M> => mismatch: Option<Mismatch> }

implements! { for ['a] FastRegBuilder<'a> => Sized + Send + Sync + Unpin }
function! {
    for ['a] FastRegBuilder::<'a>::min => fn(FastRegBuilder<'a>, u32) -> FastRegBuilder<'a>
}
function! {
    for ['a] FastRegBuilder::<'a>::max => fn(FastRegBuilder<'a>, u32) -> FastRegBuilder<'a>
}
function! {
    for ['a] FastRegBuilder::<'a>::max_pages => fn(FastRegBuilder<'a>, u32) -> FastRegBuilder<'a>
}
function! {
    for ['a] FastRegBuilder::<'a>::size_class => fn(FastRegBuilder<'a>, u32) -> FastRegBuilder<'a>
}
function! {
    for ['a] FastRegBuilder::<'a>::page_size => fn(FastRegBuilder<'a>, u32) -> FastRegBuilder<'a>
}
function! {
    for ['a]
    FastRegBuilder::<'a>::numa_node => fn(FastRegBuilder<'a>, NumaNode) -> FastRegBuilder<'a>
}
function! {
    for ['a] FastRegBuilder::<'a>::sg_gaps => fn(FastRegBuilder<'a>, bool) -> FastRegBuilder<'a>
}
function! {
    for ['a] FastRegBuilder::<'a>::integrity => fn(FastRegBuilder<'a>, bool) -> FastRegBuilder<'a>
}
function! { for ['a] FastRegBuilder::<'a>::build => fn(FastRegBuilder<'a>) -> Result<FastRegPool> }

implements! { FastRegPool => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { FastRegPool::builder => fn(&Domain) -> FastRegBuilder<'_> }
function! {
    for [M: Memory, A: Into<MapOptions>] as [Buffer, MapOptions]
    FastRegPool::map_wait => fn(&FastRegPool, M, A, Option<&Queue>, Option<Delta>) ->
        Result<Mapped<M>, Refused<M>>
}
function! {
    for [A: Memory, B: Into<MapOptions>] as [Buffer, MapOptions]
    FastRegPool::demand => fn(&FastRegPool, &A, B) -> Result<Demand>
}
function! { FastRegPool::get => fn(&FastRegPool, u32) -> Result<MrSet> }
function! { FastRegPool::get_many => fn(&FastRegPool, Demand) -> Result<MrSet> }
function! {
    FastRegPool::get_wait => fn(&FastRegPool, Demand, Option<&Queue>, Option<Delta>) ->
        Result<MrSet>
}
function! {
    for [A: Into<MapOptions>] as [MapOptions]
    FastRegPool::demand_user => fn(&FastRegPool, UserMemory<'_>, A) -> Result<Demand>
}
constant! { FastRegPool::SLOTS_PER_MR => u32 }
function! { FastRegPool::reserve => fn(&FastRegPool, u32) -> Result<FastRegPool> }
function! { FastRegPool::max_pages => fn(&FastRegPool) -> u32 }
function! { FastRegPool::page_size => fn(&FastRegPool) -> u32 }
function! { FastRegPool::has_sg_gaps => fn(&FastRegPool) -> bool }

implements! { Fmr => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { Fmr::builder => fn(&Domain) -> FmrBuilder<'_> }
function! { Fmr::map => fn(&Fmr, &FmrPages, u64) -> Result<FmrMapping> }
function! { Fmr::map_addresses => unsafe fn(&Fmr, &[u64], u64) -> Result<FmrMapping> }
function! {
    for [A: FnOnce(Result<FmrMapping>) + Send + 'static] as [fn(Result<FmrMapping>)]
    Fmr::map_async => fn(&Fmr, &FmrPages, u64, A) -> Result
}
function! {
    for [A: FnOnce(Result<FmrMapping>) + Send + 'static] as [fn(Result<FmrMapping>)]
    Fmr::map_addresses_async => unsafe fn(&Fmr, &[u64], u64, A) -> Result
}
function! { Fmr::unmap => fn(&Fmr) -> Result }
function! {
    for [A: FnOnce(Result) + Send + 'static] as [fn(Result)]
    Fmr::unmap_async => fn(&Fmr, A) -> Result
}
function! {
    for ['a, A: IntoIterator<Item = &'a Fmr>] as [[&'static Fmr; 1]]
    Fmr::unmap_all => fn(A) -> Result
}

implements! { for ['a] FmrBuilder<'a> => Sized + Send + Sync }
function! { for ['a] FmrBuilder::<'a>::max_pages => fn(FmrBuilder<'a>, u32) -> FmrBuilder<'a> }
function! { for ['a] FmrBuilder::<'a>::page_size => fn(FmrBuilder<'a>, u32) -> FmrBuilder<'a> }
function! { for ['a] FmrBuilder::<'a>::max_maps => fn(FmrBuilder<'a>, u32) -> FmrBuilder<'a> }
function! { for ['a] FmrBuilder::<'a>::local_write => fn(FmrBuilder<'a>) -> FmrBuilder<'a> }
function! { for ['a] FmrBuilder::<'a>::remote_read => fn(FmrBuilder<'a>) -> FmrBuilder<'a> }
function! { for ['a] FmrBuilder::<'a>::remote_write => fn(FmrBuilder<'a>) -> FmrBuilder<'a> }
function! { for ['a] FmrBuilder::<'a>::queue => fn(FmrBuilder<'a>, &Queue) -> FmrBuilder<'a> }
function! { for ['a] FmrBuilder::<'a>::build => fn(FmrBuilder<'a>) -> Result<Fmr> }

implements! { FmrLease => Sized + Send + Sync + Unpin + Deref<Target = FmrMapping> }
function! { FmrLease::release => fn(FmrLease) -> Result }
function! {
    for [A: FnOnce(Result) + Send + 'static] as [fn(Result)]
    FmrLease::release_async => fn(FmrLease, A)
}

implements! { FmrMapping => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
field! { FmrMapping => address: u64 }
field! { FmrMapping => size: u64 }
field! { FmrMapping => lkey: u32 }
field! { FmrMapping => rkey: u32 }
function! { FmrMapping::remote => fn(&FmrMapping) -> Remote }

implements! { FmrPages => Sized + Send + Sync + Unpin + Clone }
function! { FmrPages::new => fn(usize, u32) -> Result<FmrPages> }
function! { FmrPages::size => fn(&FmrPages) -> usize }
function! { FmrPages::read => fn(&FmrPages, usize, &mut [u8]) -> Result }
function! { FmrPages::write => fn(&FmrPages, usize, &[u8]) -> Result }

implements! { FmrPool => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { FmrPool::builder => fn(FmrBuilder<'_>) -> FmrPoolBuilder<'_> }
function! { FmrPool::map => fn(&FmrPool, &FmrPages, u64) -> Result<FmrLease> }
function! { FmrPool::map_addresses => unsafe fn(&FmrPool, &[u64], u64) -> Result<FmrLease> }
function! {
    for [A: FnOnce(Result<FmrLease>) + Send + 'static] as [fn(Result<FmrLease>)]
    FmrPool::map_async => fn(&FmrPool, &FmrPages, u64, A) -> Result
}
function! {
    for [A: FnOnce(Result<FmrLease>) + Send + 'static] as [fn(Result<FmrLease>)]
    FmrPool::map_addresses_async => unsafe fn(&FmrPool, &[u64], u64, A) -> Result
}
function! { FmrPool::flush => fn(&FmrPool) -> Result }

implements! { for ['a] FmrPoolBuilder<'a> => Sized + Send + Sync }
function! {
    for ['a] FmrPoolBuilder::<'a>::size => fn(FmrPoolBuilder<'a>, u32) -> FmrPoolBuilder<'a>
}
function! {
    for ['a] FmrPoolBuilder::<'a>::min => fn(FmrPoolBuilder<'a>, u32) -> FmrPoolBuilder<'a>
}
function! {
    for ['a]
    FmrPoolBuilder::<'a>::dirty_watermark => fn(FmrPoolBuilder<'a>, u32) -> FmrPoolBuilder<'a>
}
function! {
    for ['a]
    FmrPoolBuilder::<'a>::max_age_msecs => fn(FmrPoolBuilder<'a>, u32) -> FmrPoolBuilder<'a>
}
function! {
    for ['a] FmrPoolBuilder::<'a>::cache => fn(FmrPoolBuilder<'a>, bool) -> FmrPoolBuilder<'a>
}
function! {
    for ['a, A: Fn() + Send + Sync + 'static] as [fn()]
    FmrPoolBuilder::<'a>::on_flush => fn(FmrPoolBuilder<'a>, A) -> FmrPoolBuilder<'a>
}
function! { for ['a] FmrPoolBuilder::<'a>::build => fn(FmrPoolBuilder<'a>) -> Result<FmrPool> }

implements! { MapOptions => Sized + Send + Sync + Unpin + Clone + Copy + Debug }
function! { MapOptions::offset => fn(MapOptions, usize) -> MapOptions }
function! { MapOptions::size => fn(MapOptions, usize) -> MapOptions }
function! { MapOptions::prefix => fn(MapOptions) -> MapOptions }
function! { MapOptions::address => fn(MapOptions, u64) -> MapOptions }

implements! { for [M] Mapped<M> => Sized }
implements! { for [M: Send] Mapped<M> => Send }
implements! { for [M: Sync] Mapped<M> => Sync }
implements! { for [M: Unpin] Mapped<M> => Unpin }
call! {
    for [M] as [Buffer]
    (this: &Mapped<M>) -> impl Iterator<Item = (Remote, u32)> + '_ = Mapped::<M>::remotes(this)
}
function! { for [M] as [Buffer] Mapped::<M>::size => fn(&Mapped<M>) -> usize }
function! { for [M] as [Buffer] Mapped::<M>::cancel => fn(Mapped<M>) -> M }

implements! { MrSet => Sized + Send + Sync + Unpin }
function! {
    for [D: Memory, P: Memory] as [Buffer, Buffer]
    MrSet::map_integrity => fn(MrSet, D, Option<P>, Access, Integrity) -> Result<Mapped<(D,
        Option<P>)>, Refused<(D, Option<P>)>>
}
function! {
    for [M: Memory, A: Into<MapOptions>] as [Buffer, MapOptions]
    MrSet::map => fn(MrSet, M, A) -> Result<Mapped<M>, Refused<M>>
}
function! { MrSet::count => fn(&MrSet) -> usize }
function! {
    for [A: Into<MapOptions>] as [MapOptions]
    MrSet::map_user => fn(MrSet, UserMemory<'_>, A) -> Result<Mapped<()>>
}

implements! { MrWaiter => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! {
    for [A: Fn(Result<MrSet>) + Send + Sync + 'static] as [fn(Result<MrSet>)]
    MrWaiter::new => fn(&FastRegPool, A) -> Result<MrWaiter>
}
function! { MrWaiter::get => fn(&MrWaiter, Demand) -> Result<Option<MrSet>> }

implements! {
    Permissions => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq +
        BitOr<Output = Permissions>
}
constant! { Permissions::LOCAL_READ => Permissions }
constant! { Permissions::LOCAL_WRITE => Permissions }
constant! { Permissions::REMOTE_READ => Permissions }
constant! { Permissions::REMOTE_WRITE => Permissions }

implements! { Region => Sized + Send + Sync + Unpin + Clone + Object + Destroy + Registered }
function! { Region::builder => fn(&Domain, Permissions) -> RegionBuilder<'_> }
function! { Region::extent => fn(&Region) -> Extent }
function! { Region::read => fn(&Region, usize, &mut [u8]) -> Result }
function! { Region::write => fn(&Region, usize, &[u8]) -> Result }
call! {
    (client: &Client, lkey: u32) -> impl Iterator<Item = Region> + '_ = Region::with_lkey(client,
        lkey)
}

implements! { for ['a] RegionBuilder<'a> => Sized + Send + Sync }
function! { for ['a] RegionBuilder::<'a>::relaxed => fn(RegionBuilder<'a>) -> RegionBuilder<'a> }
function! {
    for ['a]
    RegionBuilder::<'a>::share => fn(RegionBuilder<'a>, &'a [u8], Permissions) -> RegionBuilder<'a>
}
function! {
    for ['a] RegionBuilder::<'a>::join => fn(RegionBuilder<'a>, &'a [u8]) -> RegionBuilder<'a>
}
function! {
    for ['a] RegionBuilder::<'a>::queue => fn(RegionBuilder<'a>, &Queue) -> RegionBuilder<'a>
}
function! {
    for ['a, M: Memory] as [Buffer]
    RegionBuilder::<'a>::kernel => fn(RegionBuilder<'a>, M) -> Result<Region, Failed<M>>
}
function! {
    for ['a] RegionBuilder::<'a>::user => fn(RegionBuilder<'a>, UserPtr, usize) -> Result<Region>
}
function! {
    for ['a] RegionBuilder::<'a>::again => fn(RegionBuilder<'a>, &Region) -> Result<Region>
}

implements! { for [T: Registered] T => Sized + Send + 'static }
