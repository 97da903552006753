//! Adds files to a directory, and makes them its checkpoint all at once.
//!
//! A transaction deletes only what the record does not name. In a folder it has the lock. On a prefix
//! it claims a generation that no rival has, and replaces the record by a conditional write.

use std::collections::BTreeMap;
use std::io::ErrorKind::{AlreadyExists, NotFound};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hipfile_core::base::{Use, cancel, error};

use super::lock::Lock;
use super::new_file::{marked_by, marker_for, unmarked};
use super::record::{Expiries, MOST_ATTEMPTS};
use super::{Directory, Layout, Names, NewFile, Record, Shard};
use crate::{Error, Result};

/// Which checkpoint a commit may take the place of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Replaces {
    /// The first rival to finish wins.
    Nothing,
    /// Any whose generation is not above this one, so the last rival to begin wins.
    UpTo(u64),
    Anything,
}

/// A save or a copy. Dropping it before its commit deletes the files that it has added.
#[derive(Debug)]
pub struct Transaction {
    directory: Arc<dyn Directory>,
    layout: Layout,
    replaces: Replaces,
    /// The files that the record named when it began, if there was one. It is `Err` if that is damaged.
    old: Result<Option<Names>>,
    in_place: bool,
    /// Its own files, and its claim.
    pub(super) added: Names,
    /// Files that the commit deletes although no record names them.
    doomed: Names,
    /// Files that the commit leaves, whatever they look like.
    spared: Names,
    lock: Option<Lock>,
}

/// What one attempt at a commit finds in the directory.
struct Found {
    /// The record to be replaced, unless there is none or it is damaged.
    record: Option<Record>,
    /// The files and the expiries of that record. Each takes a pass over it, so they are kept.
    replaced: Names,
    expiries: Expiries,
    present: Names,
}

fn rivalry(reason: impl std::fmt::Display) -> Error {
    error::invalid("checkpoint", format!("{reason}; another process is saving there"))
}

impl Transaction {
    /// Waits for the directory's lock. Those who share it may each change only their own files.
    pub(super) fn new(
        directory: Arc<dyn Directory>,
        layout: Layout,
        kind: Use,
        replaces: Replaces,
    ) -> Result<Self> {
        let lock = directory.lock(kind)?;
        let old =
            match Record::read(&*directory, &layout).map(|old| old.as_ref().map(Record::files)) {
                damaged @ Err(Error::Invalid { is_file_content: true, .. }) => damaged,
                other => Ok(other?),
            };
        let [added, doomed, spared] = Default::default();
        Ok(Self { directory, layout, replaces, old, in_place: false, added, doomed, spared, lock })
    }

    /// For shards whose generation the caller has chosen, and which outlive the transaction.
    pub(crate) fn join(directory: Arc<dyn Directory>, generation: u64, kind: Use) -> Result<Self> {
        Self::new(directory, Layout::model(), kind, Replaces::UpTo(generation))
    }

    /// Begins a save of shards, and gives its generation.
    pub(crate) fn begin(directory: Arc<dyn Directory>) -> Result<(Self, u64)> {
        let mut save = Self::new(directory, Layout::model(), Use::Exclusive, Replaces::Anything)?;
        save.reclaim(&Names::new())?;
        let generation = save.claim(1)?;
        Ok((save, generation))
    }

    /// Begins a copy of `files`, and gives each its name there. They keep their names if neither a
    /// reader nor a rival can be using those. `others` are the rest of the files that are copied.
    pub fn begin_copy(
        directory: Arc<dyn Directory>,
        layout: Layout,
        files: &Names,
        others: Names,
        in_place: bool,
    ) -> Result<(Self, BTreeMap<String, String>)> {
        let mut copy = Self::new(directory, layout, Use::Exclusive, Replaces::Anything)?;
        copy.reclaim(files)?;
        let own_generation = copy.layout.newest(files);
        let generation = copy.claim(own_generation.unwrap_or(1))?;
        let is_first = generation == 1 && matches!(copy.old, Ok(None));
        let is_claimed = is_first || own_generation == Some(generation);
        let keeps_names = is_claimed && copy.directory.names()?.is_disjoint(files);
        let new_name = |(index, name): (usize, &String)| {
            let shard = Shard { generation, index, count: files.len() };
            let new = if keeps_names { name.clone() } else { copy.layout.unique_name(shard, name) };
            (name.clone(), new)
        };
        let new_names = files.iter().enumerate().map(new_name).collect();
        // A plain copy would have written over these.
        copy.doomed = files.clone();
        copy.spared = others;
        copy.in_place = in_place;
        Ok((copy, new_names))
    }

    /// Whether files are written under their own names, for a mount that cannot rename.
    pub(crate) fn set_in_place(&mut self, in_place: bool) {
        self.in_place = in_place;
    }

    fn old_files(&self) -> &Names {
        static NONE: Names = Names::new();
        self.old.iter().flatten().next().unwrap_or(&NONE)
    }

    /// The generation that the record names, if we wrote it. Fails if the record is damaged.
    pub(crate) fn committed_generation(&self) -> Result<Option<u64>> {
        self.old.as_ref().map_err(Clone::clone)?;
        Ok(self.layout.newest(self.old_files()))
    }

    /// Frees the space that killed saves took, and killed copies of `copied`.
    pub(super) fn reclaim(&self, copied: &Names) -> Result<()> {
        // With no lock, what looks left over may be a rival's work.
        let (Some(_), Ok(old)) = (&self.lock, &self.old) else { return Ok(()) };
        let present = self.directory.names()?;
        // With no record and no marker, the files may be a checkpoint that has lost its record.
        let is_marker =
            |name: &&String| marked_by(name).is_some() && self.layout.is_generated(name);
        let markers: Names = present.iter().filter(is_marker).cloned().collect();
        let generation_of = |name: &str| self.layout.shard_of(name).map(|shard| shard.generation);
        let unfinished: Vec<_> = markers.iter().map(|name| generation_of(name)).collect();
        let is_left_over = |name: &&String| match generation_of(name) {
            generation @ Some(_) => old.is_some() || unfinished.contains(&generation),
            None if self.layout.is_generated(name) => old.is_some() || !markers.is_empty(),
            None => {
                copied.contains(unmarked(name))
                    && !markers.is_empty()
                    && !copied.is_subset(&present)
            }
        };
        let leftovers: Names =
            present.difference(self.old_files()).filter(is_left_over).cloned().collect();
        if !leftovers.is_empty() {
            // A crash must not bring back an older record, whose files these may be.
            self.directory.sync()?;
            self.remove_quietly(&leftovers);
        }
        Ok(())
    }

    /// Markers go last, so that a kill leaves no unfinished save that has none. A failure only costs
    /// space.
    fn remove_quietly(&self, names: &Names) {
        let (markers, files) = names.iter().cloned().partition(|name| marked_by(name).is_some());
        let _ = self.directory.remove(&files).and_then(|()| self.directory.remove(&markers));
    }

    /// Takes a generation of at least `lowest`, which is above all that are here and is ours alone.
    fn claim(&mut self, lowest: u64) -> Result<u64> {
        let mut present = self.directory.names()?;
        for _ in 0..MOST_ATTEMPTS {
            let last = self.layout.newest(present.union(self.old_files())).unwrap_or(0);
            let exhausted =
                || error::invalid("folder", "a shard in it has the highest step there is");
            let generation = last.checked_add(1).ok_or_else(exhausted)?.max(lowest);
            let claim = self.layout.claim(generation);
            let is_ours = self.directory.create_if_absent(&claim)?;
            self.added.extend(is_ours.then(|| claim.clone()));
            // Since our listing, a rival may have claimed it, finished and withdrawn its claim.
            present = self.directory.names()?;
            let is_same = |name: &String| self.layout.newest([name]) == Some(generation);
            if is_ours && !present.iter().any(|name| *name != claim && is_same(name)) {
                self.replaces = Replaces::UpTo(generation);
                return Ok(generation);
            }
        }
        Err(rivalry("no generation could be claimed"))
    }

    /// Deletes the shards that `is_unwanted` picks, and their drafts.
    pub(crate) fn remove_shards(&self, is_unwanted: impl Fn(Shard) -> bool) -> Result<()> {
        let mut names = self.directory.names()?;
        names.retain(|name| self.layout.shard_of(name).is_some_and(&is_unwanted));
        self.directory.remove(&names)
    }

    /// A file that allows no more than `mode` does, or the old checkpoint.
    fn new_file(&self, name: &str, mode: u32) -> Result<NewFile> {
        let single = format!("model.{}", self.layout.extension());
        let old = self.old_files().first().into_iter().chain([&single]);
        let mode = old.filter_map(|name| self.directory.mode(name)).fold(mode, |all, it| all & it);
        Ok(NewFile::new(self.directory.path_of(name)?, self.in_place).with_mode(mode))
    }

    /// A file that outlives the transaction, whether or not that is committed.
    pub(crate) fn add_lasting(&self, name: &str, mode: u32) -> Result<NewFile> {
        self.new_file(name, mode)?.marked(name)
    }

    /// A file of the new checkpoint, which allows no more than `mode`.
    pub fn add(&mut self, name: &str, mode: u32) -> Result<NewFile> {
        // A killed copy may have left it.
        let marker = Names::from([marker_for(name)]);
        self.lock.iter().try_for_each(|_| self.directory.remove(&marker))?;
        self.added.insert(name.into());
        self.add_lasting(name, mode)
    }

    fn look(&self) -> Result<Found> {
        let record = Record::read_sound(&*self.directory, &self.layout)?;
        let replaced = record.as_ref().map(Record::files).unwrap_or_default();
        let expiries = record.as_ref().map(Record::expiries).unwrap_or_default();
        Ok(Found { record, replaced, expiries, present: self.directory.names()? })
    }

    /// Refuses a commit that a rival has come before, or whose `files` are not all there.
    fn check(&self, record: &Record, files: &Names, found: &Found) -> Result<()> {
        let Found { record: current, replaced, expiries, present } = found;
        let is_own = || current.as_ref().is_some_and(|it| it.save_id() == record.save_id());
        if self.replaces == Replaces::Nothing && present.contains(self.layout.record()) && !is_own()
        {
            return Err(error::remote(AlreadyExists, None, "it has been taken by another save"));
        }
        let newest = self.layout.newest(replaced);
        if let (Replaces::UpTo(own), Some(newest)) = (self.replaces, newest)
            && newest > own
        {
            return Err(rivalry(format_args!("generation {newest} has been saved meanwhile")));
        }
        // A rival's commit lists our files before it deletes them.
        let is_lost = |name: &&String| !present.contains(*name) || expiries.contains_key(*name);
        let Some(lost) = files.iter().find(is_lost) else { return Ok(()) };
        if matches!(self.replaces, Replaces::UpTo(_)) {
            return Err(rivalry(format_args!("{lost} is gone")));
        }
        let reason = "another process is saving there, or the ranks do not share the folder";
        Err(error::remote(NotFound, None, format!("{lost:?} is missing; {reason}")))
    }

    /// What a commit of `files` leaves unused, and when each may be deleted.
    fn outdated(&self, files: &Names, found: Found) -> Expiries {
        let Found { replaced, expiries: known, present, .. } = found;
        let after_grace = seconds_from_now(self.directory.grace_period().unwrap_or_default());
        let expiry = |name: &String| {
            // A record may come from anywhere, so only what looks like a shard is deleted for it.
            let is_shard = name.rsplit('.').next() == Some(self.layout.extension());
            let is_abandoned = match (self.layout.shard_of(name), self.replaces) {
                (Some(shard), Replaces::UpTo(own)) => {
                    shard.generation < own || *name == self.layout.claim(own)
                }
                _ => self.layout.is_generated(name),
            };
            let is_other_form =
                self.layout.is_other_form(name) && self.replaces != Replaces::Nothing;
            if self.layout.is_ambiguous_with(name) {
                Some(0)
            } else if is_shard && known.contains_key(name) {
                Some(known[name])
            } else if is_other_form || (is_shard && replaced.contains(name)) {
                Some(after_grace)
            } else {
                (is_abandoned || self.doomed.contains(unmarked(name))).then_some(0)
            }
        };
        let unused =
            present.into_iter().filter(|it| !files.contains(it) && !self.spared.contains(it));
        unused.filter_map(|name| expiry(&name).map(|time| (name, time))).collect()
    }

    /// Makes `record` the directory's, durably, and then deletes what it outdates.
    pub fn commit(mut self, mut record: Record) -> Result<()> {
        cancel::check()?;
        let name = self.layout.record().to_owned();
        let draft = self.new_file(&name, 0o666)?.builder.clone();
        let files = record.files();
        for _ in 0..MOST_ATTEMPTS {
            let mut outdated = None;
            let is_replaced = self.directory.replace(&name, &draft, &mut || {
                let found = self.look()?;
                self.check(&record, &files, &found)?;
                let all = self.outdated(&files, found);
                let mut listed = all.clone();
                listed.retain(|name, _| self.lock.is_none() && marked_by(name).is_none());
                listed.retain(|name, _| !self.layout.is_ambiguous_with(name));
                record.set_expiries(&listed);
                let bytes = record.encode()?;
                outdated = Some(all);
                Ok(bytes)
            });
            // A write that seems to have failed may have landed, so its files must stay.
            if outdated.is_some() && !matches!(is_replaced, Ok(false)) {
                self.added.clear();
            }
            if is_replaced? {
                return self.remove_expired(outdated.unwrap_or_default());
            }
        }
        Err(rivalry(format_args!("{name} keeps changing")))
    }

    fn remove_expired(&self, outdated: Expiries) -> Result<()> {
        let now = seconds_from_now(Duration::ZERO);
        let expired = outdated.into_iter().filter(|(_, time)| *time <= now).map(|(name, _)| name);
        let (misleading, rest) = expired.partition(|name| self.layout.is_ambiguous_with(name));
        self.directory.remove(&misleading)?;
        self.remove_quietly(&rest);
        self.directory.sync()
    }

    /// Deletes the directory's checkpoint, apart from the `spared` files, since one in another form
    /// has been put there.
    pub fn withdraw(directory: Arc<dyn Directory>, layout: Layout, spared: &Names) -> Result<()> {
        let this = Self::new(directory, layout, Use::Exclusive, Replaces::Anything)?;
        this.directory.remove(&[this.layout.record().into()].into())?;
        this.directory.sync()?;
        let mut files = this.old_files() & &this.directory.names()?;
        files.retain(|name| !spared.contains(name) && name.ends_with(this.layout.extension()));
        this.directory.remove(&files)
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.remove_quietly(&self.added);
    }
}

fn seconds_from_now(delay: Duration) -> u64 {
    (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() + delay).as_secs()
}
