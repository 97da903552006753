//! Starts a client, and measures its runs from both ends of the connections.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::child::{Child, PATIENCE, TooSlow};
use crate::client::{Checked, Job, Order, Timing, Work};
use crate::layout::{BUCKET, PREFIX};
use crate::plain::Tuning;
use crate::server::{ServerProcess, Traffic};

/// One run, whose result was right.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub(crate) timing: Timing,
    pub(crate) traffic: Traffic,
    pub(crate) checked: Checked,
}

/// The runs of one client.
pub(crate) struct Runs {
    pub(crate) device: String,
    pub(crate) first: Run,
    /// From the fastest to the slowest.
    pub(crate) later: Vec<Run>,
}

impl Runs {
    /// The later run of median time. Of two in the middle it is the slower.
    pub(crate) fn median(&self) -> &Run {
        self.later.get(self.later.len() / 2).unwrap_or(&self.first)
    }
}

pub(crate) struct Client {
    child: Child,
    /// It is known once the client is ready.
    device: Option<String>,
    run_limit: Duration,
}

impl Client {
    /// Starts one of this program's own loaders.
    pub(crate) fn own(server: &ServerProcess, work: Work) -> Result<Self> {
        Self::start(server, Child::own_command("client")?, work, PATIENCE)
    }

    /// Returns at once, so that several clients can prepare together.
    pub(crate) fn start(
        server: &ServerProcess,
        mut command: Command,
        work: Work,
        run_limit: Duration,
    ) -> Result<Self> {
        server.confine(&mut command);
        let mut child = Child::spawn(command)?;
        child.tell(&Job {
            work,
            endpoint: server.url.clone(),
            folder: format!("{BUCKET}/{PREFIX}"),
            layout: server.setup.layout.clone(),
        })?;
        Ok(Self { child, device: None, run_limit })
    }

    /// Waits until the client has prepared, and returns its device's name.
    pub(crate) fn ready(&mut self) -> Result<&str> {
        if self.device.is_none() {
            self.device = Some(self.child.hear(PATIENCE)?);
        }
        Ok(self.device.as_deref().unwrap_or_default())
    }

    pub(crate) fn tune(&mut self, tuning: Tuning) -> Result<()> {
        self.ready()?;
        self.child.ask(&Order::Tune(tuning))
    }

    pub(crate) fn run(&mut self, server: &mut ServerProcess) -> Result<Run> {
        self.ready()?;
        server.take_traffic()?;
        self.child.tell(&Order::Run)?;
        let timing = self.child.hear(self.run_limit);
        let traffic = server.take_traffic()?;
        if timing.as_ref().is_err_and(|error| error.is::<TooSlow>()) {
            let seconds = self.run_limit.as_secs_f64();
            let speed = traffic.bytes_sent as f64 / seconds / 1e9;
            let at_once = traffic.most_at_once;
            bail!("stopped after {seconds} s, having been sent {speed:.2} GB/s, {at_once} at once");
        }
        Ok(Run { timing: timing?, traffic, checked: self.child.ask(&Order::Check)? })
    }

    /// A first run and `repeats` more, after which the process ends.
    pub(crate) fn runs(mut self, server: &mut ServerProcess, repeats: u32) -> Result<Runs> {
        let device = self.ready()?.to_owned();
        let first = self.run(server)?;
        let mut later = (0..repeats).map(|_| self.run(server)).collect::<Result<Vec<_>>>()?;
        later.sort_by(|one, other| one.timing.seconds.total_cmp(&other.timing.seconds));
        Ok(Runs { device, first, later })
    }
}
