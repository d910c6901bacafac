//! Sets up the log on standard error, as text or as JSON.
//!
//! An event belongs to the component whose span it runs in, or names with `parent:`. Lines are
//! written by the thread that logs them, with no buffer, so none is lost at exit or comes after the
//! final error.

mod component;
mod flood;
mod json;
mod text;

use std::io::Write;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::JsonFields;
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

/// The targets of warnings that `preview` and `explain` report in their result, and so do not log.
const SILENT_WHEN_OFFLINE: [&str; 2] = ["gpupipe::budget_overflow", "gpupipe::relabel_collision"];

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Logs")]
#[group(id = "logs")]
pub(crate) struct Options {
    /// How the log on standard error is written
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        env = "GPUPIPE_LOG_FORMAT",
        default_value = "text"
    )]
    log_format: Format,
    /// The least severe level that is logged
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        env = "GPUPIPE_LOG_LEVEL",
        default_value = "info"
    )]
    log_level: Level,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Level {
    Error,
    Warn,
    Info,
    Debug,
}

impl From<Level> for tracing::Level {
    fn from(level: Level) -> Self {
        match level {
            Level::Error => Self::ERROR,
            Level::Warn => Self::WARN,
            Level::Info => Self::INFO,
            Level::Debug => Self::DEBUG,
        }
    }
}

impl Options {
    /// Installs the process's log. `is_offline` is true for `preview` and `explain`.
    pub(crate) fn install(self, is_offline: bool) {
        // A failed write to standard error is not reported, since writing the report there would
        // fail too, and panic.
        let output = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .log_internal_errors(false);
        let output = match self.log_format {
            Format::Text => {
                let has_colour = text::wants_colour();
                let output = output.with_ansi(has_colour).fmt_fields(text::harmless_fields());
                output.event_format(text::TextFormat::new(has_colour)).boxed()
            }
            Format::Json => {
                output.fmt_fields(JsonFields::new()).event_format(json::JsonFormat).boxed()
            }
        };
        // The level and the flood filter apply only to the output, so that the status page gets
        // every component's last warning at any `--log-level`.
        tracing_subscriber::registry()
            .with(flood::FloodFilter::new(output, self.log_level.into()))
            .with(component::ComponentLayer)
            .with(self.targets(is_offline))
            .try_init()
            .ok();
    }

    /// Chooses the events that are recorded at all.
    fn targets(self, is_offline: bool) -> Targets {
        // The `kube` crate's log is turned off. It logs each failed request in full, while
        // gpupipe's receivers already report the failure with advice on fixing it.
        let mut targets =
            Targets::new().with_default(LevelFilter::INFO).with_target("kube", LevelFilter::OFF);
        if self.log_level == Level::Debug {
            // Only gpupipe's crates log at the debug level. Libraries would log headers, and so
            // secrets.
            targets = targets.with_target("gpupipe", LevelFilter::DEBUG);
        }
        if is_offline {
            for target in SILENT_WHEN_OFFLINE {
                targets = targets.with_target(target, LevelFilter::OFF);
            }
        }
        targets
    }

    /// Writes the error with which the process exits.
    pub(crate) fn report_exit(self, message: &str) {
        match self.log_format {
            Format::Json => tracing::error!("{}", message.trim_start_matches("error: ")),
            Format::Text => drop(writeln!(std::io::stderr(), "{message}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use tracing::Level as Severity;

    use super::*;

    #[test]
    fn debug_is_for_gpupipe_only_and_offline_commands_stay_quiet() {
        let options = Options { log_format: Format::Text, log_level: Level::Debug };
        assert!(options.targets(false).would_enable("gpupipe_net::http", &Severity::DEBUG));
        assert!(!options.targets(false).would_enable("hyper_util::client", &Severity::DEBUG));
        for target in SILENT_WHEN_OFFLINE {
            assert!(options.targets(false).would_enable(target, &Severity::WARN));
            assert!(!options.targets(true).would_enable(target, &Severity::WARN));
        }
    }
}
