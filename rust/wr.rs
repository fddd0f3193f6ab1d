// SPDX-License-Identifier: GPL-2.0

//! Work requests for [`Queue::post`](crate::Queue::post).
//!
//! Each function here makes a [`Request`] that owns its memory. A pair of requests is a request
//! too: a chain, which has one doorbell and one completion.
//!
//! | Function                           | Work request                                |
//! | ---------------------------------- | ------------------------------------------- |
//! | [`send()`], [`send_to`]            | a send, on a reliable or a datagram queue   |
//! | [`write()`], [`read`]              | an RDMA write or read                       |
//! | [`fetch_add`], [`compare_swap`]    | an atomic operation                         |
//! | [`expose()`]                       | a registration of memory for the peer       |
//!
//! # Examples
//!
//! A target answers a read command: it writes the data from its storage, and then sends the reply.
//!
//! ```
//! # let (domain, port, timeout) = (&rig.domain, PORT, limit());
//! # let (region, remote) = peer_memory(rig, &[0xff; 8192])?;
//! let disk = Storage::new(1 << 20)?;
//! let replies = MessagePool::builder(domain, 16).build()?;
//! let queue = Queue::builder(domain).transfers(8, 128 << 10).loopback(port)?;
//! # queue.recv(Buffer::new(16)?, |_, _| ())?;
//!
//! let mut reply = replies.get()?;
//! reply.extend_from_slice(b"done")?;
//! let chain = (wr::write(disk.slice(512..8704)?, remote), wr::send(reply));
//!
//! let (promise, answered) = Pending::new()?;
//! queue.post(chain, |result, (_data, _reply)| promise.keep(result))?;
//! answered.wait(timeout)??;
//! # let mut last = [0xff];
//! # region.read(8191, &mut last)?;
//! # assert_eq!(last, [0]);
//! ```

mod atomic;
mod expose;
mod payload;
mod rdma;
mod recv;
mod request;
mod send;
mod shorthands;

pub use atomic::{compare_swap, fetch_add, AtomicWr};
pub use expose::{expose, ExposeWr};
pub use payload::Payload;
pub use rdma::{read, write, ReadWr, WriteWr};
pub use recv::RecvBuffer;
pub use request::Request;
pub use send::{send, send_to, DatagramWr, SendWr};
