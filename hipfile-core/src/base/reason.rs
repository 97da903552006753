//! Why a backend leaves bytes to another, and what a user can do about it.

use std::fmt;
use std::ops::BitOrAssign;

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

            /// What to change for the backend to take these bytes. It begins with "nothing" if no
            /// change is called for.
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
        "keep it on a local disk, under ext4 or XFS; with many files open, raise `ulimit -n`";
    FileSystem: "the file is not on XFS, ext4 with ordered journaling, or a block device",
        "move it to one of those, or set HIPFILE_UNSUPPORTED_FILE_SYSTEMS=true";
    Refused: "the driver has refused direct transfers between this file and this device",
        "use local NVMe disks with a peer-to-peer route to the GPU; on AMD, a recent driver also takes LVM, and RAID without parity";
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
    ByPath: "the file is named by its path, and is not open when the request is routed",
        "open it as a RegisteredFile";
    LendingOff: "lending is turned off, as it is by default on all but NVIDIA GPUs that pin pages",
        "set HIPFILE_LENDING=always, if `hipfile bench` shows that it is faster here";
    NotLendable: "only blocking and background reads of a file's page cache are lent",
        "nothing, or read without a stream and without CachePolicy::Bypass";
    Short: "the read is too short to be worth lending",
        "nothing, or read 64 MiB or more of a file at once, in ranges of 2 MiB or more";
    NotCached: "the data is not in the page cache", "nothing";
    CpusSuffice: "the CPUs stage faster than lending would", "nothing";
    GpuBusy: "the GPU is busy, or lately was, and letting go of lent pages would hold up its work",
        "read while it is idle, or set HIPFILE_LENDING=always";
    LendingRefused: "the driver has lately refused to pin a file's pages", "nothing";
    SizeLimit: "the write passes the process's limit on the size of a file", "raise `ulimit -f`";
    Remote: "the file is an object on a server", "nothing: its bytes come through host memory";
    SeveralGpus: "the process uses several GPUs, and letting go of lent pages could deadlock a collective",
        "nothing, or give each GPU a process of its own";
    CollectiveGroup: "the process has an NCCL group, and letting go of lent pages could deadlock a collective",
        "nothing, or load before the group is made";
}

/// A set of [`Reason`]s, as one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reasons(pub(crate) u64);

impl Reasons {
    pub(crate) const NONE: Self = Self(0);

    /// This set, with `reason` too if `applies`.
    #[inline]
    pub(crate) fn with(self, reason: Reason, applies: bool) -> Self {
        Self(self.0 | u64::from(applies) << reason as u32)
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// The reasons, the most basic first.
    #[inline]
    pub(crate) fn iter(self) -> impl Iterator<Item = Reason> {
        let mut bits = self.0;
        std::iter::from_fn(move || {
            let lowest = Reason::ALL.get(bits.trailing_zeros() as usize)?;
            bits &= bits - 1;
            Some(*lowest)
        })
    }
}

impl From<Reason> for Reasons {
    fn from(reason: Reason) -> Self {
        Self(1 << reason as u32)
    }
}

impl BitOrAssign for Reasons {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
