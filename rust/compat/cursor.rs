// SPDX-License-Identifier: GPL-2.0

//! Cursors on a shared `RBTree`. Needless from Linux 6.19.

use core::{mem::ManuallyDrop, ptr};
use kernel::rbtree::{self, RBTree};

pub struct Cursor<'a, K, V> {
    current: (&'a K, &'a V),
    prev: Option<(&'a K, &'a V)>,
}

impl<'a, K, V> Cursor<'a, K, V> {
    /// Runs `find`, which must not change the tree, on a copy of its root.
    fn new(
        tree: &'a RBTree<K, V>,
        find: impl FnOnce(&mut RBTree<K, V>) -> Option<rbtree::Cursor<'_, K, V>>,
    ) -> Option<Self> {
        // SAFETY: The copy is never dropped, and only serves to read nodes.
        let mut root = ManuallyDrop::new(unsafe { ptr::read(tree) });
        let cursor = find(&mut root)?;
        let extend = |(key, value): (&K, &V)| {
            // SAFETY: The nodes belong to `tree`, which is borrowed for `'a`.
            unsafe { (&*ptr::from_ref(key), &*ptr::from_ref(value)) }
        };
        Some(Self {
            current: extend(cursor.current()),
            prev: cursor.peek_prev().map(extend),
        })
    }

    pub fn current(&self) -> (&'a K, &'a V) {
        self.current
    }

    pub fn peek_prev(&self) -> Option<(&'a K, &'a V)> {
        self.prev
    }
}

/// These take `&self`, so they take precedence over the tree's own methods.
pub trait SharedCursors<K, V> {
    fn cursor_back(&self) -> Option<Cursor<'_, K, V>>;
    fn cursor_lower_bound(&self, key: &K) -> Option<Cursor<'_, K, V>>;
}

impl<K: Ord, V> SharedCursors<K, V> for RBTree<K, V> {
    fn cursor_back(&self) -> Option<Cursor<'_, K, V>> {
        Cursor::new(self, |root| RBTree::cursor_back(root))
    }

    fn cursor_lower_bound(&self, key: &K) -> Option<Cursor<'_, K, V>> {
        Cursor::new(self, |root| RBTree::cursor_lower_bound(root, key))
    }
}
