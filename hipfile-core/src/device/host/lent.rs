//! What stands in for a file's pinned pages on the host device.
//!
//! Its copies are a CPU's, which would get SIGBUS from a mapping whose file has been cut short. So
//! the kernel copies the pages when they are pinned, and later copies read that.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;

use parking_lot::RwLock;

use crate::base::error::{self, Result};
use crate::base::region::Region;
use crate::base::{HostAddress, Runtime};
use crate::device::status;

#[derive(Debug)]
struct Snapshot {
    len: usize,
    pages: Region,
}

/// Each snapshot, by the address of the mapping that it was taken of.
#[derive(Debug, Default)]
pub(super) struct LentPages(RwLock<BTreeMap<usize, Snapshot>>);

impl LentPages {
    pub(super) fn add(&self, mapping: HostAddress, len: usize) -> Result<()> {
        let pages = Region::new(len)?;
        let vector = |at: HostAddress| libc::iovec { iov_base: at.0 as *mut c_void, iov_len: len };
        let (to, from) = (vector(pages.address()), vector(mapping));
        let thread = rustix::thread::gettid().as_raw_pid();
        // SAFETY: the destination is ours and long enough, and the kernel checks the source.
        let copied = unsafe { libc::process_vm_readv(thread, &to, 1, &from, 1, 0) };
        if usize::try_from(copied) != Ok(len) {
            let name = Some("the pages cannot be read");
            return Err(error::driver(Runtime::Host, "pin", status::INVALID_VALUE, name));
        }
        self.0.write().insert(mapping.0, Snapshot { len, pages });
        Ok(())
    }

    pub(super) fn remove(&self, mapping: HostAddress) {
        self.0.write().remove(&mapping.0);
    }

    /// Where a copy from `address` really reads.
    pub(super) fn resolve(&self, address: HostAddress) -> HostAddress {
        match self.0.read().range(..=address.0).next_back() {
            Some((start, found)) if address.0 < start + found.len => {
                found.pages.address() + (address.0 - start)
            }
            _ => address,
        }
    }
}
