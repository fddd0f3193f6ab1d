// SPDX-License-Identifier: GPL-2.0

//! Tests of clients, domains, queues and connections, as a ULP in safe Rust.

mod connections;
mod contexts;
mod dma;
mod lifecycle;
mod promises;
mod queues;
#[path = "../common/rig.rs"]
mod rig;

use rig::*;

test_module!("ibal_verbs_rust_kunit", "Tests of ibal's verbs");

/// Outcomes of operations, with their buffers.
type Outcomes = Mailbox<(Result, Buffer)>;

fn into<T: 'static>(outcomes: &Outcomes) -> impl FnOnce(Result<T>, Buffer) + Send + 'static {
    let post = outcomes.sender();
    move |outcome, buffer| post((outcome.map(drop), buffer))
}
