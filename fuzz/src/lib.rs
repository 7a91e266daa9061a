//! What the fuzz targets share: their seeds, a bound on memory, and checks of YAML and of packets.

pub mod nodes;
pub mod seeds;
pub mod wire;

use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Panics if `work` at any moment holds more than `limit` bytes.
#[track_caller]
pub fn within_memory<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    let outcome = work();
    let taken = HEAP.peak_usage().saturating_sub(before);
    assert!(
        taken <= limit,
        "it took {taken} bytes, and may take {limit}"
    );
    outcome
}
