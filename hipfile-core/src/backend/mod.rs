//! How a piece travels. Each backend bids for bytes, and carries the pieces that it has won.
//!
//! To add one, give it a name in [`Backend`](crate::base::Backend), write its `Carrier`, and list
//! that where the engine is wired.

mod carrier;
mod direct;
mod in_place;
mod lent;
mod queues;
mod staged;
mod stats;
mod supplied;
mod tally;
mod work;

pub(crate) use self::carrier::{Backends, Carrier, Leftover, Piece};
pub use self::direct::DirectMode;
pub(crate) use self::direct::{Direct, DirectSettings};
pub(crate) use self::in_place::InPlace;
pub use self::lent::Lending;
pub(crate) use self::lent::{Frontier, Lent, LentSettings, Shape, Window};
pub use self::queues::{Histogram, QueueStats};
pub(crate) use self::queues::{QueueCounter, Queued};
pub(crate) use self::staged::Staged;
pub(crate) use self::stats::Counters;
pub use self::stats::{Stats, Totals};
pub(crate) use self::supplied::SupplyHandle;
pub use self::work::Placement;
pub(crate) use self::work::Work;
