//! Tracks whether a listener's connection is in use, to close idle connections.
//!
//! A running request has its own deadlines. These timers cover the rest of a connection's life,
//! such as headers that trickle in or a response that the client does not read.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::limits::{FIRST_REQUEST_TIMEOUT, IDLE_TIMEOUT};

#[derive(Clone, Copy)]
struct State {
    running: usize,
    /// When the last request was answered.
    answered: Option<Instant>,
}

/// Counts the running requests of one connection.
#[derive(Clone)]
pub(super) struct Activity(Arc<watch::Sender<State>>);

/// Marks a request as running until it is dropped.
pub(super) struct Running(Activity);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| {
            *state = State { running: state.running - 1, answered: Some(Instant::now()) };
        });
    }
}

impl Activity {
    pub(super) fn new() -> Self {
        Self(Arc::new(watch::Sender::new(State { running: 0, answered: None })))
    }

    pub(super) fn begin(&self) -> Running {
        self.0.send_modify(|state| state.running += 1);
        Running(self.clone())
    }

    /// Completes when the connection has been idle for too long. Returns whether it ever had a
    /// request. The state is checked only when the time could be up, so a request sets no timer.
    pub(super) async fn idle_timeout(&self) -> bool {
        let mut deadline = Instant::now() + FIRST_REQUEST_TIMEOUT;
        loop {
            sleep_until(deadline).await;
            deadline = match *self.0.borrow() {
                State { running: 1.., .. } => Instant::now() + IDLE_TIMEOUT,
                State { answered: Some(at), .. } if at + IDLE_TIMEOUT > deadline => {
                    at + IDLE_TIMEOUT
                }
                State { answered, .. } => return answered.is_some(),
            };
        }
    }

    /// Completes once no request has been running for `time`.
    pub(super) async fn idle_for(&self, time: Duration) {
        let mut changes = self.0.subscribe();
        loop {
            changes.wait_for(|state| state.running == 0).await.ok();
            if tokio::time::timeout(time, changes.changed()).await.is_err() {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_times_out_unless_a_request_is_running() {
        let start = Instant::now();
        assert!(!Activity::new().idle_timeout().await);
        assert_eq!(start.elapsed(), FIRST_REQUEST_TIMEOUT);

        let activity = Activity::new();
        let long = 3 * IDLE_TIMEOUT;
        let start = Instant::now();
        let running = activity.begin();
        let request = async {
            tokio::time::sleep(long).await;
            drop(running);
        };
        let idle_for = async {
            activity.idle_for(Duration::from_secs(1)).await;
            start.elapsed().as_secs()
        };
        assert_eq!(
            tokio::join!(activity.idle_timeout(), idle_for, request),
            (true, long.as_secs() + 1, ())
        );
        assert_eq!(start.elapsed(), long + IDLE_TIMEOUT);
    }
}
