//! Tries a request again, with back-off, until it has made no progress for the origin's deadline.

use std::pin::pin;
use std::time::{Duration, Instant};

use hipfile_core::base::error::{Error, Result};

use crate::failure::{Failure, RetryAction, reword};
use crate::origin::Origin;

const INITIAL_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// How often to try a server that has never answered.
const TRIES_WITH_NO_CONTACT: u32 = 3;

/// How often a waiting request reads its origin's timeout again.
const RECHECK: Duration = Duration::from_millis(25);

/// The attempts at one request.
pub(crate) struct Attempts<'a> {
    origin: &'a Origin,
    pub(crate) deadline: Duration,
    /// When there last was progress.
    since: Instant,
    /// How many have failed since then.
    failures: u32,
    /// How many have stalled, progress or not.
    pub(crate) stalls: u32,
    /// The error to report: the last with an HTTP status, or else the last that was not a stall.
    most_telling: Option<Error>,
}

impl<'a> Attempts<'a> {
    pub(crate) fn new(origin: &'a Origin) -> Self {
        Self::since(origin, Instant::now())
    }

    /// For a request that has been waiting for the origin since then.
    pub(crate) fn since(origin: &'a Origin, since: Instant) -> Self {
        let deadline = origin.settings.deadline;
        Self { origin, deadline, since, failures: 0, stalls: 0, most_telling: None }
    }

    pub(crate) fn note_progress(&mut self) {
        self.since = Instant::now();
        self.failures = 0;
        self.most_telling = None;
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

    /// The timeout from the origin's latest measurements, ignoring the deadline.
    pub(crate) fn latest_timeout(&self) -> Duration {
        self.doubled(self.origin.limit.lock().timeout())
    }

    /// Waits until the next attempt is due, or gives the request's error.
    pub(crate) async fn after(&mut self, failure: Failure) -> Result<()> {
        let Failure { error, action } = failure;
        self.failures += 1;
        match action {
            RetryAction::None => return Err(error),
            RetryAction::Reconnect
                if self.failures >= TRIES_WITH_NO_CONTACT && !self.origin.has_answered() =>
            {
                return Err(error);
            }
            RetryAction::SlowDown => self.origin.limit.lock().note_throttle(),
            RetryAction::Restart => self.stalls += 1,
            RetryAction::Retry | RetryAction::Reconnect => {}
        }
        self.origin.note_failure();
        let backoff = if action == RetryAction::Restart { Duration::ZERO } else { self.backoff() };
        let hides_status =
            !has_status(&error) && self.most_telling.as_ref().is_some_and(has_status);
        if action != RetryAction::Restart && !hides_status {
            self.most_telling = Some(error.clone());
        }
        if self.time_left().is_zero() {
            return Err(self.final_error(error));
        }
        tracing::debug!(origin = self.origin.name, %error, ?backoff, "a request is tried again");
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

    /// Repeats `attempt`, which is told how long it may be silent, until it succeeds.
    pub(crate) async fn run<T, F>(
        mut self,
        usual_timeout: Duration,
        mut attempt: impl FnMut(Duration) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        loop {
            match attempt(self.timeout(usual_timeout)).await {
                Ok(value) => {
                    self.origin.note_answer();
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

/// Gives up on `step` if it takes longer than `timeout`.
pub(crate) async fn within<T, E: Into<Failure>>(
    timeout: Duration,
    step: impl Future<Output = Result<T, E>>,
) -> Result<T, Failure> {
    let timed = tokio::time::timeout(timeout, step).await;
    timed.map_err(|_| Failure::stalled(timeout))?.map_err(Into::into)
}

/// As [`within`], but gives up sooner if the `latest` timeout is shorter. While our CPUs are busy,
/// answers are seen late and the timeout grows, so a request that began then would otherwise wait for
/// seconds.
pub(crate) async fn within_falling<T>(
    mut timeout: Duration,
    latest: impl Fn() -> Duration,
    step: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let since = Instant::now();
    let mut step = pin!(step);
    loop {
        let time_left = timeout.saturating_sub(since.elapsed());
        match tokio::time::timeout(time_left.min(RECHECK), &mut step).await {
            Ok(result) => return result,
            Err(_) if time_left <= RECHECK => return Err(Failure::stalled(timeout)),
            Err(_) => timeout = timeout.min(latest()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);
    const SHORT: Duration = Duration::from_millis(60);

    #[tokio::test]
    async fn a_silent_request_gets_the_shorter_of_its_first_and_latest_timeouts() {
        for (first, latest) in [(LONG, SHORT), (SHORT, LONG)] {
            let failure = within_falling::<()>(first, || latest, pending()).await.unwrap_err();
            assert_eq!(failure.error.to_string(), Failure::stalled(SHORT).error.to_string());
        }
    }

    #[tokio::test]
    async fn a_recheck_does_not_end_a_request() {
        let slow = async {
            tokio::time::sleep(3 * RECHECK).await;
            Ok(7)
        };
        assert_eq!(within_falling(LONG, || LONG, slow).await.unwrap(), 7);
    }
}
