//! Whether what a process holds is flat over a run.

use crate::Process;

/// A sample for each round.
#[derive(Default)]
pub struct Samples {
    memory: Vec<f64>,
    descriptors: Vec<f64>,
}

impl Samples {
    pub fn take(&mut self, process: &Process) {
        self.memory.push(process.own_mib());
        self.descriptors.push(process.descriptors() as f64);
    }

    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// The medians, early and late.
    pub fn memory(&self) -> [f64; 2] {
        early_and_late(&self.memory).map(|sorted| sorted[sorted.len() / 2])
    }

    /// The lowest, early and late: work in hand only adds to the count, and a leak raises its floor.
    pub fn descriptors(&self) -> [f64; 2] {
        early_and_late(&self.descriptors).map(|sorted| sorted[0])
    }
}

/// The second quarter and the last, sorted. In the first, caches and pools are still filling.
fn early_and_late(samples: &[f64]) -> [Vec<f64>; 2] {
    let quarter = samples.len().div_ceil(4);
    [samples.len() / 4, samples.len() - quarter].map(|start| {
        let mut part = samples[start..][..quarter].to_vec();
        part.sort_by(f64::total_cmp);
        part
    })
}

#[cfg(test)]
#[test]
fn a_leak_shows_and_warming_up_and_bursts_do_not() {
    let of = |value: fn(u32) -> u32| {
        let values: Vec<f64> = (0..100).map(|round| value(round).into()).collect();
        let samples = Samples {
            memory: values.clone(),
            descriptors: values,
        };
        [samples.memory(), samples.descriptors()].map(|[early, late]| late - early)
    };
    assert_eq!(of(|round| round), [50.0; 2]);
    assert_eq!(
        of(|round| round.min(20) + if round % 7 == 0 { round } else { 0 }),
        [0.0; 2]
    );
}
