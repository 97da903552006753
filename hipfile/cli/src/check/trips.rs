//! The round trips, and the path that the device's counters say each has taken.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use hipfile::{Backend, CachePolicy, Device, DeviceBuffer, Direction, RegisteredFile, Stats};
use serde::Serialize;

use super::Why;

/// The bytes of one trip. Every backend wants a transfer this large.
pub(super) const TRIP_BYTES: usize = 8 << 20;

/// How a trip's requests are made. The engine chooses a path differently for each.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Mode {
    Blocking,
    Ordered,
}

impl Mode {
    pub(super) const ALL: [Self; 2] = [Self::Blocking, Self::Ordered];

    /// Each trip has a part of our file to itself, so that neither can pass on the other's bytes.
    pub(super) fn offset(self) -> u64 {
        (self as usize * TRIP_BYTES) as u64
    }
}

/// The file or object that the trips use.
pub(super) struct Subject {
    /// The same open file. An object has none.
    pub(super) plain: Option<File>,
    pub(super) file: RegisteredFile,
    pub(super) content: Content,
}

/// Where a subject's bytes come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    /// They are the user's, and are only read.
    Users,
    /// Each trip writes the pattern.
    WrittenByTrips,
    /// The pattern is there already, since an object cannot be read while it is written.
    Uploaded,
}

impl Subject {
    fn is_written(&self) -> bool {
        self.content == Content::WrittenByTrips
    }

    pub(super) fn directions(&self) -> &'static [Direction] {
        if self.is_written() { &[Direction::Read, Direction::Write] } else { &[Direction::Read] }
    }

    pub(super) fn trip_len(&self) -> Result<usize> {
        Ok(self.file.len()?.min(TRIP_BYTES as u64) as usize)
    }

    fn offset(&self, mode: Mode) -> u64 {
        if self.content == Content::Users { 0 } else { mode.offset() }
    }

    /// Reads without the device's memory.
    fn read_to_host(&self, gpu: &Device, len: usize, offset: u64) -> Result<Vec<u8>> {
        if let Some(plain) = &self.plain {
            let mut bytes = vec![0; len];
            plain.read_exact_at(&mut bytes, offset)?;
            return Ok(bytes);
        }
        let mut bytes = gpu.alloc_host(len)?;
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes.as_slice()?.into())
    }
}

#[derive(Serialize)]
struct Share {
    backend: String,
    bytes: u64,
}

/// What carried one direction of a trip.
#[derive(Serialize)]
struct Leg {
    direction: String,
    /// The one that carried the most.
    backend: Option<String>,
    backends: Vec<Share>,
    /// What kept bytes off the direct path.
    fallbacks: Vec<Why>,
}

impl Leg {
    fn between(before: &Stats, after: &Stats, direction: Direction) -> Self {
        let share = |backend: Backend| Share {
            backend: backend.to_string(),
            bytes: after.totals(backend, direction).bytes - before.totals(backend, direction).bytes,
        };
        let mut backends = Vec::from(
            [Backend::Direct, Backend::InPlace, Backend::Lent, Backend::Staged].map(share),
        );
        backends.retain(|share| share.bytes > 0);
        let largest = backends.iter().max_by_key(|share| share.bytes);
        let earlier: Vec<_> = before.fallbacks(direction).collect();
        let grown = after.fallbacks(direction).filter(|count| !earlier.contains(count));
        Self {
            direction: direction.to_string(),
            backend: largest.map(|share| share.backend.clone()),
            fallbacks: grown.map(|(reason, _)| reason.into()).collect(),
            backends,
        }
    }
}

/// A trip that has been made, and whose bytes have yet to be compared with the file's.
pub(super) struct Unverified {
    mode: Mode,
    legs: Vec<Leg>,
    arrived: Result<Vec<u8>>,
}

/// One trip's report.
#[derive(Serialize)]
pub(super) struct Trip {
    mode: Mode,
    transfers: Vec<Leg>,
    pub(super) verified_bytes: usize,
    pub(super) error: Option<String>,
}

/// Bytes in which a misplaced range shows.
pub(super) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// Writes the pattern if the trips are to, and gives what a read then brings to the device.
fn travel(
    gpu: &Device,
    subject: &Subject,
    buffer: &DeviceBuffer<u8>,
    mode: Mode,
) -> Result<Vec<u8>> {
    // A file that happens to be cached would otherwise leave the direct path untried.
    let file = subject.file.with_cache_policy(CachePolicy::Bypass);
    let offset = subject.offset(mode);
    let stream = gpu.stream()?;
    buffer.upload(&pattern(buffer.len()))?;
    let count = match mode {
        Mode::Blocking => {
            if subject.is_written() {
                file.write_at(buffer, offset)?;
            }
            buffer.fill_async(0, &stream)?;
            file.read_at(buffer, offset)?
        }
        Mode::Ordered => {
            if subject.is_written() {
                file.write_at_async(buffer, offset, &stream)?;
            }
            buffer.fill_async(0, &stream)?;
            file.read_at_async(buffer, offset, &stream)?.wait()?
        }
    };
    stream.synchronize()?;
    ensure!(count == subject.trip_len()?, "the read has brought only {count} bytes");
    let mut arrived = buffer.to_vec()?;
    arrived.truncate(count);
    Ok(arrived)
}

/// Makes a trip through `buffer`. Nothing else may use the device meanwhile.
pub(super) fn make(
    gpu: &Device,
    subject: &Subject,
    buffer: &DeviceBuffer<u8>,
    mode: Mode,
) -> Unverified {
    let before = gpu.stats();
    let arrived = travel(gpu, subject, buffer, mode);
    let after = gpu.stats();
    let leg = |direction: &Direction| Leg::between(&before, &after, *direction);
    Unverified { mode, legs: subject.directions().iter().map(leg).collect(), arrived }
}

impl Unverified {
    /// Compares the bytes with those of a plain read, which brings them into the page cache.
    pub(super) fn verify(self, gpu: &Device, subject: &Subject) -> Trip {
        let verified = self.arrived.and_then(|arrived| {
            let stored = subject.read_to_host(gpu, arrived.len(), subject.offset(self.mode))?;
            let was_written = subject.content == Content::Users || stored == pattern(stored.len());
            ensure!(was_written && arrived == stored, "the round trip changed the bytes");
            Ok(arrived.len())
        });
        Trip {
            mode: self.mode,
            transfers: self.legs,
            verified_bytes: *verified.as_ref().unwrap_or(&0),
            error: verified.err().map(|error| crate::describe(&error)),
        }
    }
}

impl Trip {
    /// The names of those that have carried any bytes.
    pub(super) fn backends(&self) -> impl Iterator<Item = &str> {
        self.transfers.iter().flat_map(|leg| &leg.backends).map(|share| &*share.backend)
    }

    pub(super) fn fallbacks(&self) -> impl Iterator<Item = &Why> {
        self.transfers.iter().flat_map(|leg| &leg.fallbacks)
    }
}

impl fmt::Display for Trip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = match self.mode {
            Mode::Blocking => "blocking",
            Mode::Ordered => "ordered",
        };
        for Leg { direction, backends, .. } in &self.transfers {
            let describe = |Share { backend, bytes }: &Share| format!("{backend}, {bytes} bytes");
            let shares: Vec<_> = backends.iter().map(describe).collect();
            let path = if shares.is_empty() { "nowhere".into() } else { shares.join("; ") };
            writeln!(f, "the {mode} {direction} went: {path}")?;
        }
        match &self.error {
            Some(error) => writeln!(f, "the {mode} round trip failed: {error}"),
            None => Ok(()),
        }
    }
}
