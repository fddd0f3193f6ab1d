// SPDX-License-Identifier: GPL-2.0

//! What goes on the wire, from NVM Express 1.3 and NVMe over Fabrics 1.1.

use ibal::Remote;
use kernel::prelude::*;
use zerocopy::byteorder::little_endian::{U16, U32, U64};
use zerocopy_derive::{Immutable, KnownLayout};

pub(crate) const PORT: u16 = 4420;
pub(crate) const DISCOVERY_NQN: &[u8] = b"nqn.2014-08.org.nvmexpress.discovery";

pub(crate) fn is_nqn(name: &[u8]) -> bool {
    let is_text = |byte: &u8| *byte != b' ' && !byte.is_ascii_control();
    name.starts_with(b"nqn.") && name.len() <= 223 && name.iter().all(is_text)
}

/// The private data of an RDMA_CM request.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct CmRequest {
    pub(crate) recfmt: U16,
    pub(crate) qid: U16,
    pub(crate) hrqsize: U16,
    pub(crate) hsqsize: U16,
    pub(crate) cntlid: U16,
    _reserved: [u8; 22],
}

/// The status in the private data of an RDMA_CM reject.
pub(crate) enum CmStatus {
    InvalidLength = 1,
    InvalidRecfmt = 2,
    InvalidQid = 3,
    InvalidHsqsize = 4,
    InvalidHrqsize = 5,
    NoResources = 6,
    InvalidCntlid = 9,
}

/// A submission queue entry.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Command {
    pub(crate) opcode: u8,
    pub(crate) flags: u8,
    pub(crate) cid: U16,
    /// The low byte is the type of a Fabrics command.
    pub(crate) nsid: U32,
    _unused: [u8; 16],
    sgl_address: U64,
    /// The rest of the SGL descriptor: its length, its key if it has one, and its identifier.
    sgl: U64,
    cdw: [U32; 6],
}

/// Where the data that a host sends is.
pub(crate) enum Data<'a> {
    InCapsule(&'a [u8]),
    Keyed(Remote),
}

impl Command {
    const SGL_OFFSET: u64 = 0x01;
    const SGL_KEYED: u64 = 0x40;
    const SGL_KEYED_INVALIDATE: u64 = 0x4f;

    /// Command dwords 10 to 15.
    pub(crate) fn dwords(&self) -> [u32; 6] {
        self.cdw.map(U32::get)
    }

    /// The key that the response is to invalidate.
    pub(crate) fn invalidate(&self) -> Option<u32> {
        let sgl = self.sgl.get();
        (sgl >> 56 == Self::SGL_KEYED_INVALIDATE).then_some((sgl >> 24) as u32)
    }

    /// The host's memory, which must have `len` bytes.
    pub(crate) fn remote(&self, len: usize) -> Result<Remote, Status> {
        let (address, sgl) = (self.sgl_address.get(), self.sgl.get());
        let rkey = (sgl >> 24) as u32;
        match sgl >> 56 {
            Self::SGL_KEYED | Self::SGL_KEYED_INVALIDATE => {
                ensure(sgl & 0xff_ffff == len as u64, Status::SGL_LENGTH)?;
                Ok(Remote { address, rkey })
            }
            _ => Err(Status::SGL_TYPE),
        }
    }

    /// The `len` bytes that the host sends. `in_capsule` is what followed the command.
    pub(crate) fn data<'a>(&self, len: usize, in_capsule: &'a [u8]) -> Result<Data<'a>, Status> {
        if self.sgl.get() >> 56 != Self::SGL_OFFSET {
            return self.remote(len).map(Data::Keyed);
        }
        ensure(self.sgl.get() as u32 as usize == len, Status::SGL_LENGTH)?;
        let offset = usize::try_from(self.sgl_address.get()).ok();
        let rest = offset.and_then(|offset| in_capsule.get(offset..));
        let bytes = rest.ok_or(Status::SGL_OFFSET)?.get(..len);
        bytes.map(Data::InCapsule).ok_or(Status::SGL_LENGTH)
    }
}

/// The data of a Connect command.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct ConnectData {
    pub(crate) hostid: [u8; 16],
    pub(crate) cntlid: U16,
    _reserved: [u8; 238],
    pub(crate) subnqn: [u8; 256],
    pub(crate) hostnqn: [u8; 256],
    _reserved2: [u8; 256],
}

/// A completion queue entry.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Response {
    pub(crate) result: U64,
    pub(crate) sqhd: U16,
    pub(crate) sqid: U16,
    pub(crate) cid: U16,
    pub(crate) status: U16,
}

/// A status field without the phase tag, and the command-specific result that goes with it.
#[derive(Clone, Copy)]
pub(crate) struct Status(pub(crate) u16, pub(crate) u64);

impl Status {
    const DO_NOT_RETRY: u16 = 1 << 14;

    pub(crate) const SUCCESS: Self = Self(0, 0);
    pub(crate) const INVALID_OPCODE: Self = Self::error(0x01);
    pub(crate) const INVALID_FIELD: Self = Self::error(0x02);
    pub(crate) const INVALID_NAMESPACE: Self = Self::error(0x0b);
    pub(crate) const SEQUENCE_ERROR: Self = Self::error(0x0c);
    pub(crate) const SGL_LENGTH: Self = Self::error(0x0f);
    pub(crate) const SGL_TYPE: Self = Self::error(0x11);
    pub(crate) const SGL_OFFSET: Self = Self::error(0x16);
    pub(crate) const LBA_OUT_OF_RANGE: Self = Self::error(0x80);
    pub(crate) const EVENT_LIMIT: Self = Self::error(0x105);
    pub(crate) const INVALID_LOG_PAGE: Self = Self::error(0x109);
    pub(crate) const NOT_SAVEABLE: Self = Self::error(0x10d);
    pub(crate) const CONNECT_FORMAT: Self = Self::error(0x180);
    pub(crate) const CONNECT_BUSY: Self = Self(0x181, 0);
    pub(crate) const CONNECT_QID: Self = Self::invalid_parameter(false, 42);
    pub(crate) const CONNECT_SQSIZE: Self = Self::invalid_parameter(false, 44);
    pub(crate) const CONNECT_HOSTID: Self = Self::invalid_parameter(true, 0);
    pub(crate) const CONNECT_CNTLID: Self = Self::invalid_parameter(true, 16);
    pub(crate) const CONNECT_SUBNQN: Self = Self::invalid_parameter(true, 256);
    pub(crate) const CONNECT_HOSTNQN: Self = Self::invalid_parameter(true, 512);

    const fn error(code: u16) -> Self {
        Self(code | Self::DO_NOT_RETRY, 0)
    }

    /// Connect Invalid Parameters, with the offset by which the host names the parameter.
    const fn invalid_parameter(in_data: bool, offset: u64) -> Self {
        Self(
            0x182 | Self::DO_NOT_RETRY,
            ((in_data as u64) << 16) | offset,
        )
    }
}

impl From<Error> for Status {
    /// Internal Error, which the host may retry.
    fn from(_: Error) -> Self {
        Self(0x06, 0)
    }
}

pub(crate) fn ensure<E>(condition: bool, error: E) -> Result<(), E> {
    condition.then_some(()).ok_or(error)
}
