//! Runs each case on the targets of its scope, under a time limit: a deadlock must fail, not hang.

use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use hipfile::internals::core::device::host::Limits;
use hipfile::internals::core::engine::Config;
use hipfile::internals::core::pool::MIN_PINNED_LIMIT;
use hipfile::{Error, Runtime};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use super::{Case, Fixture, PassedInChild, Skip, double, is_simulated};

const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Names the target and the case that this process is the child of.
pub(super) const CHILD: &str = "HIPFILE_TEST_CHILD";

/// What a child says first if it cannot run here.
pub(super) const SKIPPED: &str = "skipped: ";

/// What can make a case's result differ, and so where it runs. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Scope {
    /// Nothing below the engine. The case runs on `host`, and on a real GPU.
    Host,
    /// The driver: also the double with a direct path, and the simulator.
    Driver,
    /// A driver's limits, the count of workers, and how a stream waits.
    Queues,
    /// Each way in which the direct path can be absent or fail.
    DirectPath,
}

#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) name: &'static str,
    pub(crate) config: Config,
}

impl Target {
    /// The narrowest scope whose cases run here.
    pub(super) fn scope(&self) -> Scope {
        match self.name {
            _ if std::env::var_os("HIPFILE_TEST_ALL").is_some() => Scope::Host,
            "hip" if is_simulated() => Scope::Driver,
            "double" if double::plays("thorough") => Scope::Driver,
            "double" if double::plays("ais") => Scope::Queues,
            "double" => Scope::DirectPath,
            "host-strict" | "host-meagre" => Scope::Queues,
            _ => Scope::Host,
        }
    }
}

fn targets() -> Vec<Target> {
    let base = Config::from_env().expect("the HIPFILE_* variables are valid");
    let on = |runtime| Config { runtime: Some(runtime), ..base.clone() };
    let strict = Config { host_limits: Limits::DRIVER, ..on(Runtime::Host) };
    let meagre = Config {
        force_callbacks: true,
        workers: Some(1),
        pinned_limit: MIN_PINNED_LIMIT,
        ..strict.clone()
    };
    let hip = if double::is_loaded() { "double" } else { "hip" };
    let all = [
        ("host", on(Runtime::Host)),
        ("host-strict", strict),
        ("host-meagre", meagre),
        (hip, on(Runtime::Hip)),
        ("cuda", on(Runtime::Cuda)),
    ];
    let chosen = all
        .into_iter()
        .filter(|(_, config)| base.runtime.is_none() || base.runtime == config.runtime);
    chosen.map(|(name, config)| Target { name, config }).collect()
}

fn run(target: &Target, case: Case) -> Result<Completion, Failed> {
    // A test that holds a stream would hold up another's frees and synchronisations.
    static GPU: Mutex<()> = Mutex::new(());
    let on_gpu = target.config.runtime != Some(Runtime::Host);
    let _turn = on_gpu.then(|| GPU.lock().unwrap_or_else(PoisonError::into_inner));

    let ((sender, receiver), fixture) = (mpsc::channel(), Fixture::new(target.clone(), case.name)?);
    let name = format!("{}::{}", target.name, case.name);
    std::thread::Builder::new().name(name.clone()).spawn(move || {
        let (result, gpu) = ((case.run)(&fixture), Arc::clone(fixture.engine().gpu()));
        drop(fixture);
        gpu.flush_reaper();
        sender.send(result)
    })?;
    match receiver.recv_timeout(TIME_LIMIT + crate::soak::duration()) {
        Ok(Ok(())) => Ok(Completion::Completed),
        Ok(Err(error)) if error.is::<PassedInChild>() => Ok(Completion::Completed),
        Ok(Err(error)) => match error.downcast::<Skip>() {
            Ok(Skip(reason)) => Ok(Completion::ignored_with(reason)),
            Err(error) => Err(format!("{error:?}").into()),
        },
        Err(mpsc::RecvTimeoutError::Disconnected) => Err("it panicked; see above".into()),
        Err(mpsc::RecvTimeoutError::Timeout) => {
            eprintln!("{name} hangs");
            std::process::abort()
        }
    }
}

pub(crate) fn main(suite: &[(&[Case], Scope)]) -> ExitCode {
    let cases_from = |narrowest| {
        suite.iter().filter(move |(_, scope)| *scope >= narrowest).flat_map(|(cases, _)| *cases)
    };
    if let Ok(parent) = std::env::var(CHILD) {
        let (target, case) = parent.split_once("::").expect("a test's full name");
        let target = targets().into_iter().find(|known| known.name == target).expect("a target");
        let case = cases_from(Scope::Host).find(|known| known.name == case).expect("a case");
        // A child that hangs must not outlive its parent.
        let _ =
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
        let result = Fixture::new(target, case.name).and_then(|fixture| (case.run)(&fixture));
        let Err(error) = result else { return ExitCode::SUCCESS };
        match error.downcast_ref::<Skip>() {
            Some(reason) => eprintln!("{SKIPPED}{reason}"),
            None => eprintln!("{error:?}"),
        }
        return ExitCode::FAILURE;
    }

    let (targets, mut trials) = (targets(), Vec::new());
    let everything = std::env::var_os("HIPFILE_RUNTIME").is_none();
    // These are the longest, so they start first.
    if everything {
        trials.extend(
            double::SUITES
                .iter()
                .map(|suite| Trial::test(format!("double::{}", suite.name), || suite.run())),
        );
    }
    for target in &targets {
        match target.config.open_driver() {
            Err(absent @ Error::NoGpu { .. }) if everything => {
                trials.push(Trial::ignorable_test(
                    format!("{}::everything", target.name),
                    move || Ok(Completion::ignored_with(absent)),
                ));
            }
            _ => trials.extend(cases_from(target.scope()).map(|&case| {
                let target = target.clone();
                Trial::ignorable_test(format!("{}::{}", target.name, case.name), move || {
                    run(&target, case)
                })
            })),
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
