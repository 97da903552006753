//! A request's list of entries. A large list's memory is kept for the next large request.
//!
//! Allocators give large blocks back to the kernel. Faulting their pages in again takes longer
//! than all the rest of building a batch, and no byte moves meanwhile.

use std::mem;
use std::ops::{Deref, DerefMut};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Entry;

/// A list with room for this many entries is large.
const LARGE: usize = 4096;

/// No list with more room than this is kept.
const MOST_KEPT: usize = (32 << 20) / size_of::<Entry>();

/// The one list that the process keeps. It is empty. Nobody waits for the lock, which a forked
/// child may have inherited locked.
static KEPT: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

#[derive(Debug, Default)]
pub(crate) struct Entries(SmallVec<[Entry; 1]>);

impl Entries {
    #[inline]
    pub(super) fn push(&mut self, entry: Entry) {
        if self.0.len() == self.0.capacity() && self.0.len() >= LARGE {
            self.move_to_kept_list();
        }
        self.0.push(entry);
    }

    #[cold]
    fn move_to_kept_list(&mut self) {
        let has_more_room = KEPT.try_lock().filter(|kept| kept.capacity() > self.0.len());
        if let Some(mut list) = has_more_room.map(|mut kept| mem::take(&mut *kept)) {
            list.extend_from_slice(&self.0);
            self.0 = list.into();
        }
    }

    #[cold]
    fn keep_list(&mut self) {
        let mut list = mem::take(&mut self.0).into_vec();
        list.clear();
        if let Some(mut kept) = KEPT.try_lock().filter(|kept| kept.capacity() < list.capacity()) {
            mem::swap(&mut *kept, &mut list);
        }
    }
}

impl Drop for Entries {
    #[inline]
    fn drop(&mut self) {
        if (LARGE + 1..=MOST_KEPT).contains(&self.0.capacity()) {
            self.keep_list();
        }
    }
}

impl Deref for Entries {
    type Target = [Entry];

    #[inline]
    fn deref(&self) -> &[Entry] {
        &self.0
    }
}

impl DerefMut for Entries {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Entry] {
        &mut self.0
    }
}
