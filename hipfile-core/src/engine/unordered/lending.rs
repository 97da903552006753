//! A lent job's windows. A worker maps each, and the pump pins it and queues its copies. One that
//! cannot be lent after all is staged instead.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::job::UnorderedJob;
use crate::backend::{Lent, Shape, Window};
use crate::base::Backend;
use crate::base::Reason;
use crate::engine::pump::{Lend, LendOutcome};
use crate::store::file::{FileSession, Stamp};

impl UnorderedJob {
    fn session_of(&self, shape: &Shape) -> &FileSession {
        let session = self.work().request.stores[shape.store as usize].session();
        session.as_file().expect("only files are lent")
    }

    pub(super) fn lent(&self) -> Option<&Lent> {
        self.unordered.common.backends.get(self.backend).as_lent()
    }

    /// Maps a window on a worker, and hands it to the pump.
    pub(super) fn lend(self: Arc<Self>, window: Window) {
        let Window { shape, mut loan, mapping } = window;
        let start = Instant::now();
        let session = self.session_of(&shape);
        let Some((stamp, mapping)) =
            Stamp::of(&session.file, shape.hull.end).zip(mapping.get(session))
        else {
            drop(loan);
            return self.stage_instead(&shape);
        };
        loan.map(mapping);
        let mapping_time = start.elapsed();
        let job = Arc::clone(&self);
        let is_wanted = move || {
            job.work().stopped().is_none() && job.lent().and_then(Lent::objection).is_none()
        };
        let pump = Arc::clone(&self.unordered.common.pump);
        pump.lend(Lend {
            priority: self.work_priority(),
            loan,
            copies: shape.copies.clone(),
            is_wanted: Box::new(is_wanted),
            done: Box::new(move |lending| self.conclude(&shape, stamp, lending, mapping_time)),
        });
    }

    /// Ends a window that the pump has finished with.
    fn conclude(&self, shape: &Shape, stamp: Stamp, lending: LendOutcome, mapping_time: Duration) {
        let common = &self.unordered.common;
        let is_unchanged = Stamp::of(&self.session_of(shape).file, shape.hull.end) == Some(stamp);
        match lending {
            LendOutcome::Copied { pinning_time } if is_unchanged => {
                let time = mapping_time + pinning_time;
                common.backends.count_moved(Backend::Lent, self.work(), shape.bytes(), time);
                return self.end_pieces(shape.pieces.len());
            }
            LendOutcome::Refused if is_unchanged => {
                common.gpu.loans().back_off(Reason::LendingRefused)
            }
            _ => {}
        }
        self.stage_instead(shape);
    }

    /// Has a window's pieces staged, and the rest of this job's too. If anything is really wrong,
    /// staging finds it and names it.
    fn stage_instead(&self, shape: &Shape) {
        self.has_stopped_lending.store(true, Relaxed);
        self.hand_to_staged_job(shape.pieces.clone());
    }
}
