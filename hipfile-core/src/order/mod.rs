//! What must wait for what: claims on buffers and stores, completions, streams and events, and the
//! failures that later writes must not ignore.

mod buffer;
mod completion;
mod event;
mod faults;
mod ledger;
mod precedence;
mod store;
mod stream;
mod unreported;
mod watch;

pub(crate) use self::buffer::HeldBuffer;
pub use self::buffer::{Buffer, Operand, View, ViewMut};
pub use self::completion::{Completion, Outcome};
pub use self::event::{Event, HANDLE_BYTES, Record, Sharing};
pub(crate) use self::faults::{Faults, Upstream};
pub(crate) use self::ledger::{EVERYTHING, Earlier, Footprint, Ledger, normalize};
pub(crate) use self::precedence::{Precedence, Runner, Waiter};
pub use self::store::SharedStore;
pub use self::stream::Stream;
pub use self::unreported::MAX_UNREPORTED;
pub(crate) use self::unreported::Unreported;
