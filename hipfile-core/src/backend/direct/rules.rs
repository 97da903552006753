//! Which bytes of a range may go direct, and in which calls. Pure functions of plain data.

use std::ops::Range;

use crate::base::{Reason, Reasons};
use crate::plan::Span;

/// Early AIS drivers refuse anything finer, whatever the file system allows.
pub(super) const MIN_ALIGN: usize = 4096;

/// The most bytes in one direct call. Early drivers fail past it.
const MAX_CALL: usize = hip_sys::ais::MAX_CALL;

/// A call of this size hides its fixed cost.
const MIN_CALL: usize = 1 << 20;

/// Up to this size the page cache and its readahead serve a file better than the disk itself.
const SMALL: usize = 256 << 10;

/// What holds for every range of one file.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    /// What rules out the direct path altogether.
    pub(super) obstacles: Reasons,
    /// Of offsets, lengths and addresses alike. It is a power of two, and at least [`MIN_ALIGN`].
    pub(super) align: usize,
    /// Whether the page cache may take bytes that could go direct.
    pub(super) weighs_cache: bool,
    /// No read may pass this: early drivers answer one with EIO.
    pub(super) file_len: u64,
}

/// The whole blocks of a range that may go direct.
#[derive(Debug)]
pub(super) struct Middle {
    /// Counted from the range's start.
    pub(super) bytes: Range<usize>,
    /// Why the rest may not.
    pub(super) reasons: Reasons,
}

impl Rules {
    pub(super) fn middle(&self, span: Span) -> Middle {
        let Span { offset, address, len, .. } = span;
        let mask = self.align as u64 - 1;
        let refusals = self
            .obstacles
            .with(Reason::Misaligned, (offset ^ address as u64) & mask != 0)
            .with(Reason::Small, self.weighs_cache && len <= SMALL);
        let end = offset + len as u64;
        let reasons = refusals
            .with(Reason::PartialBlock, (offset | end) & mask != 0)
            .with(Reason::PastEnd, self.file_len < end);
        let first = (offset + mask) & !mask;
        let last = end.min(self.file_len) & !mask;
        if !refusals.is_empty() || first >= last {
            return Middle { bytes: 0..0, reasons };
        }
        Middle { bytes: (first - offset) as usize..(last - offset) as usize, reasons }
    }

    /// Cuts a middle into calls for `threads` threads, each of about `largest` bytes at most.
    pub(super) fn calls(
        &self,
        middle: Range<usize>,
        threads: usize,
        largest: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let step = (middle.len() / threads).max(MIN_CALL).min(largest.clamp(1, MAX_CALL / 2));
        let step = step.next_multiple_of(self.align);
        middle.clone().step_by(step).map(move |start| start..middle.end.min(start + step))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MIB: usize = 1 << 20;
    const RULES: Rules = Rules {
        obstacles: Reasons::NONE,
        align: MIN_ALIGN,
        weighs_cache: false,
        file_len: u64::MAX,
    };

    fn span(offset: u64, address: usize, len: usize) -> Span {
        Span { entry: 0, store: 0, offset, address, len }
    }

    #[test]
    fn an_aligned_middle_goes_direct_only_if_file_and_buffer_agree() {
        assert_eq!(RULES.middle(span(1, 8193, MIB)).bytes, 4095..MIB - 1);
        assert!(RULES.middle(span(512, 0, MIB)).bytes.is_empty());
        assert_eq!(RULES.middle(span(4096, 512, MIB)).reasons, Reason::Misaligned.into());
    }

    #[test]
    fn the_end_of_the_file_is_the_only_reason_for_an_aligned_read_past_it() {
        let middle = Rules { file_len: 5000, ..RULES }.middle(span(0, 0, MIB));
        assert_eq!(middle.bytes, 0..4096);
        assert_eq!(middle.reasons, Reason::PastEnd.into());
    }

    proptest! {
        #[test]
        fn direct_calls_and_edges_cover_a_range_once_and_each_call_is_legal(
            offset in prop_oneof![0..1u64 << 40, (0..1u64 << 24).prop_map(|n| n << 16)],
            shift in prop_oneof![3 => (0..1usize << 20).prop_map(|n| n << 16), 1 => 0..1usize << 36],
            len in prop_oneof![0..20_000usize, 0..1usize << 34],
            room in prop_oneof![Just(u64::MAX / 2), 0..1u64 << 34],
            align in (12..17usize).prop_map(|bits| 1usize << bits),
            threads in 1..17usize,
            largest in prop_oneof![Just(usize::MAX), 1usize << 20..1 << 25],
        ) {
            let rules = Rules { align, file_len: offset + room, ..RULES };
            let address = offset as usize + shift;
            let Middle { bytes, reasons } = rules.middle(span(offset, address, len));
            prop_assert!(bytes.end <= len);
            prop_assert!(bytes.len() == len || !reasons.is_empty());

            let mut next = bytes.start;
            for call in rules.calls(bytes.clone(), threads, largest) {
                prop_assert_eq!(call.start, next);
                next = call.end;
                prop_assert!((1..=MAX_CALL).contains(&call.len()));
                for value in [offset as usize + call.start, address + call.start, call.len()] {
                    prop_assert_eq!(value % align, 0);
                }
                prop_assert!(call.end as u64 <= room);
            }
            prop_assert_eq!(next, bytes.end);

            let reachable = len.min(room as usize);
            prop_assert!(shift % align != 0 || reachable - bytes.len() < 2 * align, "only edges are left");
        }
    }
}
