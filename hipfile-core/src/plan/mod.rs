//! From a request, by the backends' scores, to pieces. Nothing here moves a byte.

mod entries;
mod explain;
mod footprints;
mod grid;
mod named;
mod numbering;
mod pieces;
mod request;
mod route;
mod stretches;

pub(crate) use self::explain::explain;
pub use self::explain::{Assessment, Explanation};
pub(crate) use self::footprints::Detail;
pub(crate) use self::pieces::{Cut, Extent, MAX_EXTENTS, MIN_PIECE, Plan, Span, total_len};
pub(crate) use self::request::{Entry, Lengths};
pub use self::request::{Item, MAX_RANGES, Request, Rows};
pub(crate) use self::route::{
    Bid, Bidder, Offered, Pick, Picker, RangeGroup, RouteMode, Router, Routes, Terms,
};
