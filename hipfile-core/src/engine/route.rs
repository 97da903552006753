//! Gathers the facts for scoring, and deals a request's ranges out to the backends.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use super::Engine;
use super::transfer::{self, Transfer};
use crate::base::error::{Direction, Error, Result};
use crate::base::sort_by_key;
use crate::device::memory::Place;
use crate::plan::pieces::Span;
use crate::plan::request::{Request, Store};
use crate::plan::score::{self, Backend, Facts, Pairing, Reason, Reasons};

/// Each backend's ranges.
#[derive(Debug, Default)]
pub(super) struct Routes {
    spans: [Vec<Span>; Backend::ALL.len()],
    /// What kept bytes off the direct path.
    reasons: Reasons,
    /// The entries that no backend may take, and why the direct one would not.
    refused: Vec<(usize, Reason)>,
}

impl Routes {
    /// Routes the bytes of `transfer` that still count, counts that, and starts what they need.
    pub(super) fn of(transfer: &Transfer, lengths: &[Result<u64>]) -> Result<Self> {
        let (request, engine) = (&transfer.request, transfer.engine());
        let routes = Self::new(
            request,
            lengths,
            |entry| transfer.tally.limit(entry),
            transfer.turn.is_some(),
            transfer.late().is_some(),
        );
        for &(entry, reason) in &routes.refused {
            transfer.tally.fail(entry, 0, &Error::NotDirect(reason));
        }
        for (backend, _) in routes.parts() {
            engine.scheduler(backend).start()?;
        }
        if !matches!(request.stores[..], [Store::Pageable]) {
            routes
                .parts()
                .for_each(|(backend, _)| engine.counters.operation(backend, request.direction));
            engine.counters.fallback(request.direction, routes.reasons);
        }
        Ok(routes)
    }

    fn new(
        request: &Request,
        lengths: &[Result<u64>],
        limit: impl Fn(usize) -> usize,
        ordered: bool,
        late: bool,
    ) -> Self {
        let engine = &*request.engine;
        let mut pairings: Vec<_> = pairings(request, lengths).collect();
        for pairing in pairings.iter_mut().flatten() {
            pairing.obstacles = pairing.obstacles.with(Reason::Late, late);
        }
        // What rules out the direct path for each buffer, once that has mattered.
        let mut buffers = HashMap::new();
        let mut routes = Self::default();
        routes.spans[Backend::Staged as usize].reserve(request.entries.len());
        for (index, entry) in request.entries.iter().enumerate() {
            let before = routes.spans.each_ref().map(Vec::len);
            let end = entry.address + limit(index);
            for (offset, address, len) in entry.rows().take_while(|(_, address, _)| *address < end)
            {
                // It is scored as it was asked for, and carried only as far as it still counts.
                let span = Span {
                    entry: index as u32,
                    store: entry.store,
                    offset,
                    address,
                    len: len.min(end - address),
                };
                let (Store::File(access), Some(pairing)) =
                    (&request.stores[span.store as usize], &mut pairings[span.store as usize])
                else {
                    routes.add(Backend::Staged, span, 0..len);
                    continue;
                };
                // The usual case, in which scoring each of a million ranges would say the same.
                if !pairing.obstacles.is_empty() && !pairing.strict && entry.place != Place::Host {
                    routes.reasons = routes.reasons.and(pairing.obstacles);
                    routes.add(Backend::Staged, span, 0..len);
                    continue;
                }
                let facts = |pairing| Facts {
                    pairing,
                    direction: request.direction,
                    place: entry.place,
                    offset,
                    address,
                    len,
                };
                if score::score(Backend::InPlace, &facts(*pairing)).value.is_some() {
                    routes.add(Backend::InPlace, span, 0..len);
                    continue;
                }
                let mut direct = score::score(Backend::Direct, &facts(*pairing));
                // A stream that waits for a direct transfer has nothing to fall back on.
                if ordered && direct.value.is_some() {
                    pairing.obstacles = engine.prove_file(&access.file);
                    direct = score::score(Backend::Direct, &facts(*pairing));
                }
                let mut pairing = *pairing;
                if direct.value.is_some() {
                    let ask = || match ordered && entry.is_foreign {
                        // SAFETY: the direct backend takes whole blocks of the request's buffer.
                        true => unsafe {
                            let block = address + direct.takes.start;
                            engine.prove_buffer(&access.file, entry.address, block)
                        },
                        false => engine.buffer_obstacles(entry.address),
                    };
                    pairing.obstacles = *buffers.entry(entry.memory).or_insert_with(ask);
                    direct = score::score(Backend::Direct, &facts(pairing));
                }
                routes.reasons = routes.reasons.and(direct.reasons);
                if score::score(Backend::Staged, &facts(pairing)).value.is_none() {
                    routes
                        .refused
                        .extend(direct.reasons.iter().next().map(|reason| (index, reason)));
                    routes
                        .spans
                        .iter_mut()
                        .zip(before)
                        .for_each(|(spans, len)| spans.truncate(len));
                    break;
                }
                let weighs_cache = pairing.weighs_cache() && request.direction == Direction::Read;
                let mut staged_from = 0;
                for call in score::direct_calls(
                    direct.takes,
                    pairing.direct_align(),
                    engine.direct.workers.size(),
                    engine.config.largest_direct_call,
                ) {
                    let cached = weighs_cache
                        && access.is_cached(offset + call.start as u64..offset + call.end as u64);
                    routes.reasons = routes.reasons.with(Reason::Cached, cached);
                    if !cached {
                        routes.add(Backend::Staged, span, staged_from..call.start);
                        staged_from = call.end;
                        routes.add(Backend::Direct, span, call);
                    }
                }
                routes.add(Backend::Staged, span, staged_from..len);
            }
        }
        // In file order, neighbours merge and the disk seeks least.
        for spans in &mut routes.spans {
            if !spans.is_sorted_by_key(|span| (span.store, span.offset)) {
                sort_by_key(spans, |span| span.offset);
                sort_by_key(spans, |span| span.store.into());
            }
        }
        routes
    }

    fn add(&mut self, backend: Backend, span: Span, part: Range<usize>) {
        let part = part.start..part.end.min(span.len);
        if !part.is_empty() {
            let (offset, address) = (span.offset + part.start as u64, span.address + part.start);
            self.spans[backend as usize].push(Span { offset, address, len: part.len(), ..span });
        }
    }

    /// The backends that have something to do.
    pub(super) fn parts(&self) -> impl Iterator<Item = (Backend, &[Span])> {
        Backend::ALL
            .into_iter()
            .zip(&self.spans)
            .filter(|(_, spans)| !spans.is_empty())
            .map(|(backend, spans)| (backend, &spans[..]))
    }
}

fn pairings(request: &Request, lengths: &[Result<u64>]) -> impl Iterator<Item = Option<Pairing>> {
    request.stores.iter().zip(lengths).map(|(store, len)| match store {
        Store::File(access) => {
            Some(request.engine.pairing(&access.file, access.policy, *len.as_ref().unwrap_or(&0)))
        }
        Store::Pageable => None,
    })
}

/// One backend's view of a request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Assessment {
    /// The backend.
    pub backend: Backend,
    /// Its score, where higher wins, or `None` if it refuses the request.
    pub score: Option<u8>,
    /// How many of the request's bytes it would carry.
    pub bytes: usize,
    /// Why it refuses some or all of them.
    pub reasons: Vec<Reason>,
}

/// How a request would be carried out, and why. Printing it gives a line for each backend, and one
/// for each reason with its remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation([Assessment; Backend::ALL.len()]);

impl Explanation {
    /// Each backend's view, the most preferred first.
    pub fn assessments(&self) -> &[Assessment] {
        &self.0
    }

    /// One backend's view.
    pub fn of(&self, backend: Backend) -> &Assessment {
        &self.0[backend as usize]
    }

    /// The backend that would carry the most bytes, unless none would carry any.
    pub fn chosen(&self) -> Option<Backend> {
        self.0
            .iter()
            .rev()
            .filter(|view| view.bytes > 0)
            .max_by_key(|view| view.bytes)
            .map(|view| view.backend)
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Assessment { backend, score, bytes, reasons } in &self.0 {
            match score {
                Some(score) => writeln!(f, "{backend}: score {score}, carries {bytes} bytes")?,
                None => writeln!(f, "{backend}: refused")?,
            }
            for reason in reasons {
                writeln!(f, "  {reason} (remedy: {})", reason.remedy())?;
            }
        }
        Ok(())
    }
}

impl Engine {
    /// Explains a request of one entry. Nothing is read, written or counted.
    pub fn explain(&self, request: &Request) -> Result<Explanation> {
        crate::base::process::check()?;
        let lengths = transfer::lengths(request);
        let file_len = lengths[0].clone().map_err(|cause| request.refusal(cause))?;
        let entry = &request.entries[0];
        let routes = Routes::new(request, &lengths, |_| entry.available(file_len), false, false);
        let pairing = pairings(request, &lengths)
            .flatten()
            .next()
            .ok_or_else(|| Error::Internal("no file".into()))?;
        let (offset, address, len) = (entry.offset, entry.address, entry.len);
        let facts = Facts {
            pairing,
            direction: request.direction,
            place: entry.place,
            offset,
            address,
            len,
        };
        Ok(Explanation(Backend::ALL.map(|backend| {
            let score = score::score(backend, &facts);
            let bytes = routes.spans[backend as usize].iter().map(|span| span.len).sum();
            let (value, reasons) = match backend {
                Backend::Staged if !routes.refused.is_empty() => {
                    (None, score.reasons.with(Reason::Strict, true))
                }
                Backend::Direct => {
                    (score.value.filter(|_| bytes > 0), score.reasons.and(routes.reasons))
                }
                _ => (score.value, score.reasons),
            };
            Assessment { backend, score: value, bytes, reasons: reasons.iter().collect() }
        })))
    }
}
