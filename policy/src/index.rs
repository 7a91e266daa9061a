//! Finds the rules for a name or an address, in a time that does not grow with their number.

use std::net::Ipv4Addr;

use ahash::AHashMap;
use ipnet::Ipv4Net;

use crate::{HostName, HostPattern};

/// A rule's place in its policy.
pub type RuleId = usize;

/// A tree of labels, read from the right.
#[derive(Debug, Default)]
pub struct HostIndex {
    /// The children, by label as it is written, with its `*` if it has one.
    children: AHashMap<Box<str>, HostIndex>,
    /// For the children with a `*`: how many characters stand before and after it. A label is spelt each of these
    /// ways and looked up, so ten thousand patterns of one shape cost what one does.
    shapes: Vec<(usize, usize)>,
    /// The rules whose pattern ends here, and those that go on with `**`.
    here: Vec<RuleId>,
    below: Vec<RuleId>,
}

impl HostIndex {
    pub fn insert(&mut self, pattern: &HostPattern, rule: RuleId) {
        let (any_depth, labels) = pattern.parts();
        let mut node = self;
        for label in labels.rsplit('.') {
            let shape = label
                .split_once('*')
                .map(|(before, after)| (before.len(), after.len()));
            if let Some(shape) = shape
                && !node.shapes.contains(&shape)
            {
                node.shapes.push(shape);
            }
            node = node.children.entry(label.into()).or_default();
        }
        if any_depth {
            node.below.push(rule);
        } else {
            node.here.push(rule);
        }
    }

    /// Calls `found` with every rule whose pattern matches `name`.
    pub fn find(&self, name: &HostName, found: &mut impl FnMut(RuleId)) {
        self.descend(name.as_str(), found);
    }

    fn descend(&self, rest: &str, found: &mut impl FnMut(RuleId)) {
        if rest.is_empty() {
            return self.here.iter().copied().for_each(found);
        }
        self.below.iter().copied().for_each(&mut *found);
        let (rest, label) = rest.rsplit_once('.').unwrap_or(("", rest));
        if let Some(child) = self.children.get(label) {
            child.descend(rest, found);
        }
        for &(before, after) in self
            .shapes
            .iter()
            .filter(|(before, after)| before + after <= label.len())
        {
            let spelling = [&label[..before], "*", &label[label.len() - after..]].concat();
            if let Some(child) = self.children.get(spelling.as_str()) {
                child.descend(rest, found);
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct CidrIndex {
    ranges: AHashMap<Ipv4Net, Vec<RuleId>>,
    /// Bit `n` is set if a range has a prefix of `n`.
    prefixes: u64,
}

impl CidrIndex {
    pub fn insert(&mut self, range: Ipv4Net, rule: RuleId) {
        self.prefixes |= 1 << range.prefix_len();
        self.ranges.entry(range.trunc()).or_default().push(rule);
    }

    /// The rules whose range holds `address` and has a prefix of `shortest` or more, narrowest first.
    pub fn find(&self, address: Ipv4Addr, shortest: u8) -> impl Iterator<Item = RuleId> {
        let prefixes = (shortest..=32)
            .rev()
            .filter(|prefix| self.prefixes >> prefix & 1 == 1);
        prefixes
            .filter_map(move |prefix| {
                self.ranges
                    .get(&Ipv4Net::new_assert(address, prefix).trunc())
            })
            .flatten()
            .copied()
    }
}
