// SPDX-License-Identifier: GPL-2.0

//! The pins for the object tree, queues and connections.

use crate::names::*;

implements! { Address => Sized + Send + Sync + Unpin + Clone + Object }
function! { Address::new => fn(&Domain, &Path) -> Result<Address> }

implements! {
    Buffer => Sized + Unpin + Send + Sync + for<'r> TryFrom<&'r [u8], Error = Error> + Deref<Target
        = [u8]> + DerefMut + Memory
}
constant! { Buffer::MAX_CONTIGUOUS => usize }
constant! { Buffer::MAX_PAGED => usize }
function! { Buffer::new => fn(usize) -> Result<Buffer> }
function! { Buffer::paged => fn(usize) -> Result<Buffer> }
function! { Buffer::capacity => fn(&Buffer) -> usize }
function! { Buffer::set_len => fn(&mut Buffer, usize) -> Result }

implements! { Client => Sized + Send + Sync + Unpin }
function! {
    for [A: ClientOps] as [()] Client::open => fn(&'static ThisModule, &CStr, A) -> Result<Client>
}
call! { (this: &Client) -> impl Iterator<Item = Device> + '_ = Client::devices(this) }
function! { for [T: Object] as [Queue] Client::find => fn(&Client, u64) -> Result<T> }
function! { Client::close => fn(Client) }

implements! { for [T: ClientOps] T => Sized + Send + Sync + 'static }
implements! { () => ClientOps }
function! { for [T: ClientOps] as [()] <T as ClientOps>::add => fn(&T, &Device) }
function! { for [T: ClientOps] as [()] <T as ClientOps>::remove => fn(&T, &Device) }
function! { for [T: ClientOps] as [()] <T as ClientOps>::event => fn(&T, &Device, Event) }
implementable! { [impl] ClientOps => }

implements! { for ['a] CmBuilder<'a> => Sized + Send + Sync + Unpin }
function! { for ['a] CmBuilder::<'a>::net => fn(CmBuilder<'a>, &'a NetNamespace) -> CmBuilder<'a> }
function! { for ['a] CmBuilder::<'a>::source => fn(CmBuilder<'a>, SocketAddr) -> CmBuilder<'a> }
function! { for ['a] CmBuilder::<'a>::tos => fn(CmBuilder<'a>, u8) -> CmBuilder<'a> }
function! { for ['a] CmBuilder::<'a>::resolve_timeout => fn(CmBuilder<'a>, Delta) -> CmBuilder<'a> }
function! { for ['a] CmBuilder::<'a>::connect_timeout => fn(CmBuilder<'a>, Delta) -> CmBuilder<'a> }
function! { for ['a] CmBuilder::<'a>::ack_timeout => fn(CmBuilder<'a>, Delta) -> CmBuilder<'a> }
function! { for ['a] CmBuilder::<'a>::retries => fn(CmBuilder<'a>, u8) -> CmBuilder<'a> }
function! { for ['a] CmBuilder::<'a>::rnr_timer => fn(CmBuilder<'a>, Delta) -> CmBuilder<'a> }
function! { for ['a] CmBuilder::<'a>::rnr_retries => fn(CmBuilder<'a>, u8) -> CmBuilder<'a> }
function! { for ['a] CmBuilder::<'a>::initiator_depth => fn(CmBuilder<'a>, u8) -> CmBuilder<'a> }
function! {
    for ['a] CmBuilder::<'a>::responder_resources => fn(CmBuilder<'a>, u8) -> CmBuilder<'a>
}
function! { for ['a] CmBuilder::<'a>::backlog => fn(CmBuilder<'a>, u16) -> CmBuilder<'a> }
function! { for ['a] CmBuilder::<'a>::resolve => fn(CmBuilder<'a>, SocketAddr) -> Result<CmId> }
function! {
    for ['a, A: Fn(CmId) -> Result + Send + Sync + 'static] as [fn(CmId) -> Result]
    CmBuilder::<'a>::listen => fn(CmBuilder<'a>, SocketAddr, A) -> Result<Listener>
}

implements! { CmId => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { CmId::resolve => fn(&Client, SocketAddr) -> Result<CmId> }
function! { CmId::builder => fn(&Client) -> CmBuilder<'_> }
function! { CmId::device => fn(&CmId) -> Result<Device> }
function! { CmId::path => fn(&CmId) -> Result<Path> }
function! { CmId::local_addr => fn(&CmId) -> SocketAddr }
function! { CmId::peer_addr => fn(&CmId) -> SocketAddr }
function! { CmId::reject => fn(&CmId, &[u8]) -> Result }
function! { CmId::peer_data => fn(&CmId, &mut [u8]) -> usize }

implements! { Cq => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { Cq::new => fn(&Device, u32, Poll) -> Result<Cq> }

implements! { for ['a] Destination<'a> => Sized + Send + Sync + Unpin + Clone + Copy }
field! { for ['a] Destination<'a> => address: &'a Address }
field! { for ['a] Destination<'a> => queue: u32 }
field! { for ['a] Destination<'a> => qkey: u32 }
exhaustive! { for ['a] Destination<'a> => Destination { address: _, queue: _, qkey: _ } }

implements! { for [T: Destroy] T => Sized + Object }
function! { for [T: Destroy] as [Queue] <T as Destroy>::destroy => fn(&T) }
function! { for [T: Destroy] as [Queue] <T as Destroy>::destroy_async => fn(&T) }
function! { for [T: Destroy] as [Queue] <T as Destroy>::try_destroy => fn(&T) -> Result }

implements! { Device => Sized + Send + Sync + Unpin + Clone + Object + Display + PartialEq + Eq }
function! { Device::ports => fn(&Device) -> RangeInclusive<u32> }
function! { Device::transport => fn(&Device) -> Transport }
function! { Device::limits => fn(&Device) -> Limits }
function! { Device::query_port => fn(&Device, u32) -> Result<PortAttr> }
function! { Device::find_pkey => fn(&Device, u32, u16) -> Result<u16> }

implements! { Dif => Sized + Send + Sync + Unpin + Clone + Copy + Debug + Default }
function! { Dif::ip_checksum => fn(Dif) -> Dif }
function! { Dif::app_tag => fn(Dif, u16, u16) -> Dif }
function! { Dif::ref_tag => fn(Dif, u32, bool) -> Dif }
function! { Dif::escapes => fn(Dif, bool, bool) -> Dif }

implements! { DifField => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
constant! { DifField::Guard => DifField }
constant! { DifField::AppTag => DifField }
constant! { DifField::RefTag => DifField }

implements! { Domain => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { Domain::new => fn(&Device) -> Result<Domain> }
function! { Domain::shared => fn(&Device) -> Result<Domain> }
function! { Domain::forbid_relaxed_ordering => fn(&Domain) }

implements! { Event => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
function! { Event::PortUp => fn(u32) -> Event }
function! { Event::PortDown => fn(u32) -> Event }
function! { Event::PortChanged => fn(u32) -> Event }
constant! { Event::Fatal => Event }

implements! { Gid => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
field! { Gid => index: u8 }
field! { Gid => address: Ipv6Addr }
field! { Gid => roce_v2: bool }
field! { Gid => in_init_net: bool }

implements! { Integrity => Sized + Send + Sync + Unpin + Clone + Copy + Debug }
function! { Integrity::new => fn(u16) -> Integrity }
function! { Integrity::memory => fn(Integrity, Dif) -> Integrity }
function! { Integrity::wire => fn(Integrity, Dif) -> Integrity }
function! { Integrity::check => fn(Integrity, DifField) -> Integrity }

implements! { Limits => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
field! { Limits => max_queue_depth: u32 }
field! { Limits => max_send_sges: u32 }
field! { Limits => max_recv_sges: u32 }
field! { Limits => max_cq_entries: u32 }
field! { Limits => comp_vectors: u32 }
field! { Limits => max_srq_depth: u32 }
field! { Limits => atomics: bool }
field! { Limits => max_mr_pages: u32 }
field! { Limits => max_initiator_depth: u8 }
field! { Limits => max_responder_resources: u8 }
field! { Limits => max_connect_data: usize }
field! { Limits => max_accept_data: usize }
field! { Limits => max_reject_data: usize }

implements! { LinkLayer => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
constant! { LinkLayer::InfiniBand => LinkLayer }
constant! { LinkLayer::Ethernet => LinkLayer }

implements! { Listener => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! {
    for [A: Fn(CmId) -> Result + Send + Sync + 'static] as [fn(CmId) -> Result]
    Listener::bind => fn(&Client, SocketAddr, A) -> Result<Listener>
}
function! { Listener::local_addr => fn(&Listener) -> SocketAddr }

implements! { MadPeer => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
field! { MadPeer => path: Path }
field! { MadPeer => queue: u32 }
field! { MadPeer => pkey_index: u16 }
field! { MadPeer => path_bits: u8 }
const_call! { (path: Path) -> MadPeer = MadPeer::new(path) }
function! { MadPeer::new => fn(Path) -> MadPeer }
field! { MadPeer => follows_sm: bool }
function! { MadPeer::for_path => fn(&Device, u32, &PathRecord) -> Result<MadPeer> }
function! { MadPeer::sa => fn(&Device, u32) -> Result<MadPeer> }

implements! { for [T: Memory] T => Sized + Send + 'static }
implements! { KVec<Page> => Memory }
function! { for [T: Memory] as [Buffer] <T as Memory>::source => fn(&T) -> Source<'_> }
implementable! { [unsafe impl] Memory => fn source(&self) -> Source<'_>; }

implements! { Mismatch => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
field! { Mismatch => field: DifField }
field! { Mismatch => expected: u32 }
field! { Mismatch => actual: u32 }
field! { Mismatch => offset: u64 }

implements! { NetNamespace => Sized + Send + Sync + Unpin + Clone }
function! { NetNamespace::current => fn() -> Result<NetNamespace> }

implements! { for [T: Object] T => Sized }
function! { for [T: Object] as [Queue] <T as Object>::is_live => fn(&T) -> bool }
function! { for [T: Object] as [Queue] <T as Object>::id => fn(&T) -> Result<u64> }
function! {
    for [T: Object, A: FnOnce() + Send + 'static] as [Queue, fn()]
    <T as Object>::when_released => fn(&T, A) -> Result
}

implements! { Path => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
field! { Path => port: u32 }
field! { Path => source_gid_index: u8 }
field! { Path => gid: Option<Ipv6Addr> }
field! { Path => lid: u32 }
field! { Path => service_level: u8 }
const_call! { (port: u32) -> Path = Path::from_port(port) }
function! { Path::from_port => fn(u32) -> Path }
function! { Path::loopback => fn(&Device, u32) -> Result<Path> }
field! { Path => traffic_class: u8 }
field! { Path => flow_label: u32 }
field! { Path => rate: u8 }

implements! { for [T] Pending<T> => Sized + Unpin }
implements! { for [T: Send] Pending<T> => Send + Sync }
function! {
    for [T: Unpin] as [Buffer] Pending::<T>::new => fn() -> Result<(Promise<T>, Pending<T>)>
}
function! {
    for [T: Unpin] as [Buffer] Pending::<T>::wait => fn(Pending<T>, Option<Delta>) -> Result<T>
}

implements! {
    Poll => Sized + Send + Sync + Unpin + Clone + Copy + Debug + Default + PartialEq + Eq
}
constant! { Poll::Workqueue => Poll }
constant! { Poll::Softirq => Poll }

implements! { PortAttr => Sized + Send + Sync + Unpin + Debug }
field! { PortAttr => state: PortState }
field! { PortAttr => link_layer: LinkLayer }
field! { PortAttr => mtu: u32 }
field! { PortAttr => max_message_size: u32 }
field! { PortAttr => lid: u32 }
field! { PortAttr => gids: KVec<Gid> }
field! { PortAttr => pkeys: KVec<u16> }
field! { PortAttr => lmc: u8 }
field! { PortAttr => sm_lid: u32 }
field! { PortAttr => sm_sl: u8 }

implements! { PortState => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
constant! { PortState::Down => PortState }
constant! { PortState::Init => PortState }
constant! { PortState::Armed => PortState }
constant! { PortState::Active => PortState }

implements! { for [T] Promise<T> => Sized + Unpin }
implements! { for [T: Send] Promise<T> => Send + Sync }
function! { for [T: Unpin] as [Buffer] Promise::<T>::keep => fn(Promise<T>, T) }

implements! { Queue => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! {
    for [M: Send + 'static, A: FnOnce(Result<Exposed<M>, Failed<M>>, Buffer) + Send + 'static] as
        [Buffer, fn(Result<Exposed<Buffer>, Failed<Buffer>>, Buffer)]
    Queue::send_exposing => fn(&Queue, Mapped<M>, Buffer, A) -> Result<(), Refused<(Mapped<M>,
        Buffer)>>
}
function! {
    for [M: Send + 'static, A: FnOnce(Result<M, Failed<M>>) + Send + 'static] as [Buffer,
        fn(Result<Buffer, Failed<Buffer>>)]
    Queue::read_into => fn(&Queue, Mapped<M>, Remote, A) -> Result<(), Refused<Mapped<M>>>
}
function! {
    for [M: Send + 'static, A: FnOnce(Result<M, Failed<M>>) + Send + 'static] as [Buffer,
        fn(Result<Buffer, Failed<Buffer>>)]
    Queue::write_from => fn(&Queue, Mapped<M>, Remote, A) -> Result<(), Refused<Mapped<M>>>
}
function! {
    for [M: Registered, A: FnOnce(Result, M) + Send + 'static] as [Region, fn(Result, Region)]
    Queue::write_registered => fn(&Queue, M, Range<u64>, Remote, A) -> Result<(), Refused<M>>
}
function! {
    for [M: Registered, A: FnOnce(Result, M) + Send + 'static] as [Region, fn(Result, Region)]
    Queue::read_registered => fn(&Queue, M, Range<u64>, Remote, A) -> Result<(), Refused<M>>
}
function! { Queue::builder => fn(&Domain) -> QueueBuilder<'_> }
function! { Queue::accept => fn(&Queue, &[u8]) -> Result }
function! { Queue::connect => fn(&Queue, &[u8]) -> Result }
function! {
    for [A: FnOnce(Result<Received>, Buffer) + Send + 'static] as [fn(Result<Received>, Buffer)]
    Queue::recv => fn(&Queue, Buffer, A) -> Result<(), Refused<Buffer>>
}
function! {
    for [A: FnOnce(Result, Buffer) + Send + 'static] as [fn(Result, Buffer)]
    Queue::send => fn(&Queue, Buffer, A) -> Result<(), Refused<Buffer>>
}
function! {
    for [A: FnOnce(Result, Buffer) + Send + 'static] as [fn(Result, Buffer)]
    Queue::send_and_invalidate => fn(&Queue, Buffer, u32, A) -> Result<(), Refused<Buffer>>
}
function! {
    for [A: FnOnce(Result, Buffer) + Send + 'static] as [fn(Result, Buffer)]
    Queue::write => fn(&Queue, Buffer, Remote, A) -> Result<(), Refused<Buffer>>
}
function! {
    for [A: FnOnce(Result, Buffer) + Send + 'static] as [fn(Result, Buffer)]
    Queue::read => fn(&Queue, Buffer, Remote, A) -> Result<(), Refused<Buffer>>
}
function! {
    for [A: FnOnce(Result, Buffer) + Send + 'static] as [fn(Result, Buffer)]
    Queue::send_to => fn(&Queue, Buffer, &Destination<'_>, A) -> Result<(), Refused<Buffer>>
}
function! { Queue::number => fn(&Queue) -> u32 }

implements! { for ['a] QueueBuilder<'a> => Sized + Send + Sync + Unpin }
function! {
    for ['a] QueueBuilder::<'a>::send_depth => fn(QueueBuilder<'a>, u32) -> QueueBuilder<'a>
}
function! {
    for ['a] QueueBuilder::<'a>::recv_depth => fn(QueueBuilder<'a>, u32) -> QueueBuilder<'a>
}
function! {
    for ['a] QueueBuilder::<'a>::integrity => fn(QueueBuilder<'a>, bool) -> QueueBuilder<'a>
}
function! { for ['a] QueueBuilder::<'a>::cq => fn(QueueBuilder<'a>, &'a Cq) -> QueueBuilder<'a> }
function! { for ['a] QueueBuilder::<'a>::connected => fn(QueueBuilder<'a>, &CmId) -> Result<Queue> }
function! { for ['a] QueueBuilder::<'a>::loopback => fn(QueueBuilder<'a>, u32) -> Result<Queue> }
function! {
    for ['a] QueueBuilder::<'a>::datagram => fn(QueueBuilder<'a>, u32, u32) -> Result<Queue>
}
function! { for ['a] QueueBuilder::<'a>::pkey => fn(QueueBuilder<'a>, u16) -> QueueBuilder<'a> }

implements! { Received => Sized + Send + Sync + Unpin + Clone + Copy + Debug }
function! { Received::invalidated => fn(&Received) -> Option<u32> }

implements! { for [T] Refused<T> => Sized + Debug }
implements! { for [T: Send] Refused<T> => Send }
implements! { for [T: Sync] Refused<T> => Sync }
implements! { for [T: Unpin] Refused<T> => Unpin }
implements! { Error => From<Refused<Buffer>> }
field! { for [T] Refused<T> => error: Error }
field! { for [T] Refused<T> => memory: T }

implements! { Remote => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
field! { Remote => address: u64 }
field! { Remote => rkey: u32 }
exhaustive! { Remote => Remote { address: _, rkey: _ } }

implements! { for ['a] Source<'a> => Sized + Unpin + Clone }
function! { for ['a] Source::<'a>::scatterlist => unsafe fn(*mut scatterlist, u32) -> Source<'a> }
function! { for ['a] Source::<'a>::page_list => unsafe fn(*const *mut page, u32) -> Source<'a> }
function! { for ['a] Source::<'a>::iov_iter => unsafe fn(&'a iov_iter) -> Result<Source<'a>> }

implements! { for ['a] UserMemory<'a> => Sized + Unpin + Clone + Copy }
implements! {
    UserMemory<'static> => TryFrom<&'static mut IovIterSource<'static>, Error = Error> +
        TryFrom<&'static mut IovIterDest<'static>, Error = Error>
}

implements! { Transport => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
constant! { Transport::InfiniBand => Transport }
constant! { Transport::Iwarp => Transport }
