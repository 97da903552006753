//! Small blocking requests run on the caller's thread: waking a worker would double their time.
//! They use the same router and the same piece runner as any other.
#![allow(unsafe_code)]

use super::Unordered;
use crate::backend::{Piece, Work};
use crate::base::{Backend, Direction};
use crate::device::{LiveStream, OpenStream, Place, Way};
use crate::plan::Extent;
use crate::pool::Block;

/// Up to this size, a copy is brief enough that a word behind it tells of its end sooner.
const BRIEF: usize = 16 << 10;

impl Unordered {
    /// Runs `work` here and now if it is one small range, and says whether it has.
    #[inline]
    pub(super) fn run_if_small(&self, work: &Work) -> bool {
        let [entry] = &work.request.entries[..] else { return false };
        // A caller who waited for a network here could not be interrupted.
        if work.request.has_remote_store() {
            return false;
        }
        // It is staged in step with the store's alignment, so that it can go around the cache.
        let staged_at = entry.offset as usize & (work.request.alignment() - 1);
        if entry.is_strided() || staged_at + entry.len > self.scratch.size() {
            return false;
        }
        // Asking for the store's length would cost a tenth of the call, and a short read tells as
        // much. But a read that meets the end may change the bytes past it, if they are the user's.
        if entry.place == Place::Host {
            let lengths = work.request.lengths();
            work.measure(&lengths, &lengths);
        }

        let backends = &self.common.backends;
        let routes = backends.route(work, &[]);
        let mut parts = routes.parts();
        let (Some((backend, &[span])), None) = (parts.next(), parts.next()) else { return false };
        let carrier = backends.get(backend);
        if carrier.reaches_device() {
            return false;
        }
        let extents = &[Extent::new(span, staged_at)];
        if carrier.needs_staging() {
            let Ok(Some(scratch)) = self.scratch.lease() else { return false };
            backends.commit(work, &routes);
            self.run_staged(
                backend,
                &Piece { work, extents, staging: Some(scratch.bytes()), delivery: None },
                &scratch,
            );
        } else {
            backends.commit(work, &routes);
            self.run_piece(backend, &Piece { work, extents, staging: None, delivery: None });
        }
        true
    }

    #[inline]
    fn run_staged(&self, backend: Backend, piece: &Piece<'_>, scratch: &Block) {
        scratch.pin_if_possible();
        match piece.work.request.direction {
            Direction::Read => {
                self.run_piece(backend, piece);
                self.copy_and_wait(Way::ToDevice, piece, scratch);
            }
            Direction::Write => {
                self.copy_and_wait(Way::ToHost, piece, scratch);
                self.run_piece(backend, piece);
            }
        }
    }

    #[inline]
    fn run_piece(&self, backend: Backend, piece: &Piece<'_>) {
        for leftover in self.common.backends.run(backend, piece) {
            leftover.give_up(piece.work);
        }
    }

    /// Copies the bytes of the piece that still count.
    #[inline]
    fn copy_and_wait(&self, way: Way, piece: &Piece<'_>, scratch: &Block) {
        let Piece { work, extents, .. } = *piece;
        let segments = work.wanted_segments(scratch.offset(), extents);
        if segments.is_empty() {
            return;
        }
        // SAFETY: we keep the block and the request's buffer until `run` has waited for the stream.
        let enqueue = |stream: LiveStream<'_>| unsafe {
            self.common.copier.enqueue(stream, way, scratch.slab(), &segments)
        };
        let last_word = scratch.size() - size_of::<u64>();
        let Extent { staged_at, len, .. } = extents[0];
        let has_word = (staged_at + len) as usize <= last_word && scratch.slab().view().is_some();
        let run = |stream: &OpenStream| {
            if has_word && len as usize <= BRIEF {
                stream.run_brief(scratch.word(last_word), enqueue)
            } else {
                stream.run(enqueue)
            }
        };
        if let Err(cause) = self.side_streams.get().and_then(run) {
            work.fail_all(extents, &cause);
        }
    }
}
