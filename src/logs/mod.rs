//! The log: for a terminal, a file or a machine.

mod flood;

use std::fmt::{self, Write as _};
use std::io::{IsTerminal, Write as _};
use std::time::{Instant, SystemTime};

use flood::Gates;
use gpupipe_pipeline::metrics::Role;
use gpupipe_status::last_errors;
use parking_lot::Mutex;
use serde::Serialize;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use gpupipe_terminal::harmless_lines;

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
    /// The least that is logged
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        env = "GPUPIPE_LOG_LEVEL",
        default_value = "info"
    )]
    log_level: Least,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// There is none below `info`, where libraries would log headers, and so secrets.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Least {
    Error,
    Warn,
    Info,
}

impl Options {
    /// A command that `is_offline` says in its result what the processors would log.
    pub(crate) fn install(self, is_offline: bool) {
        let quiet = ["budget::overflow", "relabel::collisions"].into_iter().filter(|_| is_offline);
        let quiet = quiet.map(|module| (format!("gpupipe_processors::{module}"), LevelFilter::OFF));
        let targets = Targets::new().with_default(LevelFilter::INFO).with_targets(quiet);
        // It logs each failed request in full, and the `kubelet` receiver says what to do about it.
        let targets = targets.with_target("kube", LevelFilter::OFF);
        let style = match self.log_format {
            Format::Json => Style::Json,
            Format::Text if !std::io::stderr().is_terminal() => Style::File,
            Format::Text => Style::Terminal {
                has_colour: std::env::var_os("NO_COLOR").is_none_or(|own| own.is_empty())
                    && std::env::var_os("TERM").is_none_or(|own| own != "dumb"),
            },
        };
        let least = [Level::ERROR, Level::WARN, Level::INFO][self.log_level as usize];
        let log = Log { style, least, gates: Mutex::default() };
        tracing_subscriber::registry().with(log).with(targets).try_init().ok();
    }

    /// Says why the process ends.
    pub(crate) fn last_words(self, message: &str) {
        match self.log_format {
            Format::Json => tracing::error!("{}", message.trim_start_matches("error: ")),
            Format::Text => drop(writeln!(std::io::stderr(), "{message}")),
        }
    }
}

#[derive(Clone, Copy)]
enum Style {
    Terminal { has_colour: bool },
    File,
    Json,
}

#[derive(Serialize)]
struct Line<'a> {
    time: &'a str,
    level: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    component: Option<&'a str>,
    message: &'a str,
    /// Like it, since the last one that was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    left_out: Option<u64>,
}

impl Style {
    fn line(self, level: Level, message: &str, left_out: u64) -> String {
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let note = match left_out {
            0 => String::new(),
            _ => format!(" ({left_out} more like it were left out)"),
        };
        let text = harmless_lines(message) + &note;
        let clock = time.get(11..19).unwrap_or_default();
        match self {
            Self::File => format!("{time} {level:>5} {text}\n"),
            Self::Terminal { has_colour: false } => format!("{clock}Z {level:>5} {text}\n"),
            Self::Terminal { has_colour: true } => {
                let colour = match level {
                    Level::ERROR => 31,
                    Level::WARN => 33,
                    _ => 32,
                };
                format!("\x1b[2m{clock}Z\x1b[0m \x1b[{colour}m{level:>5}\x1b[0m {text}\n")
            }
            Self::Json => {
                let line = Line {
                    time: &time,
                    level: &level.as_str().to_lowercase(),
                    component: component_of(message).map(|(_, name, _)| name),
                    message,
                    left_out: (left_out > 0).then_some(left_out),
                };
                serde_json::to_string(&line).unwrap_or_default() + "\n"
            }
        }
    }
}

/// Splits a message that begins with ``receiver `name`: `` into the role, the name and the rest.
fn component_of(line: &str) -> Option<(Option<Role>, &str, &str)> {
    let (word, rest) = line.split_once('`')?;
    let mut roles = [Role::Receiver, Role::Processor, Role::Exporter].into_iter();
    let role = roles.find(|role| word.strip_suffix(' ') == Some(role.word()));
    let (name, rest) = rest.split_once("`: ")?;
    (role.is_some() || word.is_empty()).then_some((role, name, rest))
}

struct Log {
    style: Style,
    least: Level,
    gates: Mutex<Gates<tracing::callsite::Identifier>>,
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (level, mut message) = (*event.metadata().level(), Message::default());
        event.record(&mut message);
        let mut left_out = Some(0);
        if level <= Level::WARN {
            if let Some((role, component, rest)) = component_of(&message.0) {
                last_errors::record(role, component, rest);
            }
            left_out =
                self.gates.lock().pass(event.metadata().callsite(), &message.0, Instant::now());
        }
        if let Some(left_out) = left_out.filter(|_| level <= self.least) {
            let line = self.style.line(level, &message.0, left_out);
            std::io::stderr().write_all(line.as_bytes()).ok();
        }
    }
}

/// An event's message, and then its other fields.
#[derive(Default)]
struct Message(String);

impl Visit for Message {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.0.insert_str(0, &format!("{value:?}")),
            name => _ = write!(self.0, " {name}={value:?}"),
        }
    }
}
