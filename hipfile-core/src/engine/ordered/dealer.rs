//! Which of an ordered job's pieces a worker gets.
//!
//! Pieces take turns in the places of a ring. A worker fills memory that it filled last about a
//! quarter faster than memory that another CPU did, so it may pass older pieces to get its own place.

#[derive(Debug)]
struct Place {
    /// The first of its pieces that has not been dealt.
    piece: usize,
    worker: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Dealer {
    places: Vec<Place>,
    /// Every piece before this one has been dealt.
    oldest: usize,
    total: usize,
}

impl Dealer {
    /// For `total` pieces. With one place, they go strictly in order.
    pub(super) fn new(total: usize, places: usize) -> Self {
        let places = (0..places.min(total)).map(|piece| Place { piece, worker: None });
        Self { places: places.collect(), oldest: 0, total }
    }

    pub(super) fn is_done(&self) -> bool {
        self.oldest == self.total
    }

    /// The first piece that has not been dealt.
    pub(super) fn oldest(&self) -> usize {
        self.oldest
    }

    fn place(&self, piece: usize) -> &Place {
        &self.places[piece % self.places.len()]
    }

    /// A piece for `worker`, if any can start. Pieces open in order, and become ready in any.
    pub(super) fn deal(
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

    use super::Dealer;

    #[test]
    fn a_worker_returns_to_its_place_or_else_takes_the_oldest_piece() {
        let mut dealer = Dealer::new(9, 3);
        let dealt = [0, 1, 2, 2, 0, 7, 1].map(|worker| dealer.deal(worker, |_| true, |_| true));
        assert_eq!(dealt, [0, 1, 2, 5, 3, 4, 6].map(Some));
    }

    proptest! {
        #[test]
        fn each_piece_is_dealt_once_and_as_soon_as_it_is_open(
            total in 0..80usize,
            places in 1..20usize,
            turns in prop::collection::vec((0..5usize, 0..4usize), 0..120),
        ) {
            let (mut dealer, mut left, mut open) = (Dealer::new(total, places), vec![true; total], 0);
            for (worker, opened) in turns.into_iter().chain(vec![(0, total); total]) {
                open = total.min(open + opened);
                match dealer.deal(worker, |piece| piece < open, |_| true) {
                    Some(piece) => assert!(piece < open && std::mem::take(&mut left[piece])),
                    None => assert!(!left[..open].contains(&true)),
                }
                assert_eq!(dealer.is_done(), !left.contains(&true));
            }
            assert!(dealer.is_done());
        }
    }
}
