//! Logs the state of a driver or a GPU when the state changes, and not at every reading.

use tracing::Span;

use super::node::DriverState;
use super::report::{Profiling, Report, State};

/// The last message logged about a receiver's driver.
#[derive(Default)]
pub(super) struct DriverLog {
    last_message: String,
}

impl DriverLog {
    pub(super) fn update(
        &mut self,
        span: &Span,
        state: DriverState,
        problem: Option<&str>,
        gpus: usize,
    ) {
        let message = match problem {
            _ if state == DriverState::Released => "letting go of the driver, as ordered".into(),
            Some(cause) => format!("{cause}. It will keep trying"),
            None => format!("reading {gpus} GPU{}", if gpus == 1 { "" } else { "s" }),
        };
        if message == self.last_message {
            return;
        }
        if state == DriverState::Down {
            tracing::error!(parent: span, "{message}");
        } else {
            tracing::info!(parent: span, "{message}");
        }
        self.last_message = message;
    }
}

/// The last known state of one GPU, and of the GPU's profiling counters.
pub(super) struct GpuLog {
    pub state: State,
    profiling: Option<Profiling>,
}

impl GpuLog {
    pub(super) fn new() -> Self {
        Self { state: State::Up, profiling: None }
    }

    pub(super) fn update(&mut self, span: &Span, slot: usize, report: &Report) {
        if report.state != State::Unknown && report.state != self.state {
            match &report.state {
                State::Down(cause) => tracing::error!(parent: span, "GPU {slot} is down: {cause}"),
                _ => tracing::info!(parent: span, "GPU {slot} is back"),
            }
            self.state = report.state.clone();
        }
        if let Some(profiling) = report.profiling
            && self.profiling.replace(profiling) != Some(profiling)
            && let Some(reason) = profiling.reason()
            && ![Profiling::Unsupported, Profiling::Paused].contains(&profiling)
        {
            tracing::warn!(
                parent: span,
                "GPU {slot} has no profiling ({reason}). It will keep trying"
            );
        }
    }
}
