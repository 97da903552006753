//! Keeps memory's contents in a file while the memory itself is given up.

use std::fs;
use std::path::{Path, PathBuf};

use hipfile_core::base::crc::BLOCK;
use hipfile_core::base::{Use, error};
use hipfile_core::order::{View, ViewMut};
use hipfile_core::store::draft::is_on_local_volume;

use crate::safetensors::pack::input;
use crate::{
    CachePolicy, Device, DeviceSlice, Priority, ReadBatch, RegisteredFile, Result, WriteBatch, view,
};

/// A file that holds some regions of memory, and that only this process can read back.
///
/// It is written through the page cache, whose pages the kernel may take back. Its checksums stay in
/// memory. They tell which regions have changed since the last write, and check each read.
#[derive(Debug)]
pub struct Swap {
    device: Device,
    file: RegisteredFile,
    folder: PathBuf,
    /// What the file is known to hold.
    regions: Vec<Region>,
}

#[derive(Debug, PartialEq, Eq)]
struct Region {
    offset: u64,
    len: usize,
    checksums: Vec<u32>,
}

impl Swap {
    /// Takes an empty file in `folder`. If that has no name, its space is freed when the process ends.
    ///
    /// # Errors
    /// It is no regular file.
    pub fn new(device: &Device, file: fs::File, folder: &Path) -> Result<Self> {
        let file = RegisteredFile::from_fd(file)?;
        Ok(Self { device: device.clone(), file, folder: folder.into(), regions: Vec::new() })
    }

    /// Makes `memories` its regions, and gives the count of bytes that it had to write.
    ///
    /// A region is written whole if any of its blocks differs. So a change goes unnoticed only if every
    /// block that it touches keeps its checksum.
    ///
    /// # Errors
    /// The disk is full or has failed. The file is then empty.
    pub fn write(&mut self, memories: &[View<'_>]) -> Result<usize> {
        let written = self.write_changed(memories);
        if written.is_err() {
            // The disk may be full, and the first failure is the one to report.
            let _ = self.file.set_len(0);
        }
        written.map_err(|cause| error::file("swap to", &*self.folder, cause))
    }

    fn write_changed(&mut self, memories: &[View<'_>]) -> Result<usize> {
        let before = std::mem::take(&mut self.regions);
        memories.iter().try_for_each(|memory| memory.wait(Use::Shared))?;
        let checksums = input::checksums(&self.device, memories, Priority::Normal)?;
        let mut batch = WriteBatch::new(&self.device);
        let file = self.file.with_cache_policy(CachePolicy::Use);
        let (mut regions, mut offset) = (Vec::new(), 0);
        for (index, (memory, checksums)) in memories.iter().zip(checksums).enumerate() {
            let region = Region { offset, len: memory.size(), checksums };
            if before.get(index) != Some(&region) {
                batch.write_at(&file, self.slice(*memory), offset);
            }
            offset += region.len.next_multiple_of(BLOCK) as u64;
            regions.push(region);
        }
        let written = batch.run()?.total()?;
        self.file.set_len(offset)?;
        // A server may only say that it is full once it is sent the bytes.
        if written > 0 && !is_on_local_volume(&self.folder) {
            self.file.sync_data()?;
        }
        self.regions = regions;
        Ok(written)
    }

    /// Fills each memory with the region that had this index in the last write, and checks it.
    ///
    /// # Errors
    /// There is no such region, the disk has failed, or the bytes are not those that were written.
    pub fn read(&self, memories: &[(usize, ViewMut<'_>)]) -> Result<()> {
        self.read_checked(memories).map_err(|cause| error::file("swap from", &*self.folder, cause))
    }

    fn read_checked(&self, memories: &[(usize, ViewMut<'_>)]) -> Result<()> {
        let mut batch = ReadBatch::new(&self.device);
        for (index, memory) in memories {
            let unknown =
                || error::invalid("region", format!("none of its size is number {index}"));
            let region = self.regions.get(*index).filter(|region| region.len == memory.size());
            batch.read_exact_at(
                &self.file,
                self.slice(**memory),
                region.ok_or_else(unknown)?.offset,
            );
        }
        batch.run()?.total()?;

        let filled: Vec<_> = memories.iter().map(|(_, memory)| **memory).collect();
        let checksums = input::checksums(&self.device, &filled, Priority::Normal)?;
        for ((index, _), found) in memories.iter().zip(checksums) {
            let region = &self.regions[*index];
            if let Some(block) = found.iter().zip(&region.checksums).position(|(a, b)| a != b) {
                self.device.engine.checks.note_failure();
                let start = region.offset + (block * BLOCK) as u64;
                let end = (start + BLOCK as u64).min(region.offset + region.len as u64);
                let name = format!("region {index}");
                return Err(error::checksum(&self.folder, &name, block, start..end));
            }
            self.device.engine.checks.note_match(region.len as u64);
        }
        Ok(())
    }

    fn slice<'a>(&'a self, bytes: View<'a>) -> DeviceSlice<'a, u8> {
        DeviceSlice::new(view::View { engine: &self.device.engine, bytes })
    }
}
