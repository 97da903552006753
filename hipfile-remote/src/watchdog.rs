//! Ends an attempt once no byte of it has moved for a while, in either direction.
//!
//! `object_store` stands between an attempt and its transport, and passes on neither the progress of a
//! request nor its status. Both run in one task, so the transport reports them in a task-local record.

use std::pin::pin;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::failure::Failure;
use crate::transport::Reply;

/// How often a waiting attempt looks at its progress, and reads its timeout again.
const RECHECK: Duration = Duration::from_millis(25);

struct Record {
    began_at: Instant,
    moved_at: Instant,
    /// The time spent in [`excused`] waits that have ended.
    excused_time: Duration,
    /// How many such waits are under way.
    excuses: u32,
    /// Of the latest request.
    outcome: Option<Result<Reply, Failure>>,
}

tokio::task_local! {
    static RECORD: Mutex<Record>;
}

fn with_record<T>(action: impl FnOnce(&mut Record) -> T) -> Option<T> {
    RECORD.try_with(|record| action(&mut record.lock())).ok()
}

/// Notes that the current attempt has sent or received something. An error page does not count.
pub(crate) fn note_progress() {
    with_record(|record| record.moved_at = Instant::now());
}

pub(crate) fn note_outcome(outcome: Result<Reply, Failure>) {
    with_record(|record| record.outcome = Some(outcome));
}

/// How the current attempt's latest request has ended. A user's own store reports none.
pub(crate) fn outcome() -> Option<Result<Reply, Failure>> {
    with_record(|record| record.outcome.clone())?
}

/// How long the current attempt has taken, less its excused waits.
pub(crate) fn elapsed() -> Duration {
    with_record(|record| record.began_at.elapsed().saturating_sub(record.excused_time))
        .unwrap_or_default()
}

/// Waits for something that is not the server's to give, and has a deadline of its own or needs none.
pub(crate) async fn excused<T>(wait: impl Future<Output = T>) -> T {
    struct Excuse(Instant);
    impl Drop for Excuse {
        fn drop(&mut self) {
            with_record(|record| {
                record.excuses = record.excuses.saturating_sub(1);
                record.excused_time += self.0.elapsed();
                record.moved_at = Instant::now();
            });
        }
    }
    with_record(|record| record.excuses += 1);
    let _excuse = Excuse(Instant::now());
    wait.await
}

/// Gives up on `attempt` once it has been silent for `timeout`.
pub(crate) async fn within<T, E: Into<Failure>>(
    timeout: Duration,
    attempt: impl Future<Output = Result<T, E>>,
) -> Result<T, Failure> {
    within_falling(timeout, || timeout, attempt).await
}

/// As [`within`], but gives up sooner if the `latest` timeout is shorter. While our CPUs are busy,
/// answers are seen late and the timeout grows, so a request that began then would otherwise wait for
/// seconds.
pub(crate) async fn within_falling<T, E: Into<Failure>>(
    first: Duration,
    latest: impl Fn() -> Duration,
    attempt: impl Future<Output = Result<T, E>>,
) -> Result<T, Failure> {
    let watched = async {
        let mut attempt = pin!(attempt);
        let failure = loop {
            if let Ok(result) = tokio::time::timeout(RECHECK, &mut attempt).await {
                match result {
                    Ok(value) => return Ok(value),
                    Err(cause) => break cause.into(),
                }
            }
            let timeout = first.min(latest());
            let is_silent =
                |record: &mut Record| record.excuses == 0 && record.moved_at.elapsed() >= timeout;
            if with_record(is_silent) == Some(true) {
                break Failure::stalled(timeout);
            }
        };
        let moving_time = with_record(|record| record.moved_at - record.began_at);
        Err(Failure { moving_time: moving_time.unwrap_or_default(), ..failure })
    };
    let now = Instant::now();
    let record = Record {
        began_at: now,
        moved_at: now,
        excused_time: Duration::ZERO,
        excuses: 0,
        outcome: None,
    };
    RECORD.scope(Mutex::new(record), watched).await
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
            let silent = pending::<Result<(), Failure>>();
            let failure = within_falling(first, || latest, silent).await.unwrap_err();
            assert_eq!(failure.error.to_string(), Failure::stalled(SHORT).error.to_string());
        }
    }

    #[tokio::test]
    async fn an_excused_wait_is_no_stall() {
        let slow = async {
            excused(tokio::time::sleep(3 * SHORT)).await;
            Ok::<_, Failure>(7)
        };
        assert_eq!(within(SHORT, slow).await.unwrap(), 7);
    }
}
