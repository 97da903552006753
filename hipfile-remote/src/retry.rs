//! Tries a request again, with back-off, until the time in which no byte of it moved reaches the deadline.

use std::time::{Duration, Instant};

use hipfile_core::base::error::{Error, Result};

use crate::failure::{Failure, RetryAction, reword};
use crate::health::Health;
use crate::watchdog::within;

const INITIAL_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// How often to try a server that has never answered.
const TRIES_WITH_NO_CONTACT: u32 = 3;

/// The waits that a server asks for may add up to this many deadlines. With the default, that is the
/// five minutes in which the Hugging Face Hub counts requests.
const DEADLINES_OF_ASKED_WAITS: u32 = 5;

/// The attempts at one request.
pub(crate) struct Attempts<'a> {
    health: &'a Health,
    pub(crate) deadline: Duration,
    /// When there last was progress, moved on by the time since then that does not count.
    since: Instant,
    /// How many have failed since then.
    failures: u32,
    /// How long the server has made the request wait since then.
    asked_waits: Duration,
    /// How many have stalled, progress or not.
    pub(crate) stalls: u32,
    /// The error to report: the last with an HTTP status, or else the last that was not a stall.
    most_telling: Option<Error>,
}

impl<'a> Attempts<'a> {
    pub(crate) fn new(health: &'a Health) -> Self {
        Self::since(health, Instant::now())
    }

    /// For a request that has been waiting for the server since then.
    pub(crate) fn since(health: &'a Health, since: Instant) -> Self {
        Self {
            health,
            deadline: health.deadline,
            since,
            failures: 0,
            asked_waits: Duration::ZERO,
            stalls: 0,
            most_telling: None,
        }
    }

    pub(crate) fn note_progress(&mut self) {
        self.since = Instant::now();
        self.failures = 0;
        self.asked_waits = Duration::ZERO;
        self.most_telling = None;
    }

    /// Takes time that has just passed off the count.
    fn discount(&mut self, time: Duration) {
        self.since = (self.since + time).min(Instant::now());
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_sub(self.since.elapsed())
    }

    /// The timeout doubles with each stall, so that a slow server gets enough time in the end.
    fn doubled(&self, usual: Duration) -> Duration {
        usual.saturating_mul(1 << self.stalls.min(16))
    }

    /// How long the next attempt may be silent.
    pub(crate) fn timeout(&self, usual: Duration) -> Duration {
        // A last attempt needs a fair chance too.
        self.doubled(usual).min(self.time_left().max(usual.min(self.deadline / 4)))
    }

    /// The timeout from the server's latest measurements, ignoring the deadline.
    pub(crate) fn latest_timeout(&self) -> Duration {
        self.doubled(self.health.latency.lock().timeout())
    }

    /// Waits for as long as the server has asked, in its answer to this request or to another.
    pub(crate) async fn keep_quiet(&mut self) -> Result<()> {
        while let Some(wait) = self.health.quiet_time_left() {
            self.asked_waits += wait;
            if self.asked_waits > DEADLINES_OF_ASKED_WAITS * self.deadline {
                return Err(self.final_error(Failure::busy().error));
            }
            tokio::time::sleep(wait).await;
            self.discount(wait);
        }
        Ok(())
    }

    /// Waits until the next attempt is due, or gives the request's error.
    pub(crate) async fn after(&mut self, failure: Failure) -> Result<()> {
        let Failure { error, action, retry_after, moving_time } = failure;
        self.failures += 1;
        self.discount(moving_time);
        match action {
            RetryAction::None => return Err(error),
            RetryAction::Reconnect
                if self.failures >= TRIES_WITH_NO_CONTACT && !self.health.has_answered() =>
            {
                return Err(error);
            }
            RetryAction::SlowDown => self.health.note_throttle(),
            RetryAction::Restart => self.stalls += 1,
            RetryAction::Retry | RetryAction::Reconnect => {}
        }
        self.health.note_failure();
        if let Some(wait) = retry_after.filter(|wait| !wait.is_zero()) {
            if wait > DEADLINES_OF_ASKED_WAITS * self.deadline {
                return Err(reword(error, |reason| {
                    format!("{reason}; it asks to wait {wait:.0?}")
                }));
            }
            self.health.keep_quiet_for(wait);
        }
        let backoff = if action == RetryAction::Restart { Duration::ZERO } else { self.backoff() };
        let hides_status =
            !has_status(&error) && self.most_telling.as_ref().is_some_and(has_status);
        if action != RetryAction::Restart && !hides_status {
            self.most_telling = Some(error.clone());
        }
        if self.time_left().is_zero() {
            return Err(self.final_error(error));
        }
        tracing::debug!(origin = self.health.name, %error, ?backoff, "a request is tried again");
        self.keep_quiet().await?;
        tokio::time::sleep(backoff.min(self.time_left())).await;
        Ok(())
    }

    /// Exponential backoff with jitter, so that requests which failed together do not retry together.
    fn backoff(&self) -> Duration {
        let longest = INITIAL_BACKOFF.saturating_mul(1 << (self.failures - 1).min(16));
        longest.min(MAX_BACKOFF).mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    /// The last attempt may only have been cut off by the deadline.
    fn final_error(&mut self, last: Error) -> Error {
        let error = self.most_telling.take().unwrap_or(last);
        let Self { failures, deadline, .. } = self;
        reword(error, |reason| {
            format!("{reason}; gave up at attempt {failures}, with no progress in {deadline:?}")
        })
    }

    /// Repeats `attempt` until it succeeds. The first may be silent for `usual_timeout`.
    pub(crate) async fn run<T, E, F>(
        mut self,
        usual_timeout: Duration,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T>
    where
        E: Into<Failure>,
        F: Future<Output = Result<T, E>>,
    {
        loop {
            self.keep_quiet().await?;
            match within(self.timeout(usual_timeout), attempt()).await {
                Ok(value) => {
                    self.health.note_answer();
                    return Ok(value);
                }
                Err(failure) => self.after(failure).await?,
            }
        }
    }
}

fn has_status(error: &Error) -> bool {
    matches!(error, Error::Remote { status: Some(_), .. })
}
