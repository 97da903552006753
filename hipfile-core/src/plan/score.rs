//! Which backend carries which bytes. Pure functions of plain data.

use std::fmt;
use std::ops::Range;

use crate::base::error::Direction;
use crate::device::memory::Place;
use crate::store::file::CachePolicy;

/// Early AIS drivers refuse anything finer, whatever the file system allows.
pub const MIN_DIRECT_ALIGN: usize = 4096;

/// The most bytes in one direct call. Early drivers fail past it.
pub const MAX_DIRECT_CALL: usize = hip_sys::ais::MAX_CALL;

/// Up to this size the page cache and its readahead serve a file better than the disk itself.
const SMALL: usize = 256 << 10;

/// A way for bytes to travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Between the disk and device memory, with no stop in host memory: AMD's AIS, or cuFile.
    Direct,
    /// Between a file and a pinned buffer, with no device involved.
    InPlace,
    /// Through our own pinned memory, with the disk and the link working at once.
    Staged,
}

impl Backend {
    pub(crate) const ALL: [Self; 3] = [Self::Direct, Self::InPlace, Self::Staged];
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::InPlace => "in place",
            Self::Staged => "staged",
        })
    }
}

macro_rules! reasons {
    ($($name:ident: $text:literal, $remedy:literal;)*) => {
        /// Why a backend does not carry some or all of a request.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = concat!("Because ", $text, ".")] $name,)*
        }

        impl Reason {
            pub(crate) const ALL: &[Self] = &[$(Self::$name),*];

            /// What to change, if anything, for the backend to take these bytes.
            pub fn remedy(self) -> &'static str {
                match self { $(Self::$name => $remedy,)* }
            }
        }

        impl fmt::Display for Reason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$name => $text,)* })
            }
        }
    };
}

reasons! {
    NoDirectIo: "the runtime has no direct storage path",
        "on AMD, install ROCm 7.2 or later; on NVIDIA, load the nvidia-fs module";
    DirectDisabled: "the direct path is turned off",
        "unset HIPFILE_FORCE_COMPAT_MODE, or change the device's direct mode";
    NoKernelSupport: "the kernel's GPU driver has no direct storage path",
        "install amdgpu-dkms 30.20.1 or later, on a kernel with CONFIG_PCI_P2PDMA, outside a virtual machine";
    NotDeviceMemory: "the buffer is not plain device memory", "use a device buffer";
    NoDirectDescriptor: "the file cannot be opened with O_DIRECT",
        "keep it on a local disk, under ext4 or XFS";
    FileSystem: "the file is not on XFS, ext4 with ordered journaling, or a block device",
        "move it to one of those, or set HIPFILE_UNSUPPORTED_FILE_SYSTEMS=true";
    Refused: "the driver has refused direct transfers between this file and this device",
        "use an NVMe disk with a peer-to-peer route to the GPU, and no RAID or LVM layer";
    Misaligned: "the file offset and the buffer address differ in alignment",
        "make them equal modulo the file's direct alignment, which is 4096 or more";
    PartialBlock: "the range starts or ends inside a block",
        "make the offset and the length multiples of the file's direct alignment";
    PastEnd: "the range passes the file's last whole block", "nothing: only that part is staged";
    CacheRequested: "the cache policy asks for the page cache", "use another CachePolicy";
    Cached: "the data is in the page cache, which is faster than the disk",
        "nothing, or use CachePolicy::Bypass";
    Small: "the range is small enough to be better served by the page cache",
        "open the file with O_DIRECT, or use CachePolicy::Bypass";
    Unproven: "no direct transfer could be tried on this file and buffer before a stream relied on one",
        "make one blocking transfer first";
    Ordered: "cuFile copies on streams of its own, which a stream must not wait for",
        "use a blocking or background request";
    Late: "the size and offsets are only read at the stream's turn",
        "register the stream with the three HIPFILE_STREAM_FIXED flags";
    NotHostMemory: "the buffer is not host memory", "nothing: this backend is for pinned buffers";
    HostMemory: "the buffer is host memory, which needs no staging", "nothing";
    Strict: "falling back from the direct path is turned off",
        "unset HIPFILE_ALLOW_COMPAT_MODE, or change the device's direct mode";
    BufferRefused: "the driver has refused direct transfers to this buffer's kind of memory",
        "allocate it with hipMalloc, not from a pool or an expandable segment";
}

/// A set of [`Reason`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reasons(u32);

impl Reasons {
    /// This set, with `reason` too if `applies`.
    #[inline]
    pub fn with(self, reason: Reason, applies: bool) -> Self {
        Self(self.0 | u32::from(applies) << reason as u32)
    }

    /// Both sets.
    #[inline]
    pub fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The reasons, the most basic first.
    pub fn iter(self) -> impl Iterator<Item = Reason> {
        Reason::ALL.iter().copied().filter(move |reason| self.0 >> *reason as u32 & 1 != 0)
    }
}

/// What is known of a file and a device together.
#[derive(Clone, Copy, Debug)]
pub struct Pairing {
    /// What rules out the direct path for every range.
    pub obstacles: Reasons,
    /// The file system's alignment for direct I/O, of offsets, lengths and addresses alike.
    pub align: usize,
    /// The caller's wish for the page cache.
    pub policy: CachePolicy,
    /// Whether it is direct or nothing.
    pub strict: bool,
    /// The file's length. Early drivers answer a read that passes it with EIO.
    pub file_len: u64,
}

/// What is known of one range.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    /// Its file and device.
    pub pairing: Pairing,
    /// Which way it moves.
    pub direction: Direction,
    /// Where its buffer is.
    pub place: Place,
    /// Where it starts in the file.
    pub offset: u64,
    /// Where it starts in the buffer.
    pub address: usize,
    /// Its size in bytes.
    pub len: usize,
}

/// A backend's answer to a range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Score {
    /// Higher is better. `None` is a refusal.
    pub value: Option<u8>,
    /// The bytes that it would carry, counted from the range's start.
    pub takes: Range<usize>,
    /// Why it would not carry the rest.
    pub reasons: Reasons,
}

impl Pairing {
    /// The alignment of a direct transfer.
    pub fn direct_align(&self) -> usize {
        self.align.max(MIN_DIRECT_ALIGN)
    }

    /// Whether the page cache may take bytes that could go direct.
    pub fn weighs_cache(&self) -> bool {
        self.policy == CachePolicy::Auto && !self.strict
    }
}

fn all_or_nothing(value: u8, len: usize, reasons: Reasons) -> Score {
    match reasons.is_empty() {
        true => Score { value: Some(value), takes: 0..len, reasons },
        false => Score { value: None, takes: 0..0, reasons },
    }
}

fn score_direct(&Facts { pairing, direction, place, offset, address, len }: &Facts) -> Score {
    let align = pairing.direct_align() as u64;
    let refusals = pairing
        .obstacles
        .with(Reason::NotDeviceMemory, place != Place::Device)
        .with(Reason::Misaligned, (offset ^ address as u64) & (align - 1) != 0)
        .with(Reason::CacheRequested, pairing.policy == CachePolicy::Use)
        .with(Reason::Small, pairing.weighs_cache() && len <= SMALL);

    let end = offset + len as u64;
    let limit = if direction == Direction::Read { end.min(pairing.file_len) } else { end };
    let (first, last) = ((offset + align - 1) & !(align - 1), limit & !(align - 1));
    let reasons = refusals
        .with(Reason::PartialBlock, (offset | end) & (align - 1) != 0)
        .with(Reason::PastEnd, limit < end);
    if !refusals.is_empty() || first >= last {
        return Score { value: None, takes: 0..0, reasons };
    }
    Score { value: Some(100), takes: (first - offset) as usize..(last - offset) as usize, reasons }
}

/// Scores a range. The best backend carries what it takes, and the next best the rest.
#[inline]
pub fn score(backend: Backend, facts: &Facts) -> Score {
    let (none, on_host) = (Reasons::default(), facts.place == Place::Host);
    match backend {
        Backend::Direct => score_direct(facts),
        Backend::InPlace => {
            all_or_nothing(50, facts.len, none.with(Reason::NotHostMemory, !on_host))
        }
        Backend::Staged => {
            // No direct call can read a file's last, partial block, so strict mode lets it by.
            let excused = none.with(Reason::PastEnd, true);
            let forbidden =
                facts.pairing.strict && score_direct(facts).reasons.and(excused) != excused;
            all_or_nothing(
                10,
                facts.len,
                none.with(Reason::HostMemory, on_host).with(Reason::Strict, forbidden && !on_host),
            )
        }
    }
}

/// Cuts the range that the direct backend takes into calls for `threads` threads. One MiB hides a
/// call's fixed cost.
pub fn direct_calls(
    takes: Range<usize>,
    align: usize,
    threads: usize,
    largest: usize,
) -> impl Iterator<Item = Range<usize>> {
    let step = (takes.len() / threads)
        .max(1 << 20)
        .min(largest.clamp(1, MAX_DIRECT_CALL / 2))
        .next_multiple_of(align);
    takes.clone().step_by(step).map(move |start| start..takes.end.min(start + step))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MIB: usize = 1 << 20;

    fn facts(offset: u64, address: usize, len: usize) -> Facts {
        let (obstacles, policy) = (Reasons::default(), CachePolicy::Bypass);
        let pairing = Pairing { obstacles, align: 512, policy, strict: false, file_len: u64::MAX };
        Facts { pairing, direction: Direction::Read, place: Place::Device, offset, address, len }
    }

    fn reasons(backend: Backend, facts: &Facts) -> Vec<Reason> {
        score(backend, facts).reasons.iter().collect()
    }

    #[test]
    fn an_aligned_middle_goes_direct_only_if_file_and_buffer_agree() {
        assert_eq!(score(Backend::Direct, &facts(1, 8193, MIB)).takes, 4095..MIB - 1);
        assert_eq!(score(Backend::Direct, &facts(512, 0, MIB)).value, None);
        assert_eq!(reasons(Backend::Direct, &facts(4096, 512, MIB)), [Reason::Misaligned]);
    }

    #[test]
    fn host_memory_goes_in_place() {
        let pinned = Facts { place: Place::Host, ..facts(0, 0, MIB) };
        assert_eq!(
            Backend::ALL.map(|backend| score(backend, &pinned).value),
            [None, Some(50), None]
        );
    }

    #[test]
    fn strict_mode_stages_nothing_but_the_end_of_the_file() {
        let strict = |mut facts: Facts, file_len| {
            facts.pairing = Pairing { strict: true, file_len, ..facts.pairing };
            reasons(Backend::Staged, &facts)
        };
        assert_eq!(strict(facts(0, 0, MIB + 1), u64::MAX), [Reason::Strict]);
        assert_eq!(strict(facts(0, 0, MIB), 5000), []);
    }

    proptest! {
        #[test]
        fn direct_calls_and_edges_cover_a_range_once_and_each_call_is_legal(
            offset in prop_oneof![0..1u64 << 40, (0..1u64 << 24).prop_map(|n| n << 16)],
            shift in prop_oneof![3 => (0..1usize << 20).prop_map(|n| n << 16), 1 => 0..1usize << 36],
            len in prop_oneof![0..20_000usize, 0..1usize << 34],
            room in prop_oneof![Just(u64::MAX / 2), 0..1u64 << 34],
            align in (9..17usize).prop_map(|bits| 1 << bits),
            threads in 1..17usize,
            largest in prop_oneof![Just(usize::MAX), 1usize << 20..1 << 25],
            direction in prop_oneof![Just(Direction::Read), Just(Direction::Write)],
        ) {
            let mut facts = Facts { direction, ..facts(offset, offset as usize + shift, len) };
            facts.pairing = Pairing { align, file_len: offset + room, ..facts.pairing };
            let Score { value, takes, reasons } = score(Backend::Direct, &facts);
            prop_assert!(takes.end <= len);
            prop_assert_eq!(value.is_some(), !takes.is_empty());
            prop_assert!(takes.len() == len || !reasons.is_empty());

            let (block, mut next) = (align.max(4096), takes.start);
            for call in direct_calls(takes.clone(), block, threads, largest) {
                prop_assert_eq!(call.start, next);
                next = call.end;
                prop_assert!((1..=MAX_DIRECT_CALL).contains(&call.len()));
                for value in [offset as usize + call.start, facts.address + call.start, call.len()] {
                    prop_assert_eq!(value % block, 0);
                }
                prop_assert!(direction == Direction::Write || call.end as u64 <= room);
            }
            prop_assert_eq!(next, takes.end);

            let reachable = if direction == Direction::Read { len.min(room as usize) } else { len };
            prop_assert!(shift % block != 0 || reachable - takes.len() < 2 * block, "only edges are left");
        }
    }
}
