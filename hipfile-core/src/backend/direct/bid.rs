//! What the direct backend bids for.

use std::collections::HashMap;

use rustix::process::{Resource, getrlimit};

use super::rules::{Middle, Rules};
use super::vendor::Vendor;
use super::{Direct, DirectMode, alignment};
use crate::base::{Backend, Direction, Reason, Reasons};
use crate::device::Place;
use crate::plan::{Bid, Bidder, Offered, Pick, Picker, RangeGroup, RouteMode, Span, Terms};
use crate::store::CachePolicy;
use crate::store::file::{File, FileSession};

const SCORE: u8 = 100;

impl Bidder for Direct {
    fn backend(&self) -> Backend {
        Backend::Direct
    }

    fn bid<'a>(&'a self, group: RangeGroup<'a>) -> Bid<'a> {
        Bid { score: SCORE, terms: self.terms(group) }
    }
}

impl Direct {
    fn terms<'a>(&'a self, group: RangeGroup<'a>) -> Terms<'a> {
        if group.is_by_path() {
            return Terms::Refuses(Reason::ByPath.into());
        }
        if group.is_remote() {
            return Terms::Refuses(Reason::Remote.into());
        }
        let Some(session) = group.file() else {
            return Terms::Refuses(Reason::NoDirectDescriptor.into());
        };
        let policy = session.demand.policy;
        let obstacles = self
            .obstacles(&session.file, group.mode)
            .with(Reason::NotDeviceMemory, group.place != Place::Device)
            .with(Reason::CacheRequested, policy == CachePolicy::Use)
            .with(Reason::Late, group.mode == RouteMode::Late);
        if !obstacles.is_empty() && group.mode != RouteMode::Explained {
            return Terms::Refuses(obstacles);
        }
        let obstacles = obstacles.with(Reason::SizeLimit, passes_size_limit(group, session));
        let rules = Rules {
            obstacles,
            align: alignment(&session.file),
            weighs_cache: policy.is_adaptive() && self.settings.mode != DirectMode::Strict,
            file_len: group.store_len,
        };
        Terms::TakesSome(Box::new(Middles {
            direct: self,
            group,
            session,
            rules,
            buffers: HashMap::new(),
        }))
    }

    /// What rules out the direct path between `file` and this device.
    #[inline]
    fn obstacles(&self, file: &File, mode: RouteMode) -> Reasons {
        if self.settings.mode == DirectMode::Off {
            return Reason::DirectDisabled.into();
        }
        let Some(vendor) = self.vendor() else { return Reason::NoDirectIo.into() };
        // A request opens the descriptor only once it has a range that would go direct.
        let lacks_descriptor = match mode {
            RouteMode::Explained => !self.has_descriptor(file),
            _ => file.refuses_direct(),
        };
        self.verdicts
            .refusal(file)
            .with(Reason::FileSystem, !self.takes_file_system(vendor, file))
            .with(Reason::NoDirectDescriptor, lacks_descriptor)
    }

    /// Whether `file` has an `O_DIRECT` descriptor, which this opens if need be.
    fn has_descriptor(&self, file: &File) -> bool {
        match self.settings.mode {
            DirectMode::Strict => file.required_direct().is_some(),
            _ => file.direct().is_some(),
        }
    }

    fn takes_file_system(&self, vendor: &dyn Vendor, file: &File) -> bool {
        if self.settings.any_file_system || file.is_block_device {
            return true;
        }
        *self
            .file_systems
            .lock()
            .entry(file.id.device)
            .or_insert_with(|| vendor.takes_file_system(file))
    }
}

/// The kernel cuts such a write to a length that may not be whole blocks, and then refuses it as it
/// would refuse the buffer. Staging writes up to the limit, and names the real cause.
fn passes_size_limit(group: RangeGroup<'_>, session: &FileSession) -> bool {
    group.request.direction == Direction::Write
        && getrlimit(Resource::Fsize).current.is_some_and(|limit| session.demand.hull.end > limit)
}

/// Picks the aligned middles of one file's ranges, except where the page cache is faster.
struct Middles<'a> {
    direct: &'a Direct,
    group: RangeGroup<'a>,
    session: &'a FileSession,
    rules: Rules,
    /// What rules out each buffer, by its index in the request, once that has mattered.
    buffers: HashMap<u32, Reasons>,
}

impl Middles<'_> {
    /// What rules out a range that would otherwise go direct. `blocks` is its middle.
    fn last_obstacles(&mut self, blocks: Span) -> Reasons {
        let Self { direct, group, session, .. } = *self;
        if !direct.has_descriptor(&session.file) {
            return Reason::NoDirectDescriptor.into();
        }
        // A stream that waits for a direct transfer has nothing to fall back on.
        let needs_proof = group.mode == RouteMode::Ordered;
        if needs_proof {
            self.rules.obstacles = direct.prove_file(&session.file);
            if !self.rules.obstacles.is_empty() {
                return self.rules.obstacles;
            }
        }
        let entry = &group.request.entries[blocks.entry as usize];
        *self.buffers.entry(entry.buffer).or_insert_with(|| {
            let memory = &group.request.buffer_of(blocks.entry).memory;
            let allocation = direct.allocation_of(entry.address);
            if needs_proof && memory.is_foreign() {
                let block = memory.device_bytes(blocks.address..blocks.address + self.rules.align);
                return direct.prove_buffer(&session.file, allocation, block);
            }
            direct.verdicts.buffer_refusal(allocation)
        })
    }
}

impl Picker for Middles<'_> {
    fn pick(&mut self, offered: &Offered) -> Pick {
        let span = offered.span;
        let Middle { bytes, reasons } = self.rules.middle(span);
        let mut pick = Pick { parts: Vec::new(), reasons };
        if bytes.is_empty() {
            return pick;
        }
        let obstacles = self.last_obstacles(span.part(bytes.clone()));
        if !obstacles.is_empty() {
            pick.reasons |= obstacles;
            return pick;
        }
        let prefers_cache =
            self.rules.weighs_cache && self.group.request.direction == Direction::Read;
        for call in
            self.rules.calls(bytes, self.direct.workers.cap(), self.direct.settings.largest_call)
        {
            let in_file = span.offset + call.start as u64..span.offset + call.end as u64;
            if prefers_cache && self.session.is_cached(in_file) {
                pick.reasons |= Reason::Cached.into();
            } else {
                pick.parts.push(call);
            }
        }
        pick
    }
}
