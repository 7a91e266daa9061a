//! A fair queue for the packets that a busy thread has read and not yet handled. Its lanes take turns.
//!
//! The kernel's queues are first come, first served, so there a look-up would wait behind another node's download. The
//! thread therefore empties them into this queue. As in RFC 8290, a lane that was idle goes first, and the longest lane
//! drops packets.

use std::collections::VecDeque;

use crate::offload::LONGEST_FRAME;

const LANES: usize = 1024;
/// A lane's turn is one full batch.
const QUANTUM: isize = 64 << 10;
/// The most weight that the backlog holds for a few lanes: some milliseconds of work at full speed.
const LIMIT: usize = 2 << 20;
/// Many busy lanes get more. With room for only a frame or two each, a fifth of what they sent would be dropped.
const LIMIT_OF_A_LANE: usize = 384 << 10;
const LIMIT_OF_ALL: usize = 12 << 20;

/// The cost of handling `bytes` in this many packets. Each packet has a fixed cost besides its length.
pub fn weight(bytes: usize, packets: usize) -> usize {
    bytes + 256 * packets.max(1)
}

pub struct Backlog<T> {
    lanes: Box<[Lane<T>]>,
    /// The lanes in their first turn, and those that have had one.
    fresh: VecDeque<usize>,
    busy: VecDeque<usize>,
    weight: usize,
    /// Buffers to use again, by the power of two that they hold.
    spare: [Vec<Box<[u8]>>; 17],
}

struct Lane<T> {
    items: VecDeque<Item<T>>,
    weight: usize,
    /// What is left of the lane's turn, while the lane is in line.
    credit: Option<isize>,
}

struct Item<T> {
    label: T,
    buffer: Box<[u8]>,
    len: usize,
    weight: usize,
}

impl<T> Default for Backlog<T> {
    fn default() -> Self {
        let lanes = (0..LANES)
            .map(|_| Lane {
                items: VecDeque::new(),
                weight: 0,
                credit: None,
            })
            .collect();
        Self {
            lanes,
            fresh: VecDeque::new(),
            busy: VecDeque::new(),
            weight: 0,
            spare: Default::default(),
        }
    }
}

impl<T> Backlog<T> {
    pub fn is_empty(&self) -> bool {
        self.weight == 0
    }

    /// Takes the first `len` bytes of `source`, which has room for a frame. Items with the same `key` stay in order.
    pub fn push(
        &mut self,
        key: u32,
        label: T,
        (source, len): (&mut Box<[u8]>, usize),
        weight: usize,
    ) {
        let room = if len > 1 << 15 {
            LONGEST_FRAME
        } else {
            len.next_power_of_two()
        };
        let mut buffer = self.spare[room.ilog2() as usize]
            .pop()
            .unwrap_or_else(|| vec![0; room].into());
        if room == source.len() {
            std::mem::swap(&mut buffer, source);
        } else {
            buffer[..len].copy_from_slice(&source[..len]);
        }

        // Fibonacci hashing, which keeps neighbouring addresses apart.
        let index = (key.wrapping_mul(0x9e37_79b9) >> (32 - LANES.ilog2())) as usize;
        let lane = &mut self.lanes[index];
        lane.items.push_back(Item {
            label,
            buffer,
            len,
            weight,
        });
        lane.weight += weight;
        self.weight += weight;
        if lane.credit.is_none() {
            lane.credit = Some(QUANTUM);
            self.fresh.push_back(index);
        }
        let limit =
            ((self.fresh.len() + self.busy.len()) * LIMIT_OF_A_LANE).clamp(LIMIT, LIMIT_OF_ALL);
        // When lanes leave and the limit falls, the backlog shrinks by degrees.
        let limit = limit.max(self.weight.saturating_sub(2 * weight));
        while self.weight > limit {
            let in_line = self.fresh.iter().chain(&self.busy).copied();
            let longest = in_line
                .max_by_key(|index| self.lanes[*index].weight)
                .unwrap_or(index);
            self.take(longest, |_, _| {});
        }
    }

    /// Hands over items that weigh about `budget`.
    pub fn serve(&mut self, mut budget: usize, mut each: impl FnMut(T, &mut [u8])) {
        while budget > 0 {
            let is_fresh = !self.fresh.is_empty();
            let line = if is_fresh {
                &mut self.fresh
            } else {
                &mut self.busy
            };
            let Some(&index) = line.front() else { return };
            let lane = &mut self.lanes[index];
            match lane.credit {
                Some(credit @ 1..) if !lane.items.is_empty() => {
                    let weight = self.take(index, &mut each);
                    self.lanes[index].credit = Some(credit - weight as isize);
                    budget = budget.saturating_sub(weight);
                }
                // A fresh lane goes to the back even when empty, or by pausing it could be fresh for ever.
                credit => {
                    line.pop_front();
                    if is_fresh || !lane.items.is_empty() {
                        lane.credit = Some(credit.unwrap_or(0).min(0) + QUANTUM);
                        self.busy.push_back(index);
                    } else {
                        lane.credit = None;
                    }
                }
            }
        }
    }

    /// Gives back the memory of a burst that is over.
    pub fn trim(&mut self) {
        self.spare = Default::default();
        self.lanes
            .iter_mut()
            .filter(|lane| lane.credit.is_none())
            .for_each(|lane| lane.items.shrink_to_fit());
    }

    /// Removes a lane's oldest item, and returns its weight.
    fn take(&mut self, index: usize, with: impl FnOnce(T, &mut [u8])) -> usize {
        let Some(Item {
            label,
            mut buffer,
            len,
            weight,
        }) = self.lanes[index].items.pop_front()
        else {
            return 0;
        };
        self.lanes[index].weight -= weight;
        self.weight -= weight;
        with(label, &mut buffer[..len]);
        self.spare[buffer.len().ilog2() as usize].push(buffer);
        weight
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static FRAME: [u8; 60_000] = [7; 60_000];

    fn push<T>(backlog: &mut Backlog<T>, key: u32, label: T, bytes: &[u8]) {
        let mut source: Box<[u8]> = vec![0; LONGEST_FRAME].into();
        source[..bytes.len()].copy_from_slice(bytes);
        backlog.push(key, label, (&mut source, bytes.len()), bytes.len().max(1));
        assert_eq!(source.len(), LONGEST_FRAME);
    }

    fn served<T>(backlog: &mut Backlog<T>, budget: usize) -> Vec<T> {
        let mut labels = Vec::new();
        backlog.serve(budget, |label, _| labels.push(label));
        labels
    }

    #[test]
    fn a_look_up_passes_the_downloads_that_fill_the_backlog() {
        let mut backlog = Backlog::default();
        (0..1000).for_each(|number| push(&mut backlog, number % 5, "download", &FRAME));
        served(&mut backlog, 10 * FRAME.len());
        (0..1000).for_each(|number| push(&mut backlog, number % 5, "download", &FRAME));
        push(&mut backlog, 5, "look-up", &[0; 80]);
        (0..1000).for_each(|number| push(&mut backlog, number % 5, "download", &FRAME));
        assert_eq!(served(&mut backlog, 1), ["look-up"]);
        assert_eq!(
            served(&mut backlog, usize::MAX).len(),
            6 * LIMIT_OF_A_LANE / FRAME.len()
        );
        assert!(backlog.is_empty());
    }

    #[test]
    fn the_backlog_grows_with_its_lanes_and_only_so_far() {
        for (lanes, limit) in [(1, LIMIT), (1000, LIMIT_OF_ALL)] {
            let mut backlog = Backlog::default();
            (0..2000).for_each(|number| push(&mut backlog, number % lanes, (), &FRAME));
            assert_eq!(served(&mut backlog, usize::MAX).len(), limit / FRAME.len());
        }
    }

    #[test]
    fn lanes_get_equal_bytes_whatever_they_offer() {
        let mut backlog = Backlog::default();
        let mut bytes = [0_usize; 3];
        for _ in 0..1000 {
            for (lane, count, len) in [(0, 20, 60_000), (1, 2, 60_000), (2, 20, 6000)] {
                (0..count).for_each(|_| push(&mut backlog, lane as u32, lane, &FRAME[..len]));
            }
            backlog.serve(128 << 10, |lane, frame| bytes[lane] += frame.len());
        }
        assert!(
            bytes.iter().max().unwrap() * 95 < bytes.iter().min().unwrap() * 100,
            "{bytes:?}"
        );
    }

    #[test]
    fn under_the_limit_each_lane_comes_out_whole_and_in_order() {
        let mut backlog = Backlog::default();
        let mut sent = vec![vec![]; 7];
        let mut came = vec![vec![]; 7];
        for number in 0..500_usize {
            let lane = number * number % 7;
            let bytes = vec![number as u8; number * 7919 % 60_000];
            push(&mut backlog, lane as u32, lane, &bytes);
            sent[lane].push(bytes);
            if number % 16 == 0 {
                backlog.serve(500_000, |lane, bytes| came[lane].push(bytes.to_vec()));
                backlog.trim();
            }
        }
        backlog.serve(usize::MAX, |lane, bytes| came[lane].push(bytes.to_vec()));
        assert!(sent == came);
    }
}
