//! Talks to a child process in lines of JSON: one answer on its standard output for each order on
//! its standard input. A child ends when its input does, so none outlives this program.

use std::fmt;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Far longer than any step takes, unless it hangs.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// The child did not answer in time.
#[derive(Debug)]
pub(crate) struct TooSlow;

impl fmt::Display for TooSlow {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the process did not answer in time")
    }
}

impl std::error::Error for TooSlow {}

/// Dropping it kills the process.
pub(crate) struct Child {
    process: std::process::Child,
    orders: ChildStdin,
    answers: Receiver<String>,
}

impl Child {
    /// A command that runs this program in another role.
    pub(crate) fn own_command(role: &str) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(role);
        Ok(command)
    }

    pub(crate) fn spawn(mut command: Command) -> Result<Self> {
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process =
            process.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let orders = process.stdin.take().context("the child has no input")?;
        let output = process.stdout.take().context("the child has no output")?;
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(output).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        Ok(Self { process, orders, answers })
    }

    pub(crate) fn tell(&mut self, order: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(order)?;
        writeln!(self.orders, "{line}").context("the process has ended")
    }

    pub(crate) fn hear<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T> {
        let line = match self.answers.recv_timeout(limit) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => bail!(TooSlow),
            Err(RecvTimeoutError::Disconnected) => {
                bail!("the process ended with {}", self.process.wait()?)
            }
        };
        let answer: Result<T, String> =
            serde_json::from_str(&line).with_context(|| format!("cannot understand {line:?}"))?;
        answer.map_err(|why| anyhow!(why))
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, order: &impl Serialize) -> Result<T> {
        self.tell(order)?;
        self.hear(PATIENCE)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// In a child: the next order, or `None` if there will be no more.
pub(crate) fn next_order<T: DeserializeOwned>() -> Result<Option<T>> {
    let line = io::stdin().lines().next().transpose()?;
    Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
}

/// In a child: answers the last order.
pub(crate) fn answer(outcome: Result<impl Serialize>) -> Result<()> {
    let line = serde_json::to_string(&outcome.map_err(|error| format!("{error:#}")))?;
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// The CPU time of this process so far, in all its threads and in the kernel.
pub(crate) fn cpu_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
