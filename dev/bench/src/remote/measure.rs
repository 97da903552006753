//! Starts a client, and measures its runs from both ends of the connections.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use hipfile_cli::harness::{Child, TIMEOUT, Tuning, gigabytes, own_command};

use super::Work;
use super::client::{Job, Outcome, Question};
use super::server::{FOLDER, ServerProcess, Traffic};

/// One run, whose result was right.
pub(super) struct Trial {
    pub(super) outcome: Outcome,
    pub(super) traffic: Traffic,
}

impl Trial {
    pub(super) fn seconds(&self) -> f64 {
        self.outcome.run.seconds
    }
}

/// The runs of one client.
pub(super) struct Trials {
    pub(super) device: String,
    pub(super) first: Trial,
    /// There is at least one, and they go from the fastest to the slowest.
    pub(super) later: Vec<Trial>,
}

impl Trials {
    /// The later run of median time. Of two in the middle it is the slower.
    pub(super) fn median(&self) -> &Trial {
        &self.later[self.later.len() / 2]
    }

    pub(super) fn slowest(&self) -> &Trial {
        &self.later[self.later.len() - 1]
    }
}

pub(super) struct Client<'a> {
    server: &'a ServerProcess<'a>,
    child: Child,
    timeout: Duration,
    device: String,
    pub(super) tuning: Option<Tuning>,
}

impl<'a> Client<'a> {
    /// Returns at once, so that several clients can prepare together. `setting` has environment
    /// variables, as `NAME=value` with spaces between them.
    pub(super) fn start(server: &'a ServerProcess<'a>, work: Work, setting: &str) -> Result<Self> {
        let (mut command, mut timeout) = (own_command("remote-client")?, TIMEOUT);
        if work.is_peer() {
            command = Command::new(&server.options.python);
            command.arg(&server.options.peers);
            timeout = Duration::from_secs(server.options.peer_limit_s);
        }
        command.envs(setting.split(' ').filter_map(|pair| pair.split_once('=')));
        server.confine(&mut command);
        let shards = server.setup.shards.clone();
        let job = Job { work, endpoint: server.url.clone(), folder: FOLDER.into(), shards };
        let child = Child::start(&mut command, &job)?;
        Ok(Self { server, child, timeout, device: String::new(), tuning: None })
    }

    /// Waits until the client has prepared.
    pub(super) fn ready(mut self) -> Result<Self> {
        self.device = self.child.receive(TIMEOUT)?;
        Ok(self)
    }

    pub(super) fn trial(&mut self) -> Result<Trial> {
        self.server.take_traffic()?;
        self.child.send(&Question::Run { tuning: self.tuning })?;
        let ran = self.child.receive::<()>(self.timeout);
        let traffic = self.server.take_traffic()?;
        ran.with_context(|| {
            let (sent, at_once) = (gigabytes(traffic.bytes_sent), traffic.most_at_once);
            format!("it was sent {sent:.2} GB, with up to {at_once} requests in flight")
        })?;
        Ok(Trial { outcome: self.child.ask(&Question::Check)?, traffic })
    }

    /// A first run and `repeats` more, after which the process ends.
    pub(super) fn trials(mut self, repeats: u32) -> Result<Trials> {
        let first = self.trial()?;
        let mut later = (0..repeats).map(|_| self.trial()).collect::<Result<Vec<_>>>()?;
        later.sort_by(|one, other| one.seconds().total_cmp(&other.seconds()));
        Ok(Trials { device: self.device, first, later })
    }
}
