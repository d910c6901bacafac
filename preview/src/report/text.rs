//! Writes the report for a person: short tables, without the sections that have nothing to say.

use std::collections::BTreeSet;
use std::time::Duration;

use bytesize::ByteSize;
use gpupipe_gpu::catalogue::Field;
use gpupipe_terminal::{counted, grouped, paragraph, quantity, rounded, table};

use super::before_after::BeforeAfter;
use super::config_summary::ConfigSummary;
use super::double_counting::DoubleCount;
use super::fleet::{Fleet, HEAD_HOURS};
use super::input_summary::InputSummary;
use super::labels::Multiplier;
use super::losses::{Collision, Dropped};
use super::sections::Report;
use super::tables::{
    MAX_BRIEF_ROWS, MAX_ROWS, change, comparison_row, multiplier_table, or_none,
    series_count_table, truncated_table,
};
use super::totals::ChangedTotal;
use crate::overflow::Overflow;

/// The report as text.
pub(crate) fn text(report: &Report, config: &ConfigSummary) -> String {
    let mut text = summary(report);
    let mut section = |title: &str, body: String| {
        if !body.is_empty() {
            text += &format!("\n{title}\n{body}");
        }
    };
    section(
        "GPU samples that cannot be placed on a card",
        report.unplaced.iter().map(|unplaced| paragraph("  ", &unplaced.text)).collect(),
    );
    section("Double counting in the input", double_counting(&report.double_counting, config));
    section("Totals that the config changes", totals(&report.totals, config));
    section("Collisions: series that the config makes identical", collisions(&report.collisions));
    section("Over budget", overflow(&report.overflow));
    section("Series by metric", series_count_table("metric", &report.metrics, 2 * MAX_ROWS));
    if report.tenants.iter().any(|tenant| !tenant.name.is_empty()) {
        let tenants = series_count_table(&config.tenant_label, &report.tenants, MAX_ROWS);
        section("Series by tenant", tenants);
    }
    section("Labels that multiply series", labels(&report.labels));
    section("Points not passed on as they came", dropped(&report.dropped));
    if let Some(fleet) = &report.fleet {
        let title = format!("A fleet of {}", counted(fleet.nodes.into(), "node"));
        section(&title, projection(fleet, &report.input));
    }
    section(
        "Rules that would save most, each as the pipeline's last processor",
        suggestions(report),
    );
    text
}

/// The report's first lines: the input, the processors and the number of series.
fn summary(report: &Report) -> String {
    let mut processors = or_none(&report.processors.join(", ")).to_owned();
    if let Some(name) = &report.pipeline {
        processors += &format!(" (pipeline `{name}`)");
    }
    let both = |count: BeforeAfter<u64>| {
        format!("{} before, {} after", grouped(count.before), grouped(count.after))
    };
    let mut series = both(report.series);
    let change = change(report.series);
    if change.ends_with('%') {
        series += &format!(" ({change})");
    }
    if report.peak_series != report.series {
        series += &format!("; live at once, at most {}", both(report.peak_series));
    }
    let xid_name = Field::XidErrors.row().name;
    let new_xids = report.metrics.iter().find(|row| row.name == xid_name && row.before == 0);
    if let Some(xids) = new_xids {
        series += &format!(
            ". Of those, {} are XID counters, which exist at 0 so that no first error is missed",
            grouped(xids.after)
        );
    }
    paragraph("Input       ", &input(&report.input))
        + &paragraph("Processors  ", &processors)
        + &paragraph("Series      ", &series)
}

/// Describes the input, as in "2 pages of 1 node with 8 cards: 400 samples over 15s".
fn input(input: &InputSummary) -> String {
    let mut files = Vec::new();
    if input.pages > 0 {
        files.push(counted(input.pages as u64, "page"));
    }
    if input.recordings > 0 {
        files.push(counted(input.recordings as u64, "OTLP file"));
    }
    let mut text = format!("{} of {}", files.join(" and "), counted(input.nodes as u64, "node"));
    if input.cards > 0 {
        text += &format!(" with {}", counted(input.cards as u64, "card"));
    }
    text += &format!(": {}", counted(input.samples, "sample"));
    if input.seconds >= 1.0 {
        let duration = Duration::from_secs(input.seconds as u64);
        text += &format!(" over {}", humantime::format_duration(duration));
    }
    if input.skipped_lines > 0 {
        text += &format!(", and {} skipped", counted(input.skipped_lines, "line"));
    }
    text
}

fn double_counting(double_counts: &[DoubleCount], config: &ConfigSummary) -> String {
    let mut text = String::new();
    for double_count in double_counts.iter().take(MAX_BRIEF_ROWS) {
        text += &paragraph("  ", &double_count.text);
    }
    if double_counts.len() > MAX_BRIEF_ROWS {
        text += &format!("  … and {} more\n", double_counts.len() - MAX_BRIEF_ROWS);
    }
    let causes: BTreeSet<_> =
        double_counts.iter().flat_map(|double_count| &double_count.causes).copied().collect();
    if !causes.is_empty() {
        let causes = Vec::from_iter(causes).join(", and for each ");
        let mut advice = format!("A card's figure is repeated for each {causes}.");
        if !config.has_gpu_normalize {
            advice += " Put gpu_normalize first to count it once.";
        }
        text += &paragraph("  ", &advice);
    }
    text
}

/// A few words on why a metric's sum changed. Empty if no reason is known.
fn total_note(total: &ChangedTotal, config: &ConfigSummary) -> String {
    let Some(new_name) = &total.becomes else { return "gone, or renamed".into() };
    if total.corrected {
        "now counted once".into()
    } else if total.counter && total.after > total.before && config.has_gpu_normalize {
        "now with the rise from one pod to the next".into()
    } else if *new_name != total.metric {
        format!("as {new_name}")
    } else {
        String::new()
    }
}

fn totals(totals: &[ChangedTotal], config: &ConfigSummary) -> String {
    if totals.is_empty() {
        return "  None.\n".into();
    }
    truncated_table(["sum of", ">before", ">after", ""], totals, |total| {
        let name =
            if total.counter { format!("{} (rise)", total.metric) } else { total.metric.clone() };
        let after =
            if total.becomes.is_some() { quantity(total.after, total.unit) } else { "-".into() };
        [name, quantity(total.before, total.unit), after, total_note(total, config)]
    })
}

fn collisions(collisions: &[Collision]) -> String {
    if collisions.is_empty() {
        return "  None.\n".into();
    }
    let rows = truncated_table(["metric", ">series", "processor"], collisions, |collision| {
        let metric = collision.metric.as_deref().unwrap_or("(its rollups)");
        let processor =
            collision.processor.as_deref().unwrap_or("(none: one timestamp gets two values)");
        [metric.into(), grouped(collision.series), processor.into()]
    });
    let advice = "To lose a label that tells series apart, use `aggregate` with `without`.";
    rows + &paragraph("  ", advice)
}

fn overflow(overflows: &[Overflow]) -> String {
    let headings = ["tenant", "metric", "label to blame", ">points", "processor"];
    truncated_table(headings, overflows, |overflow| {
        [
            or_none(&overflow.tenant).into(),
            overflow.metric.clone(),
            overflow.label.clone(),
            grouped(overflow.points),
            overflow.processor.clone(),
        ]
    })
}

/// The tables of labels that multiply series: one for the input and one for the output, or a single
/// table if the two are the same.
fn labels(labels: &BeforeAfter<Vec<Multiplier>>) -> String {
    let mut tables = Vec::new();
    let mut has_label_that_adds_nothing = false;
    let mut add_table = |heading: &str, multipliers: &[Multiplier]| {
        if !multipliers.is_empty() {
            tables.push(multiplier_table(heading, multipliers));
            has_label_that_adds_nothing |=
                multipliers.iter().take(MAX_BRIEF_ROWS).any(|multiplier| multiplier.adds == 0);
        }
    };
    if labels.before == labels.after {
        add_table("label", &labels.before);
    } else {
        add_table("before", &labels.before);
        add_table("after", &labels.after);
    }
    let mut text = tables.join("\n");
    if has_label_that_adds_nothing {
        text += "  A label adds 0 where other labels tell the same series apart.\n";
    }
    text
}

/// Explains a drop reason whose name alone might alarm the reader. Empty for other reasons.
fn explain_reason(reason: &str) -> &'static str {
    match reason {
        "folded" => "not lost: they are in the overflow series",
        "max_series" | "max_series_per_tenant" => "lost: see `overflow` and `fold_reserve`",
        "unfoldable" => "lost: quantiles and the like cannot be folded",
        "aggregated" => "not lost: they are in the rollups",
        "normalized" => "not lost: they go out in another form",
        "merged" => "joined with the series that they became identical to",
        "collision" => "refused: rules made their series identical to another",
        "repeated" => "copies of a reading that is kept",
        "replica" => "copies from another HA replica",
        "deferred" => "not lost: held until their timestamp was confirmed or refuted",
        "blank" => "a driver's placeholder, or an impossible value",
        "late" => "their window had closed",
        "too_far_ahead" => "stamped ahead of the rest of the input",
        _ => "",
    }
}

fn dropped(drops: &[Dropped]) -> String {
    truncated_table(["processor", "reason", ">points", ""], drops, |dropped| {
        [
            dropped.processor.clone(),
            dropped.reason.clone(),
            grouped(dropped.points),
            explain_reason(&dropped.reason).into(),
        ]
    })
}

/// The table of the fleet's projected load, and the assumptions behind it.
fn projection(fleet: &Fleet, input: &InputSummary) -> String {
    let size = |bytes| ByteSize(bytes).display().si().to_string();
    let rows = [
        comparison_row("live series", fleet.live_series, grouped),
        comparison_row("new series an hour", fleet.new_series_per_hour, grouped),
        comparison_row("backend memory", fleet.memory_bytes, size),
    ];
    let churn = if fleet.churn == 0.0 {
        "no pod is ever replaced (see --churn)".into()
    } else {
        format!(
            "each pod is replaced {}× an hour, an ended series stays in memory for \
             {HEAD_HOURS} hours",
            rounded(fleet.churn)
        )
    };
    let mut assumptions = format!(
        "This is a projection from {}. It assumes that all nodes and tenants are like \
         those, {churn}, and a series takes {}.",
        counted(input.nodes as u64, "node"),
        counted(fleet.bytes_per_series, "byte")
    );
    if fleet.limited {
        assumptions +=
            " The budget's limits are reached, so more would be folded or dropped than here.";
    }
    table(["", ">before", ">after", ">change"], rows) + &paragraph("  ", &assumptions)
}

/// The suggested processors, as TOML with comments that can be pasted into a config.
fn suggestions(report: &Report) -> String {
    let mut blocks = Vec::new();
    for suggestion in &report.suggestions {
        let comment = format!(
            "{}. Saves {} of {} series.",
            suggestion.text,
            grouped(suggestion.saves),
            grouped(report.series.after)
        );
        let mut block = paragraph("  # ", &comment).replace("\n    ", "\n  # ");
        for line in suggestion.toml.lines() {
            block += &format!("  {line}\n");
        }
        blocks.push(block);
    }
    blocks.join("\n")
}
