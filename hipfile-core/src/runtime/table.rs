//! The argument of the copy kernel, as `kernels/copy.c` lays it out. It travels in the launch
//! itself, so no memory has to be kept for it.

use bytemuck::{Pod, Zeroable};

/// One range.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Row {
    /// Its device address.
    pub(crate) address: u64,
    /// Its place in the pinned block.
    pub(crate) staged_at: u32,
    pub(crate) len: u32,
}

/// The grid's width says how many rows are in use.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Table {
    /// Where the device sees the pinned block.
    pub(crate) block: u64,
    pub(crate) to_device: u64,
    /// Zero, or where the device sees two words: what to add to each address, and the address,
    /// before that is added, at which to stop.
    pub(crate) late: u64,
    pub(crate) rows: [Row; Table::ROWS],
}

impl Table {
    /// As many as fit in the 4 KiB that a launch carries.
    pub(crate) const ROWS: usize = 254;
}

const _: () = assert!(size_of::<Table>() == 4088);
