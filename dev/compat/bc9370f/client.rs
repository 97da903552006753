//! A client of `hipfile`, frozen at the release bc9370f. It is the client of b17edb1, and what this
//! release re-exports besides.

#[macro_use]
#[path = "../b17edb1/client.rs"]
pub mod earlier;

use std::convert::identity;
use std::fmt::Debug;
use std::hash::Hash;
use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use hipfile::remote::object_store::ObjectStore;
use hipfile::remote::{Bucket, Listed};
use hipfile::{Backend, Error, Histogram, Lending, Priority, QueueStats, Reason, Result, Stats};

implements!(Histogram: Copy + Eq + Default);
implements!(Lending: Copy + Eq + Hash + Default);
implements!(Listed: Eq);
implements!(Priority: Ord);
implements!(QueueStats: Copy + Eq + Default);

variants!(Backend: Lent = 3);
variants!(Lending: Auto = 0, Off = 1, Always = 2);
variants!(Reason:
    BufferRefused = 19, ByPath = 20, LendingOff = 21, NotLendable = 22, Short = 23, NotCached = 24,
    CpusSuffice = 25, GpuBusy = 26, LendingRefused = 27, SizeLimit = 28, Remote = 29,
);

const _: Error = Error::Replaced;
const _: fn(&Error) -> io::ErrorKind = Error::kind;
const _: fn(&Stats, Priority) -> QueueStats = Stats::queue;
const _: fn(&Histogram) -> u64 = Histogram::count;
const _: fn(&Histogram, f64) -> Option<Duration> = Histogram::quantile;
const _: fn(Listed) -> (String, u64) = |Listed { name, len, .. }| (name, len);
const _: fn(QueueStats) -> ([u64; 3], Histogram) =
    |QueueStats { depth, errors, cancelled, latency, .. }| ([depth, errors, cancelled], latency);
const _: fn(Bucket, Duration) -> Bucket = Bucket::deadline;
const _: fn(Bucket, Arc<dyn ObjectStore>) -> Bucket = Bucket::store;
const _: fn(Bucket) -> Result<()> = Bucket::register;

pub fn error_fields(error: Error) {
    match error {
        Error::MoreFailures { count, .. } => _ = identity::<u64>(count),
        Error::Remote { status, reason, .. } => {
            _ = identity::<(Option<u16>, String)>((status, reason))
        }
        _ => {}
    }
}

pub fn buckets(of: &Histogram) -> impl Iterator<Item = (Duration, u64)> + Send + Sync + use<> {
    of.buckets()
}

pub fn bucket(text: impl Into<String> + Copy) -> impl Clone + Debug + Send + Sync + Unpin {
    Bucket::new(text).option("region", text)
}
