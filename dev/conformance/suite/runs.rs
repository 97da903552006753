//! A run's steps, on a disk and on a prefix: which one it resumes from, and which it removes.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use hipfile::safetensors::{Checkpoint, Dtype, Run, SnapshotPool};
use hipfile::{Error, remote};
use hipfile_test_server::{Fault, Request};

use crate::support::served::{DENIED, Protocol, Served};
use crate::support::*;

/// A run's folder or prefix, whose files a case can change behind its back.
enum Place {
    Disk(PathBuf),
    Prefix(Served),
}

impl Place {
    fn both(fx: &Fixture) -> Result<[Self; 2]> {
        Ok([Self::Disk(fx.path()), Self::Prefix(Served::new()?)])
    }

    fn path(&self) -> PathBuf {
        match self {
            Self::Disk(folder) => folder.clone(),
            Self::Prefix(served) => served.url(Protocol::S3, "run").into(),
        }
    }

    fn run(&self, keep: usize) -> Result<Run> {
        Ok(Run::new(self.path())?.keep(keep)?)
    }

    /// All files at any depth, in order.
    fn files(&self) -> Result<Vec<String>> {
        fn walk(folder: &Path, prefix: &str, names: &mut Vec<String>) -> Outcome {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                let name = format!("{prefix}{}", entry.file_name().display());
                match entry.path().is_dir() {
                    true => walk(&entry.path(), &format!("{name}/"), names)?,
                    false => names.push(name),
                }
            }
            Ok(())
        }
        let mut names = Vec::new();
        match self {
            Self::Disk(folder) => walk(folder, "", &mut names)?,
            Self::Prefix(_) => {
                names.extend(remote::list(self.path())?.into_iter().map(|it| it.name))
            }
        }
        names.sort();
        Ok(names)
    }

    /// The names at the top, but for the run's own file.
    fn top(&self) -> Result<String> {
        let files = self.files()?;
        let mut names: Vec<_> = files.iter().filter_map(|it| it.split('/').next()).collect();
        names.retain(|name| *name != ".run.json");
        names.dedup();
        Ok(names.join(" "))
    }

    fn tensors_of(&self, step: u8) -> Result<String> {
        let is_it =
            |it: &String| it.starts_with(&format!("step-{step}/")) && it.ends_with("tensors");
        Ok(self.files()?.into_iter().find(is_it).expect("the step has a file"))
    }

    fn get(&self, name: &str) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Disk(folder) => fs::read(folder.join(name))?,
            Self::Prefix(served) => served.get(&format!("run/{name}")).expect("it is there"),
        })
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Outcome {
        match self {
            Self::Disk(folder) => {
                fs::create_dir_all(folder.join(name).parent().unwrap())?;
                fs::write(folder.join(name), bytes)?;
            }
            Self::Prefix(served) => served.put(&format!("run/{name}"), bytes),
        }
        Ok(())
    }

    fn remove(&self, name: &str) -> Outcome {
        match self {
            Self::Disk(folder) => fs::remove_file(folder.join(name))?,
            Self::Prefix(_) => remote::remove(remote::join(self.path(), name)?)?,
        }
        Ok(())
    }

    /// Flips a bit of a step's tensor. On a disk, the file is left with this time.
    fn rot(&self, step: u8, modified: SystemTime) -> Outcome {
        let name = self.tensors_of(step)?;
        let mut bytes = self.get(&name)?;
        *bytes.last_mut().unwrap() ^= 1;
        self.put(&name, &bytes)?;
        if let Self::Disk(folder) = self {
            fs::File::open(folder.join(name))?.set_modified(modified)?;
        }
        Ok(())
    }
}

/// One tensor, each of whose bytes is `step`.
fn checkpoint(fx: &Fixture, step: u8) -> Result<Checkpoint<'static>> {
    let mut checkpoint = Checkpoint::new(&fx.gpu);
    checkpoint.add("w", Dtype::U8, &[KIB], fx.gpu.alloc_from(&[step; KIB])?)?;
    Ok(checkpoint)
}

fn save(fx: &Fixture, run: &Run, steps: impl IntoIterator<Item = u8>) -> hipfile::Result<()> {
    let save = |step| checkpoint(fx, step).unwrap().save_to(&run.target(step.into()));
    steps.into_iter().try_for_each(save)
}

/// The step that the run resumes from, and those that it passes over.
fn resume(fx: &Fixture, run: &Run) -> hipfile::Result<Option<(u64, Vec<u64>)>> {
    let resumed = run.resume(|model| model.load(&fx.gpu)?["w"].data().to_vec())?;
    Ok(resumed.map(|resumed| {
        assert_eq!(resumed.value, [resumed.step as u8; KIB]);
        (resumed.step, resumed.passed_over.into_iter().map(|(step, _)| step).collect())
    }))
}

pub fn the_newest_steps_are_kept_and_the_last_is_resumed(fx: &Fixture) -> Outcome {
    let pool = SnapshotPool::new(&fx.gpu, MIB, 0)?;
    for place in Place::both(fx)? {
        let run = place.run(2)?;
        assert_eq!(resume(fx, &run)?, None);
        for step in [0, 8, 9, 10, 10] {
            drop(run.save(step.into(), &checkpoint(fx, step)?, &pool, &fx.stream)?);
        }
        assert_eq!(resume(fx, &run)?, Some((10, vec![])));
        fx.gpu.synchronize()?;
        assert_eq!(place.top()?, "step-10 step-9");

        assert_invalid!(save(fx, &run, [3]), "3 is before 10");
        save(fx, &Run::new(place.path())?, [11, 12])?;
        assert_eq!(place.top()?, "step-10 step-11 step-12 step-9");
        assert_invalid!(Run::new(place.path())?.keep(0), "at least one");
    }
    Ok(())
}

pub fn each_kind_of_damage_is_passed_over_and_never_counts(fx: &Fixture) -> Outcome {
    for place in Place::both(fx)? {
        save(fx, &place.run(9)?, 1..=6)?;
        place.rot(6, SystemTime::UNIX_EPOCH)?;
        place.put(&place.tensors_of(5)?, b"short")?;
        place.remove(&place.tensors_of(4)?)?;
        place.remove("step-3/.manifest.json")?;
        place.remove(&place.tensors_of(2)?)?;
        place.remove("step-2/.manifest.json")?;
        assert_eq!(resume(fx, &place.run(2)?)?, Some((1, vec![6, 5, 4, 3, 2])));

        // It goes on from there, and comes to steps that it has saved before.
        save(fx, &place.run(3)?, [3, 7])?;
        assert_eq!(place.top()?, "step-1 step-3 step-4 step-5 step-6 step-7");
        save(fx, &place.run(2)?, [8])?;
        assert_eq!(place.top()?, "step-7 step-8");

        (7..=8).try_for_each(|step| place.rot(step, SystemTime::UNIX_EPOCH))?;
        assert_invalid!(resume(fx, &place.run(2)?), "every step is damaged", "step 7", "step 8");
    }
    Ok(())
}

pub fn a_step_that_was_changed_on_the_disk_is_read_before_it_counts(fx: &Fixture) -> Outcome {
    let place = Place::Disk(fx.path());
    let later = SystemTime::now() + Duration::from_secs(60);
    save(fx, &place.run(2)?, 1..=2)?;
    place.rot(2, later)?;
    save(fx, &place.run(2)?, [3])?;
    assert_eq!(place.top()?, "step-1 step-2 step-3");
    // The second flip mends the first.
    (0..2).try_for_each(|_| place.rot(3, later))?;
    save(fx, &place.run(2)?, [4])?;
    assert_eq!(place.top()?, "step-3 step-4");
    Ok(())
}

pub fn nothing_that_the_run_did_not_write_is_removed_or_replaced(fx: &Fixture) -> Outcome {
    for place in Place::both(fx)? {
        let (run, other) = (place.run(1)?, Place::Disk(fx.path()));
        save(fx, &other.run(9)?, [2, 4])?;
        save(fx, &place.run(9)?, [3, 4])?;
        place.remove(&place.tensors_of(4)?)?;
        // Another run's steps are copied in: a new one, and one in the place of ours.
        for name in other.files()?.iter().filter(|name| name.starts_with("step-")) {
            place.put(name, &other.get(name)?)?;
        }
        let users =
            ["notes", "step-03/a", "step-3/notes", "step-5/model.safetensors", "step-best/a"];
        users.iter().try_for_each(|name| place.put(name, b"mine"))?;
        for step in [4, 5] {
            assert_eq!(save(fx, &run, [step]).unwrap_err().kind(), ErrorKind::AlreadyExists);
        }
        save(fx, &run, [6, 7])?;
        let mut left = place.files()?;
        left.retain(|name| !name.starts_with("step-7/") && !other.files().unwrap().contains(name));
        assert_eq!(left, users);
        assert_eq!(place.top()?, "notes step-03 step-2 step-3 step-4 step-5 step-7 step-best");
    }
    Ok(())
}

pub fn a_step_that_was_moved_away_behind_a_link_is_left_there(fx: &Fixture) -> Outcome {
    let (place, archive) = (Place::Disk(fx.path()), fx.path());
    save(fx, &place.run(1)?, [1])?;
    fs::rename(place.path().join("step-1"), &archive)?;
    std::os::unix::fs::symlink(&archive, place.path().join("step-1"))?;
    assert_eq!(resume(fx, &place.run(1)?)?, Some((1, vec![])));
    save(fx, &place.run(1)?, [2])?;
    assert_eq!(fs::read_dir(archive)?.count(), 2);
    Ok(())
}

pub fn a_lost_or_damaged_history_loses_no_step(fx: &Fixture) -> Outcome {
    for place in Place::both(fx)? {
        save(fx, &place.run(1)?, [1])?;
        place.put(".run.json", b"{\"vers")?;
        assert_eq!(resume(fx, &place.run(1)?)?, Some((1, vec![])));
        save(fx, &place.run(1)?, [2, 3])?;
        assert_eq!(place.top()?, "step-1 step-3");
        place.put(".run.json", b"{\"version\": 2}")?;
        assert_invalid!(save(fx, &place.run(1)?, [4]), "a later hipfile");
    }
    Ok(())
}

pub fn a_server_that_refuses_is_no_reason_to_go_back_or_to_remove(fx: &Fixture) -> Outcome {
    let place = Place::Prefix(Served::new()?);
    let Place::Prefix(served) = &place else { unreachable!() };
    let refuse = |picks: fn(&Request) -> bool, fault: Fault| {
        served.server.set_faults(move |request| picks(request).then(|| fault.clone()));
    };
    let run = place.run(1)?;
    let is_commit = |it: &Request| it.method == "PUT" && it.path.ends_with("manifest.json");
    refuse(is_commit, DENIED);
    assert_fails!(save(fx, &run, [1]), Error::Remote { .. });
    // A save that never ended is no damaged step.
    assert_eq!((place.top()?, resume(fx, &run)?), ("step-1".into(), None));
    served.behave();
    save(fx, &run, [2])?;
    refuse(is_commit, DENIED);
    assert_fails!(save(fx, &run, [3]), Error::Remote { .. });
    assert_eq!((place.top()?, resume(fx, &run)?), ("step-2 step-3".into(), Some((2, vec![]))));

    refuse(|it| it.method == "DELETE" || it.parameter("delete").is_some(), DENIED);
    assert_fails!(save(fx, &run, [4]), Error::Remote { .. }, "the new one is saved");
    refuse(|it| it.path.contains("step-4/shard"), DENIED);
    assert_fails!(resume(fx, &run), Error::Remote { status: Some(403), .. });
    served.behave();
    save(fx, &run, [5])?;
    assert_eq!(place.top()?, "step-5");
    Ok(())
}

pub fn a_run_that_is_killed_at_any_moment_resumes_from_its_last_durable_step(
    fx: &Fixture,
) -> Outcome {
    if let Some(folder) = role() {
        fs::remove_dir(fx.folder())?;
        let run = Run::new(folder)?.keep(1)?;
        for step in resume(fx, &run)?.map_or(0, |(step, _)| step as u8 + 1)..250 {
            save(fx, &run, [step])?;
            println!("{step}");
        }
        return Ok(());
    }
    let (place, mut random) = (Place::Disk(fx.path()), Random(7));
    for _ in 0..20 {
        let mut child = fx.child(place.path().to_str().unwrap())?.stdout(Stdio::piped()).spawn()?;
        let mut said = BufReader::new(child.stdout.take().unwrap()).lines();
        let Some(first) = said.next() else { break };
        std::thread::sleep(Duration::from_micros(random.below(8000) as u64));
        kill(child)?;
        let durable: u64 = said.last().unwrap_or(first)?.parse()?;
        let (step, passed_over) = resume(fx, &place.run(1)?)?.unwrap();
        assert!((durable..=durable + 1).contains(&step) && passed_over.is_empty());
    }
    save(fx, &place.run(1)?, [255])?;
    assert_eq!(
        place.files()?,
        [".run.json", "step-255/.manifest.json", "step-255/model.safetensors"]
    );
    Ok(())
}

pub fn the_stored_sample_resumes_and_is_the_runs_own(fx: &Fixture) -> Outcome {
    let sample = Place::Disk(Path::new(env!("CARGO_MANIFEST_DIR")).join("../compat/run-1"));
    skip_unless(sample.path().exists(), "the checkout is not here")?;
    for place in Place::both(fx)? {
        sample.files()?.iter().try_for_each(|name| place.put(name, &sample.get(name)?))?;
        let before = fx.gpu.stats().checks().bytes;
        assert_eq!(resume(fx, &place.run(2)?)?, Some((1, vec![2])));
        assert_eq!(fx.gpu.stats().checks().bytes - before, KIB as u64);
        save(fx, &place.run(1)?, [4])?;
        assert_eq!(place.top()?, "step-4");
    }
    Ok(())
}
