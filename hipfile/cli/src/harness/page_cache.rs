//! Puts the input in the page cache, and takes it out.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use rustix::fs::{Advice, fadvise};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::input::{BLOCK, Input, each_block};

impl Input {
    /// Brings the whole file into the page cache.
    pub fn warm(&self) -> Result<()> {
        let file = File::open(&self.path)?;
        each_block(self.len, BLOCK, |block, at| Ok(file.read_exact_at(block, at as u64)?))
    }

    /// Drops the file from the page cache. It is an error if that does not work, as when some
    /// process has it mapped, since cached reads would then pass for cold ones.
    pub fn evict(&self) -> Result<()> {
        const TMPFS: u64 = 0x0102_1994;
        let file = File::open(&self.path)?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
        let has_no_disk = rustix::fs::fstatfs(&file)?.f_type as u64 == TMPFS;
        ensure!(has_no_disk || self.cached_share()? < 0.5, "the input stays in the page cache");
        Ok(())
    }

    /// The share of the file that the page cache has. Asking changes nothing.
    pub fn cached_share(&self) -> Result<f64> {
        let file = File::open(&self.path)?;
        let mut states = vec![0u8; self.len.div_ceil(rustix::param::page_size())];
        // SAFETY: the mapping is new and never touched, and there is a state for each of its pages.
        unsafe {
            let mapping = mmap(null_mut(), self.len, ProtFlags::READ, MapFlags::SHARED, file, 0)?;
            let status = libc::mincore(mapping, self.len, states.as_mut_ptr());
            munmap(mapping, self.len)?;
            ensure!(status == 0, "cannot ask what the page cache has");
        }
        Ok(states.iter().filter(|state| *state & 1 != 0).count() as f64 / states.len() as f64)
    }
}
