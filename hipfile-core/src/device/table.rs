//! The argument of the copy kernel, as `kernels/copy.c` lays it out. It travels in the launch
//! itself, so no memory has to be kept for it.

use bytemuck::{Pod, Zeroable};

/// One range.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    /// Its device address.
    pub address: u64,
    /// Its place in the pinned block.
    pub staged_at: u32,
    /// Its size in bytes.
    pub len: u32,
}

/// The grid's width says how many rows are in use.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Table {
    /// Where the device sees the pinned block.
    pub block: u64,
    /// One to copy from the block to the device, and zero for the other way.
    pub to_device: u64,
    /// Zero, or where the device sees two words: what to add to each address, and the address,
    /// before that is added, at which to stop.
    pub late: u64,
    /// The ranges.
    pub rows: [Row; Table::ROWS],
}

impl Table {
    /// As many as fit in the 4 KiB that a launch carries.
    pub const ROWS: usize = 254;
}

const _: () = assert!(size_of::<Table>() == 4088);
