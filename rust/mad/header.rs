// SPDX-License-Identifier: GPL-2.0

//! Typed views of the headers at the start of a MAD.
//!
//! `of` and `of_mut` borrow a view from the bytes of a MAD. The fields are big-endian on the wire,
//! and the accessors convert them.

use crate::verbs::METHOD_RESP;
use kernel::prelude::*;

pub(super) const CLASS_SA: u8 = 0x03;
const CLASS_BM: u8 = 0x05;

const METHOD_GET: u8 = 0x01;
const METHOD_SET: u8 = 0x02;
const METHOD_SEND: u8 = 0x03;
const METHOD_TRAP: u8 = 0x05;
const METHOD_TRAP_REPRESS: u8 = 0x07;
pub(super) const METHOD_GET_TABLE: u8 = 0x12;
const METHOD_GET_TRACE_TABLE: u8 = 0x13;

const STATUS_BUSY: u16 = 1;

/// Defines a view of `$len` bytes at `$offset`, with a getter and a setter for each field.
macro_rules! view {
    (
        $(#[$doc:meta])*
        $view:ident[$offset:literal; $len:literal] {
            $($what:literal $get:ident, $set:ident: $type:ty = $at:literal;)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone)]
        #[repr(transparent)]
        pub struct $view([u8; $len]);

        impl $view {
            /// Borrows the view from a whole MAD. Fails with `EMSGSIZE` if `mad` is too short.
            #[inline]
            pub fn of(mad: &[u8]) -> Result<&Self> {
                Self::from_prefix(mad.get($offset..).unwrap_or_default())
            }

            #[inline]
            pub(crate) fn from_prefix(bytes: &[u8]) -> Result<&Self> {
                let bytes = bytes.first_chunk::<$len>();
                // SAFETY: `Self` is `repr(transparent)` over the array that `bytes` borrows.
                Ok(unsafe { &*core::ptr::from_ref(bytes.ok_or(EMSGSIZE)?).cast() })
            }

            /// Like [`Self::of`], for writing.
            #[inline]
            pub fn of_mut(mad: &mut [u8]) -> Result<&mut Self> {
                let bytes = mad.get_mut($offset..).and_then(<[u8]>::first_chunk_mut::<$len>);
                // SAFETY: `Self` is `repr(transparent)` over the array that `bytes` borrows.
                Ok(unsafe { &mut *core::ptr::from_mut(bytes.ok_or(EMSGSIZE)?).cast() })
            }

            $(
                #[doc = concat!("Returns the ", $what, ".")]
                #[inline]
                pub fn $get(&self) -> $type {
                    const_assert!(usize::saturating_add($at, size_of::<$type>()) <= $len);
                    <$type>::from_be_bytes(core::array::from_fn(|index| self.0[$at + index]))
                }

                #[doc = concat!("Sets the ", $what, ".")]
                #[inline]
                pub fn $set(&mut self, value: $type) -> &mut Self {
                    self.0[$at..$at + size_of::<$type>()].copy_from_slice(&value.to_be_bytes());
                    self
                }
            )*
        }
    };
}
pub(super) use view;

view! {
    /// The header that every MAD starts with.
    ///
    /// # Examples
    ///
    /// Fill in a header, and read it back:
    ///
    /// ```
    /// let mut mad = [0; 256];
    /// MadHeader::of_mut(&mut mad)?
    ///     .set_base_version(1)
    ///     .set_class(0x04)
    ///     .set_attribute_id(0x0012);
    /// assert_eq!(mad[16..18], [0x00, 0x12]);
    ///
    /// assert_eq!(MadHeader::of(&mad)?.class(), 0x04);
    /// assert_eq!(MadHeader::of(&mad[..23]).err(), Some(EMSGSIZE));
    /// ```
    MadHeader[0; 24] {
        "version of the MAD format" base_version, set_base_version: u8 = 0;
        "management class" class, set_class: u8 = 1;
        "version of the class" class_version, set_class_version: u8 = 2;
        "method, whose top bit marks a response" method, set_method: u8 = 3;
        "status" status, set_status: u16 = 4;
        "field that the class defines" class_specific, set_class_specific: u16 = 6;
        "transaction ID" transaction_id, set_transaction_id: u64 = 8;
        "attribute ID" attribute_id, set_attribute_id: u16 = 16;
        "attribute modifier" attribute_modifier, set_attribute_modifier: u32 = 20;
    }
}

view! {
    /// The header of the reliable multi-packet protocol, which follows the [`MadHeader`].
    RmppHeader[24; 12] {
        "version of RMPP" version, set_version: u8 = 0;
        "packet type" packet_type, set_packet_type: u8 = 1;
        "status" status, set_status: u8 = 3;
        "segment number" segment, set_segment: u32 = 4;
        "payload length, or in an ACK the last segment of the window"
            length_or_window, set_length_or_window: u32 = 8;
    }
}

view! {
    /// The header of the vendor classes 0x30 to 0x4f, which follows the [`RmppHeader`].
    VendorHeader[36; 4] {}
}

const FLAG_BITS: u32 = 3;
const FLAG_MASK: u8 = (1 << FLAG_BITS) - 1;

impl MadHeader {
    /// Returns whether the MAD is a response, by the rules of `ib_response_mad()`.
    pub(super) fn is_response(&self) -> bool {
        self.method() & METHOD_RESP != 0
            || self.method() == METHOD_TRAP_REPRESS
            || (self.class() == CLASS_BM && self.attribute_modifier() & 1 != 0)
    }

    /// Returns whether the responder has dropped the request, and asks for it again later.
    pub(super) fn is_busy(&self) -> bool {
        self.status() & STATUS_BUSY != 0
    }

    /// Takes the transaction ID of `request` and, unless this is a response already, the method
    /// that answers it.
    pub(super) fn make_response_to(&mut self, request: &Self) {
        self.set_transaction_id(request.transaction_id());
        if self.set_class(request.class()).is_response() {
            return;
        }
        let method = match (request.class(), request.method()) {
            (_, METHOD_SET) => METHOD_GET | METHOD_RESP,
            (_, METHOD_TRAP) => METHOD_TRAP_REPRESS,
            (CLASS_SA, METHOD_GET_TRACE_TABLE) => METHOD_GET_TABLE | METHOD_RESP,
            // The attribute modifier tells this class's response from its request.
            (CLASS_BM, METHOD_SEND) => {
                self.set_attribute_modifier(self.attribute_modifier() | 1);
                METHOD_SEND
            }
            (_, method) => method | METHOD_RESP,
        };
        self.set_method(method);
    }
}

impl RmppHeader {
    /// Returns the three flags: 1 for active, 2 for first and 4 for last.
    #[inline]
    pub fn flags(&self) -> u8 {
        self.0[2] & FLAG_MASK
    }

    /// Sets the flags to the low three bits of `flags`.
    #[inline]
    pub fn set_flags(&mut self, flags: u8) -> &mut Self {
        self.0[2] = self.0[2] & !FLAG_MASK | flags & FLAG_MASK;
        self
    }

    /// Returns the five-bit code of the response time.
    #[inline]
    pub fn response_time(&self) -> u8 {
        self.0[2] >> FLAG_BITS
    }

    /// Sets the response time to the low five bits of `code`.
    #[inline]
    pub fn set_response_time(&mut self, code: u8) -> &mut Self {
        self.0[2] = code << FLAG_BITS | self.flags();
        self
    }
}

impl VendorHeader {
    /// Returns the vendor's 24-bit IEEE identifier.
    #[inline]
    pub fn oui(&self) -> u32 {
        let [_reserved, high, middle, low] = self.0;
        u32::from_be_bytes([0, high, middle, low])
    }

    /// Sets the vendor's identifier to the low 24 bits of `oui`.
    #[inline]
    pub fn set_oui(&mut self, oui: u32) -> &mut Self {
        let [_, high, middle, low] = oui.to_be_bytes();
        self.0 = [self.0[0], high, middle, low];
        self
    }
}
