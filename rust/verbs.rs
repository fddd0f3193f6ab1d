// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers around the RDMA core.
//!
//! - [`hotplug`] registers the `ib_client`, and creates an [`adapter`] for each `ib_device`.
//! - [`client`] is a ULP's registration, with one [`device`] for each adapter.
//! - [`domain`], [`cq`], [`queue`] and [`address`] wrap the PD, CQ, QP and AH.
//! - [`limits`] and [`port`] describe a device, and [`device_events`] acts on its events.
//! - [`cm`] and [`listener`] wrap `rdma_cm`, and [`cm_builder`] has their options.
//! - [`wr`], [`dma`], [`mr`] and [`mad`] are the building blocks of the layers above.
//!
//! Most wrappers are objects in the tree (see [`crate::object`]). The `ib_*` pointer of such an
//! object is valid while an active reference ([`Node::enter`](crate::object::Node::enter)) is held
//! on it or on an object below it, and while an object below it is being stopped or released.

pub(crate) mod adapter;
pub(crate) mod address;
pub(crate) mod buffer;
pub(crate) mod client;
pub(crate) mod cm;
mod cm_builder;
mod conn_qp;
pub(crate) mod cq;
mod device_events;
pub(crate) mod dma;
pub(crate) mod domain;
mod end_reason;
mod hotplug;
pub(crate) mod inflight;
pub(crate) mod kinds;
pub(crate) mod limits;
pub(crate) mod listener;
pub(crate) mod mad;
pub(crate) mod mr;
mod netns;
pub(crate) mod observer;
mod port;
pub(crate) mod queue;
mod quirks;
mod restrack;
mod root;
mod storage;
pub(crate) mod ud;
pub(crate) mod wr;
mod wr_tracker;

pub(crate) use adapter::{Adapter, Event};
pub(crate) use address::{Address, AddressInner, Destination, Path, MAX_FLOW_LABEL};
pub(crate) use buffer::Buffer;
pub(crate) use client::{Client, ClientInner, ClientOps};
pub(crate) use conn_qp::{ChainEnd, ConnQp, Cqe, CqeHandler, PostError};
pub(crate) use device::{Device, DeviceInner};
pub(crate) use dma::{Dma, DmaMapping};
pub(crate) use domain::{Domain, DomainInner, PdOwner};
pub(crate) use inflight::stop_queues;
pub(crate) use mad::{
    MadAh, MadBytes, MadHandlers, MadPeer, MadRegistration, MgmtClass, PendingRequest, PortAddr,
    RawMadAgent, RecvWc, BASE_VERSION, GRH_BYTES, MAD_BYTES, METHOD_RESP,
};
pub(crate) use mr::{
    node_possible, CoherentSgTable, DmaList, Integrity, IntegrityStatus, IoPins, Memory, Mismatch,
    MrCaps, MrInitAttr, MrKeys, MrList, MrListId, PhysRange, PiSgLists, RawMr, RawPd, SgTable,
    Source, SourceIter, UserMemory, LOCAL_WRITE, RELAXED_ORDERING, REMOTE_ATOMIC, REMOTE_READ,
    REMOTE_WRITE,
};
pub(crate) use observer::QueueObserver;
pub(crate) use queue::{
    IbalQp, MemoryMapping, PostGuard, Queue, QueueBuilder, QueueInner, Received, RecvCounter,
    RecvOrder, Refused, SendGuard, SqReservation, Srq, Timestamp, TransferAttr, TransferGuard,
    WrChain,
};
pub(crate) use quirks::DriverQuirks;
pub(crate) use ud::{RoceInfo, UdSource};
pub(crate) use wr::{
    AtomicOp, BadWrs, Remote, SendWr, Sge, UlpPoster, UlpWrChain, UlpWrs, WorkCompletion, MAX_SGES,
};
pub(crate) use wr_tracker::OnFailure;

pub(crate) use {client::device, hotplug::Hotplug, root::root};

/// What the crate exports from here.
pub(crate) mod public {
    pub use crate::verbs::adapter::Event;
    pub use crate::verbs::address::{Address, Destination, Path};
    pub use crate::verbs::buffer::Buffer;
    pub use crate::verbs::client::{device::Device, Client, ClientOps};
    pub use crate::verbs::cm::CmId;
    pub use crate::verbs::cm_builder::CmBuilder;
    pub use crate::verbs::cq::{Cq, Poll};
    pub use crate::verbs::domain::Domain;
    pub use crate::verbs::end_reason::EndReason;
    pub use crate::verbs::limits::{Limits, Transport};
    pub use crate::verbs::listener::Listener;
    pub use crate::verbs::mad::MadPeer;
    pub use crate::verbs::mr::{Dif, DifField, Integrity, Memory, Mismatch, Source, UserMemory};
    pub use crate::verbs::netns::NetNamespace;
    pub use crate::verbs::port::{Gid, LinkLayer, PortAttr, PortState};
    pub use crate::verbs::queue::{Queue, QueueBuilder, Received, Refused, Srq};
    pub use crate::verbs::storage::Storage;
    pub use crate::verbs::wr::Remote;
}

use crate::sys::ReadOnce;
use core::ptr::null_mut;
use kernel::{error::from_err_ptr, prelude::*};

/// A pointer to an object of the RDMA core, which is set once that object has been created.
///
/// It is never cleared, and dangles after the teardown of the tree object that contains it. Hold an
/// active reference on that object to use it.
pub(crate) struct IbPtr<T>(ReadOnce<*mut T>);

impl<T> IbPtr<T> {
    pub(crate) const fn new() -> Self {
        Self(ReadOnce::new(null_mut()))
    }

    /// Stores the result of a verb, or fails if it is an error pointer or null.
    ///
    /// No barrier is needed: the object is published later, when it is linked into the tree.
    pub(crate) fn set(&self, ptr: *mut T) -> Result {
        self.0.set(from_err_ptr(ptr)?);
        self.try_get().map(drop).ok_or(EINVAL)
    }

    /// The pointer, or `None` if creation failed before it was set.
    pub(crate) fn try_get(&self) -> Option<*mut T> {
        Some(self.get()).filter(|ptr| !ptr.is_null())
    }

    /// The pointer. It is null only in an object whose creation failed, which has no handle.
    #[inline]
    pub(crate) fn get(&self) -> *mut T {
        self.0.get()
    }
}
