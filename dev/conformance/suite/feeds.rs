//! A feed of versions: a server catches up from whatever it holds.

use std::fs;
use std::path::{Path, PathBuf};

use hipfile::Error;
use hipfile::safetensors::{Applied, Dtype, Feed, Tracker, Weights};

use crate::checksums::flip;
use crate::support::served::{Protocol, Served};
use crate::support::weights::*;
use crate::support::*;

/// It publishes a step at a time, and remembers each version.
struct Trainer<'a> {
    fx: &'a Fixture,
    feed: Feed,
    tracker: Tracker,
    versions: Vec<State>,
}

impl<'a> Trainer<'a> {
    fn new(fx: &'a Fixture, folder: &Path) -> Result<Self> {
        let feed = Feed::new(folder)?.whole_every(3)?;
        Ok(Self { fx, feed, tracker: Tracker::new(&fx.gpu), versions: Vec::new() })
    }

    fn publish(&mut self, steps: usize) -> Outcome {
        for _ in 0..steps {
            let number = self.versions.len() as u64;
            let first = || State::of([("w", Values::new(Dtype::BF16, &[100, 200]))]);
            let state = self.versions.last().map_or_else(first, |last| last.stepped(number));
            let live = state.on(&self.fx.gpu)?;
            assert_eq!(self.feed.publish(&mut self.tracker, &live.checkpoint()?)?, number);
            self.versions.push(state);
        }
        Ok(())
    }

    /// Has a server catch up that claims to hold one version, and holds another.
    fn serve(&self, claimed: Option<usize>, held: usize) -> Result<Applied> {
        let version_of = |number: usize| {
            self.versions[number]
                .on(&self.fx.gpu)?
                .checkpoint()?
                .version()
                .map_err(anyhow::Error::from)
        };
        let live = self.versions[held].on(&self.fx.gpu)?;
        let mut weights = live.weights()?;
        weights.set_version(claimed.map(version_of).transpose()?);
        let update = self.feed.fetch(&self.fx.gpu, weights.version())?.unwrap();
        live.now()?.assert_is(&self.versions[held]);
        let applied = update.apply(&mut weights)?;
        live.now()?.assert_is(self.versions.last().unwrap());
        assert_eq!(update.number() + 1, self.versions.len() as u64);
        assert!(self.feed.fetch(&self.fx.gpu, weights.version())?.is_none());
        Ok(applied)
    }
}

/// Each file's number, with a `d` if it is a delta, and its path.
fn files(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let (name, path) =
            entry.map(|it| (it.file_name().to_string_lossy().into_owned(), it.path()))?;
        let number = name.get(3..11).and_then(|digits| digits.parse::<u64>().ok());
        let kind = if name.contains("-from-") { "d" } else { "" };
        found.push((number.map_or(name, |number| format!("{number}{kind}")), path));
    }
    found.sort();
    Ok(found)
}

fn damage(folder: &Path, file: &str) -> Outcome {
    let (_, path) = files(folder)?.into_iter().find(|(name, _)| name == file).unwrap();
    flip(&path, fs::metadata(&path)?.len() - 30, 0)
}

pub fn a_server_catches_up_from_any_version_in_a_folder_or_a_prefix(fx: &Fixture) -> Outcome {
    let served = Served::new()?;
    for folder in [fx.path(), served.url(Protocol::S3, "feed").into()] {
        let mut trainer = Trainer::new(fx, &folder)?;
        assert!(trainer.feed.fetch(&fx.gpu, None)?.is_none());
        trainer.publish(8)?;
        for held in 0..7 {
            let expected = if held < 2 { Applied::Reloaded } else { Applied::InPlace };
            assert_eq!(trainer.serve(Some(held), held)?, expected);
        }
        assert_eq!(trainer.serve(None, 0)?, Applied::Reloaded);
        assert_eq!(trainer.serve(Some(6), 5)?, Applied::Reloaded);
    }
    Ok(())
}

pub fn only_old_versions_and_dead_drafts_are_removed(fx: &Fixture) -> Outcome {
    let folder = fx.path();
    let mut trainer = Trainer::new(fx, &folder)?;
    trainer.publish(1)?;
    fs::write(folder.join("notes"), "mine")?;
    fs::write(folder.join(".v1-00000001-0123456789abcdef.hipack.writing"), "")?;
    trainer.publish(7)?;
    let names =
        || files(&folder).map(|all| all.into_iter().map(|(name, _)| name).collect::<Vec<_>>());
    let expected = ["3", "3d", "4d", "5d", "6", "6d", "7d", "notes"];
    assert_eq!(names()?, expected);

    // A trainer that has started again adds nothing for the same weights, and then goes on by deltas.
    let live = trainer.versions[7].on(&fx.gpu)?;
    trainer.tracker = Tracker::new(&fx.gpu);
    assert_eq!(trainer.feed.publish(&mut trainer.tracker, &live.checkpoint()?)?, 7);
    assert_eq!(names()?, expected);
    trainer.publish(1)?;
    assert_eq!(trainer.serve(Some(7), 7)?, Applied::InPlace);
    trainer.tracker = Tracker::new(&fx.gpu);
    trainer.publish(1)?;
    assert_eq!(names()?, ["6", "6d", "7d", "8d", "9", "notes"]);
    assert_eq!(trainer.serve(Some(8), 8)?, Applied::Reloaded);
    Ok(())
}

pub fn a_damaged_file_is_gone_around_or_fails_the_fetch(fx: &Fixture) -> Outcome {
    let folder = fx.path();
    let mut trainer = Trainer::new(fx, &folder)?;
    trainer.publish(8)?;
    damage(&folder, "3d")?;
    assert_eq!(trainer.serve(Some(2), 2)?, Applied::Reloaded);
    damage(&folder, "6")?;
    assert_eq!(trainer.serve(Some(2), 2)?, Applied::Reloaded);
    assert_eq!(trainer.serve(Some(3), 3)?, Applied::InPlace);
    let update = trainer.feed.fetch(&fx.gpu, Some("0123456789abcdef".parse()?))?.unwrap();
    State::loaded(&update.model()?, &fx.gpu)?.assert_is(&trainer.versions[7]);
    damage(&folder, "7d")?;
    let held = trainer.versions[6].on(&fx.gpu)?.checkpoint()?.version()?;
    assert_fails!(trainer.feed.fetch(&fx.gpu, Some(held)), Error::Invalid { .. });
    trainer.publish(2)?;
    assert_eq!(trainer.serve(Some(6), 6)?, Applied::Reloaded);
    Ok(())
}

pub fn a_rank_follows_with_its_columns(fx: &Fixture) -> Outcome {
    let mut trainer = Trainer::new(fx, &fx.path())?;
    let (buffer, mut weights) = (fx.buffer(100 * 100)?, Weights::new(&fx.gpu));
    weights.add_slice("w", Dtype::BF16, &[0..100, 150..200], &buffer)?;
    for expected in [Applied::Reloaded, Applied::InPlace] {
        trainer.publish(2)?;
        let update = trainer.feed.fetch(&fx.gpu, weights.version())?.unwrap();
        assert_eq!(update.apply(&mut weights)?, expected);
        let newest = trainer.versions.last().unwrap();
        let columns: Vec<_> = newest.0["w"].bytes.chunks(400).map(|row| &row[300..]).collect();
        assert_same(&buffer.to_vec()?, &columns.concat());
        State::loaded(&update.model()?, &fx.gpu)?.assert_is(newest);
    }
    Ok(())
}

/// The first three versions of this state, with a whole one first.
fn sample_states() -> [State; 3] {
    let values = |dtype| Values::new(dtype, &[3, 1001]);
    let first = State::of([
        ("bf16", values(Dtype::BF16)),
        ("f32", values(Dtype::F32)),
        ("f8", values(Dtype::F8_E4M3)),
        ("ids", Values::new(Dtype::I64, &[5])),
    ]);
    let second = first.stepped(1);
    let third = second.stepped(2);
    [first, second, third]
}

pub fn the_stored_sample_opens_and_is_what_a_trainer_writes(fx: &Fixture) -> Outcome {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("../compat/feed-1");
    skip_unless(sample.exists(), "the checkout is not here")?;
    let (folder, states) = (fx.path(), sample_states());
    let (feed, mut tracker) = (Feed::new(&folder)?, Tracker::new(&fx.gpu));
    for state in &states {
        feed.publish(&mut tracker, &state.on(&fx.gpu)?.checkpoint()?)?;
    }
    assert_eq!(files(&sample)?.len(), 3);
    for (_, path) in files(&sample)? {
        assert_same(&fs::read(folder.join(path.file_name().unwrap()))?, &fs::read(&path)?);
    }
    let update = Feed::new(&sample)?.fetch(&fx.gpu, None)?.unwrap();
    State::loaded(&update.model()?, &fx.gpu)?.assert_is(&states[2]);
    Ok(())
}
