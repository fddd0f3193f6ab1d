// SPDX-License-Identifier: GPL-2.0

//! The tree as text: for debugfs, and for the log when a teardown is stuck.

use super::{node::Phase, Node};
use crate::sys::debugfs::Report;
use kernel::{
    fmt,
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// Keeps a stuck teardown of a large tree from flooding the log.
const MAX_CULPRITS: usize = 16;

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_fmt(fmt!(
            "{} id={} owner={}",
            self.name,
            self.id,
            self.owner.name()
        ))
    }
}

pub(crate) struct Objects;

impl Report<Node> for Objects {
    const NAME: &'static CStr = c"objects";

    fn write(root: &Node, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        root.print_objects(f)
    }
}

pub(crate) struct Stats;

impl Report<Node> for Stats {
    const NAME: &'static CStr = c"stats";

    fn write(root: &Node, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        root.print_counters(f)
    }
}

impl Node {
    /// Prints one line for each object below this one, indented by its level.
    fn print_objects(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.walk(0, &mut |node, level| {
            let phase = node.state.lock().phase.name();
            let holds = node.holds.load(Relaxed);
            write!(f, "{:1$}", "", level * 2)?;
            f.write_fmt(fmt!("{} state={} refs={}", node, phase, holds))?;
            for (index, used) in node.above.iter().skip(1).enumerate() {
                write!(f, "{}{}", if index == 0 { " uses=" } else { "," }, used.id)?;
            }
            if let Some(resource) = node.resource() {
                resource.describe(f)?;
            }
            writeln!(f)
        })
    }

    /// Prints one line for each object below this one that has counters.
    fn print_counters(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.walk(0, &mut |node, _| {
            let mut line = None;
            if let Some(resource) = node.resource() {
                resource.counters(&mut |name, value| {
                    let so_far = line.unwrap_or_else(|| f.write_fmt(fmt!("{}", node)));
                    line = Some(so_far.and_then(|()| write!(f, " {name}={value}")));
                });
            }
            line.map_or(Ok(()), |line| line.and_then(|()| writeln!(f)))
        })
    }

    /// Visits the descendants, each before its children, oldest first.
    fn walk(
        &self,
        level: usize,
        visit: &mut dyn FnMut(&Node, usize) -> fmt::Result,
    ) -> fmt::Result {
        let mut from = 0;
        while let Some(node) = self.oldest_from(from) {
            from = node.id + 1;
            if node.is_child_of(self) {
                visit(&node, level)?;
                node.walk(level + 1, visit)?;
            }
        }
        Ok(())
    }

    fn oldest_from(&self, id: u64) -> Option<Arc<Node>> {
        let state = self.state.lock();
        Some(state.below.cursor_lower_bound(&id)?.current().1.clone())
    }

    pub(super) fn report_stuck(&self) {
        pr_warn!("teardown of {} is stuck, and goes on waiting\n", self);
        let mut named = KVec::new();
        self.name_culprits(&mut named);
    }

    fn name_culprits(&self, named: &mut KVec<u64>) {
        if named.len() >= MAX_CULPRITS || named.contains(&self.id) {
            return;
        }
        let (phase, callers) = (self.state.lock().phase, self.gate.users());
        if callers != 0 || matches!(phase, Phase::Stopping | Phase::Releasing) {
            pr_warn!(
                "held up by {} state={} callers={}\n",
                self,
                phase.name(),
                callers
            );
            // Without memory, an object may be named twice.
            let _ = named.push(self.id, GFP_NOWAIT);
        }
        for node in self.below() {
            node.name_culprits(named);
        }
    }
}
