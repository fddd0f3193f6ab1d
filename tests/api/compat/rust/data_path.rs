// SPDX-License-Identifier: GPL-2.0

//! The pins for work requests, messages, storage and SRQs.

use crate::names::*;

implements! { for [P] AtomicWr<P> => Sized }
implements! { for [P: Send] AtomicWr<P> => Send }
implements! { for [P: Sync] AtomicWr<P> => Sync }
implements! { for [P: Unpin] AtomicWr<P> => Unpin }
implements! { AtomicWr<Buffer> => Request<Memory = Buffer, Output = Buffer> }

implements! { Buffer => RecvBuffer }

function! { Cq::with_vector => fn(&Device, u32, Poll, u32) -> Result<Cq> }
function! { Cq::poll => fn(&Cq, u32) -> Result<u32> }

implements! { for [P] DatagramWr<P> => Sized }
implements! { for [P: Send] DatagramWr<P> => Send }
implements! { for [P: Sync] DatagramWr<P> => Sync }
implements! { for [P: Unpin] DatagramWr<P> => Unpin }
implements! { DatagramWr<Buffer> => Request<Memory = Buffer, Output = Buffer> }

implements! { EndReason => Sized + Send + Sync + Unpin + Clone + Copy + Debug + PartialEq + Eq }
constant! { EndReason::Destroyed => EndReason }
constant! { EndReason::Disconnected => EndReason }
constant! { EndReason::Rejected => EndReason }
constant! { EndReason::Unreachable => EndReason }
function! { EndReason::WorkRequest => fn(Error) -> EndReason }
constant! { EndReason::Fatal => EndReason }
constant! { EndReason::AddressChanged => EndReason }
constant! { EndReason::DeviceRemoved => EndReason }

implements! { for [M] ExposeWr<M> => Sized }
implements! { for [M: Send] ExposeWr<M> => Send }
implements! { for [M: Sync] ExposeWr<M> => Sync }
implements! { for [M: Unpin] ExposeWr<M> => Unpin }
implements! {
    ExposeWr<Buffer> => Request<Memory = Mapped<Buffer>, Output = Result<Exposed<Buffer>,
    Failed<Buffer>>>
}

implements! {
    Message => Sized + Send + Sync + Unpin + Deref<Target = [u8]> + DerefMut + Payload + RecvBuffer
}
function! { Message::capacity => fn(&Message) -> usize }
function! { Message::set_len => fn(&mut Message, usize) -> Result }
function! { Message::extend_from_slice => fn(&mut Message, &[u8]) -> Result }

implements! { MessagePool => Sized + Send + Sync + Unpin + Clone + Object }
function! { MessagePool::builder => fn(&Domain, usize) -> MessagePoolBuilder<'_> }
function! { MessagePool::get => fn(&MessagePool) -> Result<Message> }
function! { MessagePool::get_wait => fn(&MessagePool, Option<Delta>) -> Result<Message> }
implements! { for ['a] MessagePoolBuilder<'a> => Sized + Send + Sync + Unpin }
function! {
    for ['a] MessagePoolBuilder::<'a>::min => fn(MessagePoolBuilder<'a>, u32) ->
    MessagePoolBuilder<'a>
}
function! {
    for ['a] MessagePoolBuilder::<'a>::max => fn(MessagePoolBuilder<'a>, u32) ->
    MessagePoolBuilder<'a>
}
function! {
    for ['a] MessagePoolBuilder::<'a>::build => fn(MessagePoolBuilder<'a>) -> Result<MessagePool>
}

implements! { for [T: Payload] T => Sized }
implements! { for [M: Memory] M => Payload }
implements! { for [A: Payload, B: Payload] (A, B) => Payload }

constant! { Permissions::REMOTE_ATOMIC => Permissions }

constant! { Poll::Direct => Poll }

function! { Queue::end_reason => fn(&Queue) -> Option<EndReason> }
function! {
    for [B: RecvBuffer, A: FnOnce(Result<Received>, B) + Send + 'static] as [Buffer,
    fn(Result<Received>, Buffer)] Queue::recv => fn(&Queue, B, A) -> Result<(), Refused<B>>
}
function! {
    for [R: Request, A: FnOnce(Result, <R as Request>::Output) + Send + 'static] as [SendWr<Buffer>,
    fn(Result, <SendWr<Buffer> as Request>::Output)] Queue::post => fn(&Queue, R, A) -> Result<(),
    Refused<<R as Request>::Memory>>
}

function! {
    for ['a] QueueBuilder::<'a>::send_sges => fn(QueueBuilder<'a>, u32) -> QueueBuilder<'a>
}
function! {
    for ['a] QueueBuilder::<'a>::recv_sges => fn(QueueBuilder<'a>, u32) -> QueueBuilder<'a>
}
function! {
    for ['a] QueueBuilder::<'a>::max_inline => fn(QueueBuilder<'a>, u32) -> QueueBuilder<'a>
}
function! { for ['a] QueueBuilder::<'a>::srq => fn(QueueBuilder<'a>, &'a Srq) -> QueueBuilder<'a> }
function! { for ['a] QueueBuilder::<'a>::cq_entries => fn(&QueueBuilder<'a>) -> Result<u32> }
function! {
    for ['a] QueueBuilder::<'a>::transfers => fn(QueueBuilder<'a>, u32, usize) -> QueueBuilder<'a>
}

implements! { for [M] ReadWr<M> => Sized }
implements! { for [M: Send] ReadWr<M> => Send }
implements! { for [M: Sync] ReadWr<M> => Sync }
implements! { for [M: Unpin] ReadWr<M> => Unpin }
implements! { ReadWr<Buffer> => Request<Memory = Buffer, Output = Buffer> }

function! { Received::immediate => fn(&Received) -> Option<u32> }
function! { Received::queue_number => fn(&Received) -> u32 }

implements! { for [T: RecvBuffer] T => Sized }
implements! { for [A: RecvBuffer, B: RecvBuffer] (A, B) => RecvBuffer }

implements! { for [T: Request] T => Sized }
implements! {
    (SendWr<Buffer>, SendWr<Buffer>) => Request<Memory = (<SendWr<Buffer> as Request>::Memory,
    <SendWr<Buffer> as Request>::Memory), Output = (<SendWr<Buffer> as Request>::Output,
    <SendWr<Buffer> as Request>::Output)>
}

implements! { for [P] SendWr<P> => Sized }
function! {
    for [P, A: Into<Option<u32>>] as [Buffer, Option<u32>] SendWr::<P>::invalidate => fn(SendWr<P>,
    A) -> SendWr<P>
}
function! { for [P] as [Buffer] SendWr::<P>::immediate => fn(SendWr<P>, u32) -> SendWr<P> }
implements! { for [P: Send] SendWr<P> => Send }
implements! { for [P: Sync] SendWr<P> => Sync }
implements! { for [P: Unpin] SendWr<P> => Unpin }
implements! { SendWr<Buffer> => Request<Memory = Buffer, Output = Buffer> }

implements! { Srq => Sized + Send + Sync + Unpin + Clone + Object + Destroy }
function! { Srq::new => fn(&Domain, &Cq, u32, u32) -> Result<Srq> }
function! {
    for [B: RecvBuffer, A: FnOnce(Result<Received>, B) + Send + 'static] as [Buffer,
    fn(Result<Received>, Buffer)] Srq::recv => fn(&Srq, B, A) -> Result<(), Refused<B>>
}

implements! { Storage => Sized + Send + Sync + Unpin + Clone + Memory }
function! { Storage::new => fn(usize) -> Result<Storage> }
function! { Storage::len => fn(&Storage) -> usize }
function! { Storage::is_empty => fn(&Storage) -> bool }
function! { Storage::slice => fn(&Storage, Range<usize>) -> Result<Storage> }
function! { Storage::read => fn(&Storage, usize, &mut [u8]) -> Result }
function! { Storage::write => fn(&Storage, usize, &[u8]) -> Result }

implements! { for [P] WriteWr<P> => Sized }
function! { for [P] as [Buffer] WriteWr::<P>::immediate => fn(WriteWr<P>, u32) -> WriteWr<P> }
implements! { for [P: Send] WriteWr<P> => Send }
implements! { for [P: Sync] WriteWr<P> => Sync }
implements! { for [P: Unpin] WriteWr<P> => Unpin }
implements! { WriteWr<Buffer> => Request<Memory = Buffer, Output = Buffer> }

function! { for [P: Payload] as [Buffer] compare_swap => fn(P, Remote, u64, u64) -> AtomicWr<P> }

function! { for [M: Send + 'static] as [Buffer] expose => fn(Mapped<M>) -> ExposeWr<M> }

function! { for [P: Payload] as [Buffer] fetch_add => fn(P, Remote, u64) -> AtomicWr<P> }

function! { for [M: Memory] as [Buffer] read => fn(M, Remote) -> ReadWr<M> }

function! { for [P: Payload] as [Buffer] send => fn(P) -> SendWr<P> }
function! { for [P: Payload] as [Buffer] send_to => fn(P, &Destination<'_>) -> DatagramWr<P> }

function! { for [P: Payload] as [Buffer] write => fn(P, Remote) -> WriteWr<P> }
