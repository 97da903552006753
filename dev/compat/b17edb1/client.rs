//! A client of `hipfile`, frozen at the release b17edb1. `cargo xtask api` compiles it.
//!
//! cargo-semver-checks cannot see what `hipfile` re-exports from other crates. So this names each
//! such item, with its variants, fields, methods and traits. If it stops compiling, mend the
//! library: this file must go on compiling against the release too.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io;
use std::ops::DerefMut;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hipfile::{
    Assessment, Backend, CachePolicy, DirectMode, Direction, Error, Explanation, Pod, Priority,
    Reason, Result, Runtime, Stats, Totals,
};

/// Requires these traits of a type, and those that all of the types share.
macro_rules! implements {
    ($type:ty: $($bounds:tt)*) => {
        const _: () = {
            const fn shared<T: Clone + Debug + 'static>() {}
            const fn automatic<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
            const fn own<T: $($bounds)*>() {}
            shared::<$type>();
            automatic::<$type>();
            own::<$type>();
        };
    };
}

implements!(Assessment: Eq);
implements!(Backend: Copy + Eq + Hash + Display);
implements!(CachePolicy: Copy + Eq + Hash + Default);
implements!(DirectMode: Copy + Eq + Hash + Default);
implements!(Direction: Copy + Eq + Hash + Display);
implements!(Error: std::error::Error + Display);
implements!(Explanation: Eq + Display);
implements!(Priority: Copy + Eq + Hash + Default);
implements!(Reason: Copy + Eq + Hash + Display);
implements!(Runtime: Copy + Eq + Hash + Display);
implements!(Stats: Eq);
implements!(Totals: Copy + Eq + Default);

/// Requires these variants of an enum, with the numbers that `as` gives for them.
macro_rules! variants {
    ($type:ident: $($variant:ident = $number:literal),* $(,)?) => {
        $(const _: () = assert!($type::$variant as isize == $number);)*
    };
}

variants!(Backend: Direct = 0, InPlace = 1, Staged = 2);
variants!(CachePolicy: Auto = 0, Use = 1, Bypass = 2);
variants!(DirectMode: Auto = 0, Off = 1, Strict = 2);
variants!(Direction: Read = 0, Write = 1);
variants!(Priority: High = 0, Normal = 1, Low = 2);
variants!(Runtime: Hip = 0, Cuda = 1, Host = 2);
variants!(Reason:
    NoDirectIo = 0,
    DirectDisabled = 1,
    NoKernelSupport = 2,
    NotDeviceMemory = 3,
    NoDirectDescriptor = 4,
    FileSystem = 5,
    Refused = 6,
    Misaligned = 7,
    PartialBlock = 8,
    PastEnd = 9,
    CacheRequested = 10,
    Cached = 11,
    Small = 12,
    Unproven = 13,
    Ordered = 14,
    Late = 15,
    NotHostMemory = 16,
    HostMemory = 17,
    Strict = 18,
);

/// `Direction` is exhaustive, so a third variant would be a break.
pub fn direction_is_exhaustive(direction: Direction) {
    match direction {
        Direction::Read | Direction::Write => {}
    }
}

/// Requires the exact type of a field. A plain `&mut T` would also take a `Box<T>`.
fn is<T>(_: impl DerefMut<Target = T>) {}

pub fn error_fields(error: &mut Error) {
    match error {
        Error::Transfer { direction, path, offset, len, done, cause, .. } => {
            is::<Direction>(direction);
            is::<Arc<Path>>(path);
            is::<u64>(offset);
            is::<usize>(len);
            is::<usize>(done);
            is::<Arc<Error>>(cause);
        }
        Error::File { action, path, cause, .. } => {
            is::<&'static str>(action);
            is::<Arc<Path>>(path);
            is::<Arc<Error>>(cause);
        }
        Error::Os { call, errno, .. } => {
            is::<&'static str>(call);
            is::<i32>(errno);
        }
        Error::Driver { runtime, call, code, name, .. } => {
            is::<Runtime>(runtime);
            is::<&'static str>(call);
            is::<u32>(code);
            is::<&'static str>(name);
        }
        Error::NoGpu { tried, .. } => is::<String>(tried),
        Error::NoSuchDevice { runtime, index, count, .. } => {
            is::<Runtime>(runtime);
            is::<usize>(index);
            is::<usize>(count);
        }
        Error::Invalid { name, reason, .. } => {
            is::<&'static str>(name);
            is::<String>(reason);
        }
        Error::OutOfMemory { kind, bytes, reason, .. } => {
            is::<&'static str>(kind);
            is::<u128>(bytes);
            is::<String>(reason);
        }
        Error::OutOfRange { start, end, len, .. } => {
            is::<u128>(start);
            is::<u128>(end);
            is::<usize>(len);
        }
        Error::NotAFile { kind, .. } => is::<&'static str>(kind),
        Error::Overlap { first, second, .. } => {
            is::<usize>(first);
            is::<usize>(second);
        }
        Error::Busy { limit, .. } => is::<usize>(limit),
        _ => {}
    }
}

// A client can make the unit and tuple variants, which `#[non_exhaustive]` on one would forbid.
const _: Error = Error::OffsetOverflow;
const _: Error = Error::ReadOnly;
const _: Error = Error::WriteOnly;
const _: Error = Error::Append;
const _: Error = Error::UnexpectedEof;
const _: Error = Error::FileShrank;
const _: Error = Error::Capturing;
const _: Error = Error::Cancelled;
const _: Error = Error::NotReady;
const _: Error = Error::ExporterGone;
const _: Error = Error::Forked;
const _: Error = Error::Exiting;
const _: fn(&'static str) -> Error = Error::DeviceMismatch;
const _: fn(Reason) -> Error = Error::NotDirect;
const _: fn(Arc<Error>) -> Error = Error::Poisoned;
const _: fn(&'static str) -> Error = Error::NoTiming;
const _: fn(String) -> Error = Error::NoSuchKernel;
const _: fn(String) -> Error = Error::Internal;

pub fn assessment_fields(assessment: &mut Assessment) {
    let Assessment { backend, score, bytes, reasons, .. } = assessment;
    is::<Backend>(backend);
    is::<Option<u8>>(score);
    is::<usize>(bytes);
    is::<Vec<Reason>>(reasons);
}

pub fn totals_fields(totals: &mut Totals) {
    let Totals { bytes, operations, time, .. } = totals;
    is::<u64>(bytes);
    is::<u64>(operations);
    is::<Duration>(time);
}

const _: fn(&Error) -> &Error = Error::root_cause;
const _: fn(&Error) -> usize = Error::bytes_done;
const _: fn(&Error) -> Option<i32> = Error::raw_os_error;
const _: fn(Error) -> io::Error = <io::Error as From<Error>>::from;
const _: fn(Reason) -> &'static str = Reason::remedy;
const _: fn(&Explanation) -> &[Assessment] = Explanation::assessments;
const _: fn(&Explanation, Backend) -> &Assessment = Explanation::of;
const _: fn(&Explanation) -> Option<Backend> = Explanation::chosen;
const _: fn(&Stats, Backend, Direction) -> Totals = Stats::totals;

/// The iterator does not borrow the counters, and its automatic traits show through.
pub fn fallbacks(
    stats: &Stats,
    direction: Direction,
) -> impl Iterator<Item = (Reason, u64)> + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + use<>
{
    Stats::fallbacks(stats, direction)
}

// `Result` is the standard one, and its error type can be left out.
const _: fn(Result<u8>) -> std::result::Result<u8, Error> = |result| result;
const _: fn(Result<u8, io::Error>) -> io::Result<u8> = |result| result;

/// With the next function, this requires that `Pod` is the trait of bytemuck 1.
pub fn pod_is_bytemucks<T: Pod>(value: T) -> impl bytemuck::Pod {
    value
}

pub fn bytemucks_is_pod<T: bytemuck::Pod>(value: T) -> impl Pod {
    value
}
