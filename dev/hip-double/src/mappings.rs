//! Memory that is mapped into reserved addresses, as PyTorch's expandable segments and the pools of
//! `hipMallocAsync` are. The runtime reports one mapping at a time, and AIS refuses them all.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

/// The end of each range, by its start.
struct Ranges(Mutex<BTreeMap<usize, usize>>);

impl Ranges {
    fn find(&self, address: usize) -> Option<Range<usize>> {
        let ranges = self.0.lock().unwrap();
        let (start, end) = ranges.range(..=address).next_back()?;
        (address < *end).then_some(*start..*end)
    }
}

static RESERVED: Ranges = Ranges(Mutex::new(BTreeMap::new()));
static MAPPED: Ranges = Ranges(Mutex::new(BTreeMap::new()));

pub(crate) fn reserve(start: usize, len: usize) {
    RESERVED.0.lock().unwrap().insert(start, start + len);
}

pub(crate) fn map(start: usize, len: usize) {
    MAPPED.0.lock().unwrap().insert(start, start + len);
}

pub(crate) fn is_reserved(address: usize) -> bool {
    RESERVED.find(address).is_some()
}

pub(crate) fn mapping(address: usize) -> Option<Range<usize>> {
    MAPPED.find(address)
}

static QUERIES: AtomicU32 = AtomicU32::new(0);

pub(crate) fn note_query() {
    QUERIES.fetch_add(1, SeqCst);
}

/// For tests: how often it has been asked where a pointer is.
#[unsafe(no_mangle)]
extern "C" fn hip_double_pointer_queries() -> u32 {
    QUERIES.load(SeqCst)
}
