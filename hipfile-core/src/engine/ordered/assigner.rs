//! Which of an ordered job's pieces a worker gets.
//!
//! Each place in a ring is used by one piece after another. A worker fills memory that it filled last
//! about a quarter faster than memory that another CPU did, so it may skip ahead to its own place.

#[derive(Debug)]
struct Place {
    /// The first of its pieces that has not been assigned.
    piece: usize,
    worker: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Assigner {
    places: Vec<Place>,
    /// Every piece before this one has been assigned.
    oldest: usize,
    total: usize,
}

impl Assigner {
    /// For `total` pieces. With one place, they go strictly in order.
    pub(super) fn new(total: usize, places: usize) -> Self {
        let places = (0..places.min(total)).map(|piece| Place { piece, worker: None });
        Self { places: places.collect(), oldest: 0, total }
    }

    pub(super) fn is_done(&self) -> bool {
        self.oldest == self.total
    }

    /// The first piece that has not been assigned.
    pub(super) fn oldest(&self) -> usize {
        self.oldest
    }

    fn place(&self, piece: usize) -> &Place {
        &self.places[piece % self.places.len()]
    }

    /// A piece for `worker`, if any can start. Pieces open in order, and become ready in any.
    pub(super) fn assign(
        &mut self,
        worker: usize,
        is_open: impl Fn(usize) -> bool,
        is_ready: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let count = self.places.len();
        let mut open = (self.oldest..self.total.min(self.oldest + count))
            .take_while(|piece| is_open(*piece))
            .filter(|piece| self.place(*piece).piece == *piece && is_ready(*piece));
        let own = open.clone().find(|piece| self.place(*piece).worker == Some(worker));
        let piece = own.or_else(|| open.next())?;
        self.places[piece % count] = Place { piece: piece + count, worker: Some(worker) };
        while !self.is_done() && self.place(self.oldest).piece > self.oldest {
            self.oldest += 1;
        }
        Some(piece)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Assigner;

    #[test]
    fn a_worker_returns_to_its_place_or_else_takes_the_oldest_piece() {
        let mut assigner = Assigner::new(9, 3);
        let assigned =
            [0, 1, 2, 2, 0, 7, 1].map(|worker| assigner.assign(worker, |_| true, |_| true));
        assert_eq!(assigned, [0, 1, 2, 5, 3, 4, 6].map(Some));
    }

    proptest! {
        #[test]
        fn each_piece_is_assigned_once_and_as_soon_as_it_is_open(
            total in 0..80usize,
            places in 1..20usize,
            turns in prop::collection::vec((0..5usize, 0..4usize), 0..120),
        ) {
            let (mut assigner, mut left, mut open) = (Assigner::new(total, places), vec![true; total], 0);
            for (worker, opened) in turns.into_iter().chain(vec![(0, total); total]) {
                open = total.min(open + opened);
                match assigner.assign(worker, |piece| piece < open, |_| true) {
                    Some(piece) => assert!(piece < open && std::mem::take(&mut left[piece])),
                    None => assert!(!left[..open].contains(&true)),
                }
                assert_eq!(assigner.is_done(), !left.contains(&true));
            }
            assert!(assigner.is_done());
        }
    }
}
