//! The text log: `tracing`'s standard lines, with senders' and users' text made harmless.

use std::fmt;
use std::io::IsTerminal;

use gpupipe_terminal::{harmless, harmless_lines};
use tracing::{Event, Subscriber};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::{Format, Writer, debug_fn};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::flood;

/// Whether standard error is a terminal that can show colour, and `NO_COLOR` does not forbid that.
pub(super) fn wants_colour() -> bool {
    std::io::stderr().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|value| value != "dumb")
}

/// Formats fields as `key=value`, with control characters escaped. A message may have several lines,
/// as a config error does; the later lines are indented, so that none can pass for a log line.
pub(super) fn harmless_fields() -> impl for<'a> FormatFields<'a> + Send + Sync + 'static {
    let field = debug_fn(|writer, field, value| {
        let text = format!("{value:?}");
        match field.name() {
            "message" => writer.write_str(&harmless_lines(&text).replace('\n', "\n    ")),
            name => write!(writer, "{name}={}", harmless(&text)),
        }
    });
    field.delimited(" ")
}

/// `tracing`'s standard line, followed by the count of similar lines that the flood filter left out.
pub(super) struct TextFormat(Format);

impl TextFormat {
    pub(super) fn new(has_colour: bool) -> Self {
        Self(Format::default().with_target(false).with_ansi(has_colour))
    }
}

impl<S, N> FormatEvent<S, N> for TextFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let Some(left_out) = flood::take_left_out() else {
            return self.0.format_event(context, writer, event);
        };
        let mut line = String::new();
        self.0.format_event(context, Writer::new(&mut line), event)?;
        writeln!(writer, "{} ({left_out} more like it were left out)", line.trim_end())
    }
}
