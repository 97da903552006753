//! Shows a user what the router would do with a request.

use std::fmt;

use super::route::{Offered, Ranked, Terms};
use super::{Bidder, Request, RouteMode, Router, Routes, total_len};
use crate::base::error::Result;
use crate::base::{Backend, ByBackend, Reason};
use crate::store::Caching;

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

/// How a request would be carried out, and why. Printing it gives a line for each backend, one for
/// each reason with its remedy, and one for the page cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation {
    assessments: [Assessment; Backend::ALL.len()],
    caching: Option<Caching>,
}

impl Explanation {
    /// Each backend's view, the most preferred first.
    pub fn assessments(&self) -> &[Assessment] {
        &self.assessments
    }

    /// One backend's view.
    pub fn of(&self, backend: Backend) -> &Assessment {
        self.assessments
            .iter()
            .find(|view| view.backend == backend)
            .expect("each backend is assessed")
    }

    /// The backend that would carry the most bytes, unless none would carry any.
    pub fn chosen(&self) -> Option<Backend> {
        self.assessments
            .iter()
            .rev()
            .filter(|view| view.bytes > 0)
            .max_by_key(|view| view.bytes)
            .map(|view| view.backend)
    }

    /// Whether it would go through the page cache, and why. An object on a server has none.
    pub fn caching(&self) -> Option<Caching> {
        self.caching
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Assessment { backend, score, bytes, reasons } in &self.assessments {
            match score {
                Some(score) => writeln!(f, "{backend}: score {score}, carries {bytes} bytes")?,
                None => writeln!(f, "{backend}: refused")?,
            }
            for reason in reasons {
                writeln!(f, "  {reason} (remedy: {})", reason.remedy())?;
            }
        }
        self.caching.map_or(Ok(()), |caching| writeln!(f, "page cache: {caching}"))
    }
}

/// Explains a request of one plain range. Nothing is read, written or counted.
pub(crate) fn explain<B: Bidder + ?Sized>(
    bidders: &[Box<B>],
    request: &Request,
) -> Result<Explanation> {
    let store_len = request.lengths().swap_remove(0).map_err(|cause| request.refusal(cause))?;
    let router = Router { bidders, request, mode: RouteMode::Explained, store_len: &|_| store_len };
    let entry = &request.entries[0];
    let mut ranking = router.rank(entry.store, entry.place);

    // The range is offered even if none of it counts, so that the backends give their reasons.
    let counted = entry.available(store_len);
    let offered = Offered { span: entry.first_row(0), counted, declined: ByBackend::default() };
    let mut routes = Routes::default();
    if let Err(declined) = routes.assign(&mut ranking, offered) {
        routes.refuse(0, declined);
    }
    let assessments = Backend::ALL.map(|backend| {
        assess(backend, ranking.iter().find(|ranked| ranked.backend == backend), &routes)
    });
    let mut explanation = Explanation { assessments, caching: None };
    explanation.caching = match explanation.chosen() {
        Some(Backend::Direct) => Some(Caching::DirectPath),
        _ => request.stores[0].session().as_file().map(|session| {
            session.explain(request.direction, entry.offset..entry.offset + counted as u64)
        }),
    };
    Ok(explanation)
}

fn assess(backend: Backend, ranked: Option<&Ranked<'_>>, routes: &Routes) -> Assessment {
    let bid = ranked.map(|ranked| &ranked.bid);
    let mut reasons = routes.declined[backend];
    // A refusal is shown even if a better bid left nothing to refuse.
    if let Some(Terms::Refuses(refusal)) = bid.map(|bid| &bid.terms) {
        reasons |= *refusal;
    }
    let bytes = total_len(&routes.spans[backend]);
    let score = bid.map(|bid| bid.score).filter(|_| bytes > 0 || reasons.is_empty());
    Assessment { backend, score, bytes, reasons: reasons.iter().collect() }
}
