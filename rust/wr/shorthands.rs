// SPDX-License-Identifier: GPL-2.0

//! The methods of [`Queue`] that post one common request on a [`Buffer`].

use super::{
    expose::expose,
    rdma::{read, write},
    send::{send, send_to},
};
use crate::{
    mr::{
        failed::Failed,
        fast_reg::{exposed::Exposed, set::Mapped},
    },
    verbs::{Buffer, Destination, Queue, Refused, Remote},
};
use kernel::prelude::*;

/// Shorthands for [`Queue::post`].
impl Queue {
    /// Posts a [`wr::send`](send()) of `buffer`.
    pub fn send(
        &self,
        buffer: Buffer,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        self.post(send(buffer), done)
    }

    /// Posts a [`wr::send`](send()) of `buffer` that invalidates the peer's `rkey`.
    pub fn send_and_invalidate(
        &self,
        buffer: Buffer,
        rkey: u32,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        self.post(send(buffer).invalidate(rkey), done)
    }

    /// Posts a [`wr::send_to`](send_to()) of `buffer`.
    pub fn send_to(
        &self,
        buffer: Buffer,
        to: &Destination<'_>,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        self.post(send_to(buffer, to), done)
    }

    /// Posts a [`wr::write`](write()) of `buffer`.
    pub fn write(
        &self,
        buffer: Buffer,
        into: Remote,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        self.post(write(buffer, into), done)
    }

    /// Posts a [`wr::read`](read()) into `buffer`.
    pub fn read(
        &self,
        buffer: Buffer,
        from: Remote,
        done: impl FnOnce(Result, Buffer) + Send + 'static,
    ) -> Result<(), Refused<Buffer>> {
        self.post(read(buffer, from), done)
    }

    /// Posts a [`wr::expose`](expose()) of `mapped`, chained to a send of `message`.
    pub fn send_exposing<M: Send + 'static>(
        &self,
        mapped: Mapped<M>,
        message: Buffer,
        done: impl FnOnce(Result<Exposed<M>, Failed<M>>, Buffer) + Send + 'static,
    ) -> Result<(), Refused<(Mapped<M>, Buffer)>> {
        let chain = (expose(mapped), send(message));
        self.post(chain, |_, (exposed, message)| done(exposed, message))
    }
}
