//! A process that measures when it is asked to. Questions and answers are lines of JSON.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What the process says to one question. After an error, it is ready for the next.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Answer<T> {
    Ok(T),
    Error(String),
}

/// Dropping it ends the process.
pub(super) struct Child {
    process: std::process::Child,
    questions: ChildStdin,
    /// A thread reads them, so that the wait for one can have a limit.
    answers: Receiver<String>,
}

impl Child {
    pub(super) fn start(command: &mut Command) -> Result<Self> {
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process =
            started.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let questions = process.stdin.take().context("the process has no input")?;
        let output = process.stdout.take().context("the process has no output")?;
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(output).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        Ok(Self { process, questions, answers })
    }

    /// If this fails, the process is of no further use.
    pub(super) fn ask<T: DeserializeOwned>(
        &mut self,
        question: &impl Serialize,
        limit: Duration,
    ) -> Result<Answer<T>> {
        const ENDED: &str = "its process ended";
        let line = serde_json::to_string(question)? + "\n";
        self.questions.write_all(line.as_bytes()).ok().context(ENDED)?;
        match self.answers.recv_timeout(limit) {
            Ok(line) => {
                serde_json::from_str(&line).with_context(|| format!("{line:?} is not an answer"))
            }
            Err(RecvTimeoutError::Timeout) => bail!("no answer in {limit:?}"),
            Err(RecvTimeoutError::Disconnected) => bail!(ENDED),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // The wait keeps the release of its GPU memory out of the next measurement.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The child's side: answers each question on standard input, until that is closed.
pub(super) fn serve<Q: DeserializeOwned, T: Serialize>(
    mut answer: impl FnMut(Q) -> Result<T>,
) -> Result<()> {
    for line in std::io::stdin().lines() {
        let answer = match answer(serde_json::from_str(&line?)?) {
            Ok(value) => Answer::Ok(value),
            Err(error) => Answer::Error(crate::describe(&error)),
        };
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&answer)?)?;
    }
    Ok(())
}
