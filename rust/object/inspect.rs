// SPDX-License-Identifier: GPL-2.0

//! The tree as text: for debugfs, and for the log when a teardown is stuck.

use super::{node::Phase, Node};
use crate::sys::debugfs::{Item, Report};
use core::iter::successors;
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

/// One line for each object, indented by its level.
pub(crate) struct Objects;

impl Report<Node> for Objects {
    const NAME: &'static CStr = c"objects";

    fn write(node: &Node, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = successors(node.parent(), |node| node.parent())
            .skip(1)
            .count();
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
    }
}

/// One line for each object that has counters.
pub(crate) struct Stats;

impl Report<Node> for Stats {
    const NAME: &'static CStr = c"stats";

    fn write(node: &Node, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = None;
        if let Some(resource) = node.resource() {
            resource.counters(&mut |name, value| {
                let so_far = line.unwrap_or_else(|| f.write_fmt(fmt!("{}", node)));
                line = Some(so_far.and_then(|()| write!(f, " {name}={value}")));
            });
        }
        line.map_or(Ok(()), |line| line.and_then(|()| writeln!(f)))
    }
}

/// Each object comes before its children, and those oldest first.
impl Item for Node {
    fn next(&self) -> Option<Arc<Self>> {
        self.child_after(0).or_else(|| {
            successors(Some(self), |node| node.parent())
                .find_map(|node| node.parent()?.child_after(node.id))
        })
    }
}

impl Node {
    fn parent(&self) -> Option<&Node> {
        self.above.first().map(|node| &**node)
    }

    fn child_after(&self, id: u64) -> Option<Arc<Node>> {
        successors(self.oldest_from(id + 1), |node| {
            self.oldest_from(node.id + 1)
        })
        .find(|node| node.is_child_of(self))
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
        let (phase, callers) = (self.state.lock().phase, self.active.users());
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
        for node in self.dependents() {
            node.name_culprits(named);
        }
    }
}
