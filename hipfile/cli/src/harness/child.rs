//! Child processes that answer questions, in lines of JSON on their standard input and output.
//!
//! A child's first line of input is its setup, which it answers once it is ready. It ends when its
//! input does, so none outlives its parent. dev/bench/peers/child.py is the same side in Python.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A child that takes this long to answer has hung.
pub const TIMEOUT: Duration = Duration::from_secs(600);

/// After an error, the child is ready for the next question.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer<T> {
    Ok(T),
    Error(String),
}

/// The errors after which a child is of no further use.
#[derive(Debug, thiserror::Error)]
pub enum Lost {
    #[error("its process ended")]
    Ended,
    #[error("no answer in {0:?}")]
    TimedOut(Duration),
    #[error("{0:?} is not an answer")]
    Malformed(String, #[source] serde_json::Error),
}

static OWN_COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

/// Says how this program is run, where its executable is an interpreter.
pub fn set_own_command(words: Vec<OsString>) {
    let _ = OWN_COMMAND.set(words);
}

/// A command that runs this program again.
pub fn own_command(subcommand: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    if let Some([program, arguments @ ..]) = OWN_COMMAND.get().map(Vec::as_slice) {
        command = Command::new(program);
        command.args(arguments);
    }
    command.arg(subcommand);
    Ok(command)
}

/// The parent's side. Dropping it kills the process.
pub struct Child {
    process: std::process::Child,
    /// A thread reads them, so that the wait for one can time out.
    answers: Receiver<String>,
}

impl Child {
    /// Does not wait for the answer to `setup`, so that several children can prepare at once.
    pub fn start(command: &mut Command, setup: &impl Serialize) -> Result<Self> {
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process =
            started.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let output = process.stdout.take().context("the process has no output")?;
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(output).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        let mut child = Self { process, answers };
        child.send(setup).map(|()| child)
    }

    pub fn send(&mut self, question: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(question)? + "\n";
        let input = self.process.stdin.as_mut().context("the process has no input")?;
        // This fails if the process has ended, which the wait for its answer then reports.
        let _ = input.write_all(line.as_bytes());
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> Result<T> {
        let line = self.answers.recv_timeout(timeout).map_err(|error| match error {
            RecvTimeoutError::Timeout => Lost::TimedOut(timeout),
            RecvTimeoutError::Disconnected => Lost::Ended,
        })?;
        match serde_json::from_str(&line).map_err(|error| Lost::Malformed(line, error))? {
            Answer::Ok(value) => Ok(value),
            Answer::Error(error) => bail!(error),
        }
    }

    pub fn ask<T: DeserializeOwned>(&mut self, question: &impl Serialize) -> Result<T> {
        self.send(question)?;
        self.receive(TIMEOUT)
    }

    /// Closes the child's input, and lets it clean up and end by itself.
    pub fn finish(mut self) -> Result<()> {
        let status = self.process.wait()?;
        ensure!(status.success(), "a child process ended with {status}");
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // The wait keeps the release of its GPU memory out of the next measurement.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The child's side: gives `main` its setup. If that fails, the error is the child's last answer.
pub fn run<S: DeserializeOwned>(main: impl FnOnce(S) -> Result<()>) -> Result<()> {
    let line = io::stdin().lines().next().context("the child was given no setup")??;
    main(serde_json::from_str(&line)?).or_else(|error| reply(Err::<(), _>(error)))
}

/// Answers the setup with `ready`, and then each question until there are no more.
pub fn serve<Q: DeserializeOwned, T: Serialize>(
    ready: impl Serialize,
    mut answer: impl FnMut(Q) -> Result<T>,
) -> Result<()> {
    reply(Ok(ready))?;
    io::stdin().lines().try_for_each(|line| reply(answer(serde_json::from_str(&line?)?)))
}

pub fn reply(result: Result<impl Serialize>) -> Result<()> {
    let answer = result.map_or_else(|error| Answer::Error(crate::describe(&error)), Answer::Ok);
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&answer)?)?)
}
