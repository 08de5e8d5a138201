//! A node's part of the hash space, on a ring.

use crate::HashRange;

/// The deepest ring.
pub const RING_MAX: u32 = 16;

/// The hashes whose `ring` highest bits are those of `coordinate`.
pub fn slice(coordinate: u32, ring: u32) -> HashRange {
    let free_bits = u32::MAX >> ring;
    HashRange { min: coordinate & !free_bits, max: coordinate | free_bits }
}

/// What a node has at `ring`, and not at the next one out.
pub fn far_half(coordinate: u32, ring: u32) -> HashRange {
    slice(coordinate ^ (1 << (31 - ring)), ring + 1)
}

/// The parts of `whole` below and above `part`.
pub fn outside(whole: HashRange, part: HashRange) -> impl Iterator<Item = HashRange> {
    let below = part.min.checked_sub(1).map(|max| HashRange { min: 0, max });
    let above = part.max.checked_add(1).map(|min| HashRange { min, max: u32::MAX });
    below.into_iter().chain(above).filter_map(move |side| side.intersection(whole))
}
