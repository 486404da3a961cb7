//! `struct maple_tree`, which maps ranges to objects.

use exoscope_memory::{ReadError, VirtAddr};

use crate::{Damage, Kernel, Missing};

/// A pointer to a node has the node's type in its low byte.
const NODE_TAG: u64 = 0xff;
const TYPE_SHIFT: u32 = 3;
const TYPE_MASK: u64 = 0xf;
/// The low bits of an entry are 0 for an object. At the root, they are 2 for a node.
const ENTRY_TAG: u64 = 3;
const INTERNAL: u64 = 2;
/// `MAPLE_HEIGHT_MAX`.
const MAX_HEIGHT: usize = 31;
/// No node of 256 bytes has more.
const MAX_SLOTS: u64 = 64;

pub(crate) struct MapleLayout {
    root: u64,
    word: u64,
    shapes: [Shape; 3],
}

/// One type of node. Each pivot is the last index of its slot, and the last slot has none.
struct Shape {
    number: u64,
    is_leaf: bool,
    pivots: u64,
    slots: u64,
    count: u64,
}

impl MapleLayout {
    pub fn resolve(kernel: &Kernel) -> Result<Self, Missing> {
        let shape = |name, structure, is_leaf| -> Result<Shape, Missing> {
            let node = kernel.structure(structure)?;
            let slots = node.require("slot")?;
            Ok(Shape {
                number: kernel.types().enumerator("maple_type", name)?,
                is_leaf,
                pivots: node.offset("pivot")?,
                slots: slots.offset(),
                count: slots.array()?.len.min(MAX_SLOTS),
            })
        };
        Ok(Self {
            root: kernel.offset("maple_tree.ma_root")?,
            word: kernel.word(),
            shapes: [
                shape("maple_leaf_64", "maple_range_64", true)?,
                shape("maple_range_64", "maple_range_64", false)?,
                shape("maple_arange_64", "maple_arange_64", false)?,
            ],
        })
    }

    /// Visits each object in the order of its range, up to any damage. `admit` bounds the nodes.
    ///
    /// A node's link to its parent is not tested, since a tree that is being changed has it wrong.
    pub fn walk(
        &self,
        word: &impl Fn(VirtAddr) -> Result<u64, ReadError>,
        tree: VirtAddr,
        mut admit: impl FnMut() -> Result<(), Damage>,
        mut visit: impl FnMut(VirtAddr) -> Result<(), Damage>,
    ) -> Result<(), Damage> {
        let root = word(tree + self.root)?;
        if root & ENTRY_TAG != INTERNAL {
            return if root == 0 { Ok(()) } else { visit(VirtAddr(root)) };
        }
        // Each pointer, with the node that holds it, its first and last index, and its depth.
        let mut pending = vec![(root, tree, 0, u64::MAX >> (64 - 8 * self.word), 1)];
        while let Some((pointer, from, mut first, last, depth)) = pending.pop() {
            admit()?;
            let node = VirtAddr(pointer & !NODE_TAG);
            let number = pointer >> TYPE_SHIFT & TYPE_MASK;
            let shape = self.shapes.iter().find(|shape| shape.number == number);
            let shape = shape.ok_or(Damage::Malformed(from))?;
            if depth > MAX_HEIGHT {
                return Err(Damage::Ring(node));
            }
            let siblings = pending.len();
            for slot in 0..shape.count {
                let has_pivot = slot + 1 < shape.count;
                let pivot =
                    if has_pivot { word(node + shape.pivots + slot * self.word)? } else { last };
                // The last slot in use may leave its pivot unset.
                let pivot = if pivot == 0 && slot > 0 { last } else { pivot };
                if pivot < first {
                    return Err(Damage::Malformed(node));
                }
                let entry = word(node + shape.slots + slot * self.word)?;
                if !shape.is_leaf {
                    pending.push((entry, node, first, pivot.min(last), depth + 1));
                } else if entry != 0 && entry & ENTRY_TAG == 0 {
                    visit(VirtAddr(entry))?;
                }
                if pivot >= last {
                    break;
                }
                first = pivot + 1;
            }
            pending[siblings..].reverse();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LEAF: Shape = Shape { number: 1, is_leaf: true, pivots: 8, slots: 128, count: 16 };
    const RANGE: Shape = Shape { number: 2, is_leaf: false, ..LEAF };
    const GAPS: Shape = Shape { number: 3, is_leaf: false, pivots: 8, slots: 80, count: 10 };
    const LAYOUT: MapleLayout = MapleLayout { root: 0, word: 8, shapes: [LEAF, RANGE, GAPS] };

    /// The words of a tree of these entries, with up to `fill` in a node. Its root is word 0.
    fn build(entries: &[u64], fill: usize, inner: &Shape, sets_last_pivot: bool) -> Vec<u64> {
        let mut words = vec![0; 32];
        let mut level: Vec<(u64, u64)> =
            entries.iter().copied().zip((4095..).step_by(4096)).collect();
        level.push((0, u64::MAX));
        let mut shape = &LEAF;
        while level.len() > 1 || shape.is_leaf {
            let add_node = |slots: &[(u64, u64)]| {
                let node = words.len();
                words.resize(node + 32, 0);
                for (slot, &(entry, pivot)) in slots.iter().enumerate() {
                    words[node + shape.slots as usize / 8 + slot] = entry;
                    let is_implied = slot > 0 && slot + 1 == slots.len() && !sets_last_pivot;
                    if slot + 1 < shape.count as usize && !is_implied {
                        words[node + 1 + slot] = pivot;
                    }
                }
                (node as u64 * 8 + shape.number * 8 + 6, slots[slots.len() - 1].1)
            };
            level = level.chunks(fill.min(shape.count as usize)).map(add_node).collect();
            shape = inner;
        }
        words[0] = level[0].0;
        words
    }

    fn walk(words: &[u64], limit: usize) -> (Vec<u64>, Result<(), Damage>) {
        let word =
            |at: VirtAddr| words.get(at.0 as usize / 8).copied().ok_or(ReadError::Unmapped(at));
        let (mut found, mut nodes) = (Vec::new(), 0..limit);
        let admit = || nodes.next().map(drop).ok_or(Damage::TooLong(limit));
        let outcome = LAYOUT.walk(&word, VirtAddr(0), admit, |object| {
            found.push(object.0);
            Ok(())
        });
        (found, outcome)
    }

    fn entries() -> impl Strategy<Value = Vec<u64>> {
        // A gap, a reserved range, or an object.
        let entry = prop_oneof![Just(0), Just(0x406), (1..1_u64 << 40).prop_map(|at| at * 8)];
        prop::collection::vec(entry, 0..600)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_object_is_visited_in_order(
            entries in entries(), fill in 2..=16_usize, has_gaps: bool, sets_last_pivot: bool,
        ) {
            let words = build(&entries, fill, if has_gaps { &GAPS } else { &RANGE }, sets_last_pivot);
            let objects = entries.into_iter().filter(|&entry| entry != 0 && entry % 8 == 0);
            prop_assert_eq!(walk(&words, words.len() / 32 - 1), (objects.collect(), Ok(())));
        }

        #[test]
        fn no_damage_takes_a_walk_past_its_limit(
            entries in entries(),
            copies in prop::collection::vec(any::<[prop::sample::Index; 2]>(), 1..40),
        ) {
            let mut words = build(&entries, 4, &GAPS, true);
            for [from, to] in copies {
                let len = words.len();
                words[to.index(len)] = words[from.index(len)];
            }
            prop_assert!(walk(&words, 10).0.len() <= 10 * 16);
            prop_assert_ne!(walk(&words, 1 << 20).1, Err(Damage::TooLong(1 << 20)));
        }
    }

    #[test]
    fn a_node_that_is_its_own_child_is_a_ring() {
        let mut words = build(&[8; 20], 16, &GAPS, true);
        let root = words[0];
        words[root as usize / 256 * 32 + 10] = root;
        assert_eq!(walk(&words, 1000).1, Err(Damage::Ring(VirtAddr(root & !NODE_TAG))));
    }
}
