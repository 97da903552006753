//! Random sequences of operations, against a model made of `Vec<u8>`s. The seed is fixed, unless
//! `HIPFILE_TEST_SEED` gives another.

use hipfile::CachePolicy;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::*;

const BUFFER: usize = 6 * MIB;

#[derive(Clone, Copy, Debug)]
enum Action {
    Read,
    Write,
    Fill(u8),
    SetLen,
    SwitchStream,
}

#[derive(Clone, Debug)]
struct Step {
    action: Action,
    way: Way,
    /// Which of the file's handles.
    handle: usize,
    offset: usize,
    at: usize,
    len: usize,
}

fn step() -> impl Strategy<Value = Step> {
    let size =
        || prop_oneof![0..10_000usize, (0..600usize).prop_map(|pages| pages * 4096), 0..BUFFER];
    let action = prop_oneof![5 => Just(Action::Read), 5 => Just(Action::Write), 2 => any::<u8>().prop_map(Action::Fill), 1 => Just(Action::SetLen), 1 => Just(Action::SwitchStream)];
    let way =
        prop_oneof![1 => Just(Way::Blocking), 1 => Just(Way::Background), 3 => Just(Way::Ordered)];
    (action, way, 0..3usize, size(), size(), size()).prop_map(
        |(action, way, handle, offset, at, len)| Step {
            action,
            way,
            handle,
            offset,
            at,
            len: len.min(BUFFER - at),
        },
    )
}

fn run(fx: &Fixture, steps: &[Step]) -> Outcome {
    let (mut memory, mut disk) = (pattern(1, BUFFER), pattern(2, 3 * MIB + 1));
    let ((file, path), buffer) = (fx.file_with(&disk)?, fx.gpu.alloc_from(&memory)?);
    let handles = [CachePolicy::Auto, CachePolicy::Use, CachePolicy::Bypass]
        .map(|policy| file.with_cache_policy(policy));
    let (mut stream, mut counts, mut in_background) =
        (fx.gpu.default_stream(), Vec::new(), Vec::new());

    for &Step { action, way, handle, offset, at, len } in steps {
        let (file, part, position) = (&handles[handle], buffer.slice(at..at + len)?, offset as u64);
        // The one wait that is the user's to make: streams do not wait for background requests.
        if way == Way::Ordered {
            for (request, count) in in_background.drain(..) {
                assert_eq!(hipfile::Completion::wait(request)?, count);
            }
        }
        match action {
            Action::Read => {
                let there = disk.get(offset..).unwrap_or_default();
                let count = len.min(there.len());
                memory[at..at + count].copy_from_slice(&there[..count]);
                match way {
                    Way::Blocking => assert_eq!(file.read_at(part, position)?, count),
                    Way::Background => {
                        in_background.push((file.read_at_background(part, position)?, count))
                    }
                    Way::Ordered => {
                        counts.push((file.read_at_async(part, position, &stream)?, count))
                    }
                }
            }
            Action::Write if len > 0 => {
                disk.resize(disk.len().max(offset + len), 0);
                disk[offset..offset + len].copy_from_slice(&memory[at..at + len]);
                match way {
                    Way::Blocking => assert_eq!(file.write_at(part, position)?, len),
                    Way::Background => {
                        in_background.push((file.write_at_background(part, position)?, len))
                    }
                    Way::Ordered => {
                        counts.push((file.write_at_async(part, position, &stream)?, len))
                    }
                }
            }
            Action::Write => {}
            Action::Fill(value) => {
                memory[at..at + len].fill(value);
                if way == Way::Ordered {
                    part.fill_async(value, &stream)
                } else {
                    part.fill(value)
                }?;
            }
            Action::SetLen => {
                disk.resize(offset, 0);
                file.set_len(position)?;
            }
            Action::SwitchStream => {
                let (event, next) = (fx.gpu.event()?, fx.gpu.stream()?);
                event.record(&stream)?;
                next.wait_event(&event)?;
                stream = next;
            }
        }
    }
    assert_same(&buffer.to_vec()?, &memory);
    assert_eq!(file.len()?, disk.len() as u64);
    assert_same(&std::fs::read(&path)?, &disk);
    for (request, count) in counts.into_iter().chain(in_background) {
        assert_eq!(request.wait()?, count);
    }
    Ok(std::fs::remove_file(path)?)
}

pub fn random_operations_match_a_model(fx: &Fixture) -> Outcome {
    let seed = std::env::var("HIPFILE_TEST_SEED").map_or(Ok(1), |seed| seed.parse())?;
    let config = Config {
        cases: 40,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    };
    let check = |steps: Vec<Step>| {
        run(fx, &steps).map_err(|error| TestCaseError::fail(format!("{error:?}")))
    };
    Ok(TestRunner::new(config).run(&prop::collection::vec(step(), 1..30), check)?)
}
