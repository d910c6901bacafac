//! The report for a person: short tables, with the sections that have nothing to say left out.

use std::collections::BTreeSet;
use std::time::Duration;

use bytesize::ByteSize;
use gpupipe_gpu::catalogue::Field;
use gpupipe_terminal::{counted, grouped, paragraph, quantity, rounded, table};

use super::fleet::{Fleet, HEAD_HOURS};
use super::tables::{ROWS, change, compare, multipliers, or_none, shares, some};
use super::{Input, Pair, Report};

/// What a reason of the ledger means, where its word alone might alarm.
fn gloss(reason: &str) -> &'static str {
    match reason {
        "folded" => "not lost: they are in the overflow series",
        "max_series" | "max_series_per_tenant" => "lost: see `overflow` and `fold_reserve`",
        "unfoldable" => "lost: quantiles and the like cannot be folded",
        "aggregated" => "not lost: they are in the rollups",
        "normalized" => "not lost: they go out in another form",
        "merged" => "joined with the series that they became identical to",
        "collision" => "refused: rules made their series identical to another",
        "repeated" => "copies of a reading that is kept",
        "blank" => "a driver's placeholder, or an impossible value",
        "late" => "their window had closed",
        "too_far_ahead" => "over 10 minutes ahead of the rest of the input",
        _ => "",
    }
}

impl Input {
    fn text(&self) -> String {
        let count =
            |(number, noun): (usize, &str)| (number > 0).then(|| counted(number as u64, noun));
        let join = |parts: [(usize, &str); 2], word| {
            parts.into_iter().filter_map(count).collect::<Vec<_>>().join(word)
        };
        let mut text = format!(
            "{} of {}: {}",
            join([(self.pages, "page"), (self.recordings, "OTLP file")], " and "),
            join([(self.nodes, "node"), (self.cards, "card")], " with "),
            counted(self.samples, "sample"),
        );
        if self.seconds >= 1.0 {
            text += &format!(
                " over {}",
                humantime::format_duration(Duration::from_secs(self.seconds as u64))
            );
        }
        if self.skipped_lines > 0 {
            text += &format!(", and {} skipped", counted(self.skipped_lines, "line"));
        }
        text
    }
}

impl Fleet {
    fn text(&self, input: &Input) -> String {
        let size = |bytes| ByteSize(bytes).display().si().to_string();
        let rows = [
            compare("live series", self.live_series, grouped),
            compare("new series an hour", self.new_series_per_hour, grouped),
            compare("backend memory", self.memory_bytes, size),
        ];
        let churn = match self.churn {
            0.0 => "no pod is ever replaced (see --churn)".into(),
            rate => format!(
                "each pod is replaced {}× an hour, an ended series stays in memory for \
                 {HEAD_HOURS} hours",
                rounded(rate)
            ),
        };
        let mut basis = format!(
            "This is a projection from {}. It assumes that all nodes and tenants are like \
             those, {churn}, and a series takes {}.",
            counted(input.nodes as u64, "node"),
            counted(self.bytes_per_series, "byte")
        );
        if self.limited {
            basis +=
                " The budget's limits are reached, so more would be folded or dropped than here.";
        }
        table(["", ">before", ">after", ">change"], rows) + &paragraph("  ", &basis)
    }
}

impl Report {
    fn summary(&self) -> String {
        let mut processors = or_none(&self.processors.join(", ")).to_owned();
        if let Some(name) = &self.pipeline {
            processors += &format!(" (pipeline `{name}`)");
        }
        let both = |pair: Pair<u64>| {
            format!("{} before, {} after", grouped(pair.before), grouped(pair.after))
        };
        let mut series = both(self.series);
        if change(self.series).ends_with('%') {
            series += &format!(" ({})", change(self.series));
        }
        if self.peak_series != self.series {
            series += &format!("; live at once, at most {}", both(self.peak_series));
        }
        let xids = self
            .metrics
            .iter()
            .find(|own| own.name == Field::XidErrors.row().name && own.before == 0);
        if let Some(xids) = xids {
            series += &format!(
                ". Of those, {} are XID counters, which exist at 0 so that no first error is missed",
                grouped(xids.after)
            );
        }
        let lines = [
            ("Input       ", self.input.text()),
            ("Processors  ", processors),
            ("Series      ", series),
        ];
        lines.iter().map(|(name, text)| paragraph(name, text)).collect()
    }

    fn doubles(&self) -> String {
        let doubles = &self.double_counting;
        let mut out: String =
            doubles.iter().take(ROWS / 2).map(|own| paragraph("  ", &own.text)).collect();
        if doubles.len() > ROWS / 2 {
            out += &format!("  … and {} more\n", doubles.len() - ROWS / 2);
        }
        let causes: BTreeSet<_> =
            doubles.iter().flat_map(|own| own.causes.iter().copied()).collect();
        if !causes.is_empty() {
            let causes = Vec::from_iter(causes).join(", and for each ");
            let fix = if self.setup.normalizes {
                ""
            } else {
                " Put gpu_normalize first to count it once."
            };
            out +=
                &paragraph("  ", &format!("A card's figure is repeated for each {causes}.{fix}"));
        }
        out
    }

    fn totals(&self) -> String {
        if self.totals.is_empty() {
            return "  None.\n".into();
        }
        some(["sum of", ">before", ">after", ""], &self.totals, |own| {
            let name =
                if own.counter { format!("{} (rise)", own.metric) } else { own.metric.clone() };
            let note = match &own.becomes {
                None => "gone, or renamed".into(),
                Some(_) if own.corrected => "now counted once".into(),
                Some(_) if own.counter && own.after > own.before && self.setup.normalizes => {
                    "now with the rise from one pod to the next".into()
                }
                Some(name) if *name != own.metric => format!("as {name}"),
                Some(_) => String::new(),
            };
            let after =
                if own.becomes.is_some() { quantity(own.after, own.unit) } else { "-".into() };
            [name, quantity(own.before, own.unit), after, note]
        })
    }

    fn collisions(&self) -> String {
        let rows = some(["metric", ">series", "processor"], &self.collisions, |own| {
            let processor =
                own.processor.as_deref().unwrap_or("(none: one timestamp gets two values)");
            [
                own.metric.clone().unwrap_or("(its rollups)".into()),
                grouped(own.series),
                processor.into(),
            ]
        });
        let fix = "To lose a label that tells series apart, use `aggregate` with `without`.";
        if rows.is_empty() { "  None.\n".into() } else { rows + &paragraph("  ", fix) }
    }

    fn labels(&self) -> String {
        let Pair { before, after } = &self.labels;
        let sides = [("before", before), ("after", after)];
        let sides = if before == after { &[("label", before)][..] } else { &sides };
        let tables = sides
            .iter()
            .filter(|(_, all)| !all.is_empty())
            .map(|(heading, all)| multipliers(heading, all));
        let mut out = tables.collect::<Vec<_>>().join("\n");
        if sides.iter().any(|(_, all)| all.iter().take(ROWS / 2).any(|own| own.adds == 0)) {
            out += "  A label adds 0 where other labels tell the same series apart.\n";
        }
        out
    }

    fn suggestions(&self) -> String {
        let texts = self.suggestions.iter().map(|own| {
            let saves = format!(
                "{}. Saves {} of {} series.",
                own.text,
                grouped(own.saves),
                grouped(self.series.after)
            );
            let comment = paragraph("  # ", &saves).replace("\n    ", "\n  # ");
            own.toml.lines().fold(comment, |out, line| out + "  " + line + "\n")
        });
        texts.collect::<Vec<_>>().join("\n")
    }

    pub(crate) fn text(&self) -> String {
        let has_tenants = self.tenants.iter().any(|own| !own.name.is_empty());
        let tenant = self.setup.tenant_label.as_deref().unwrap_or("namespace");
        let overflow = some(
            ["tenant", "metric", "label to blame", ">points", "processor"],
            &self.overflow,
            |own| {
                [
                    or_none(&own.tenant).into(),
                    own.metric.clone(),
                    own.label.clone(),
                    grouped(own.points),
                    own.processor.clone(),
                ]
            },
        );
        let dropped = some(["processor", "reason", ">points", ""], &self.dropped, |own| {
            [
                own.processor.clone(),
                own.reason.clone(),
                grouped(own.points),
                gloss(&own.reason).into(),
            ]
        });
        let (fleet_title, fleet) = self.fleet.as_ref().map_or_else(Default::default, |own| {
            (format!("A fleet of {}", counted(own.nodes.into(), "node")), own.text(&self.input))
        });
        let sections = [
            ("Double counting in the input", self.doubles()),
            ("Totals that the config changes", self.totals()),
            ("Collisions: series that the config makes identical", self.collisions()),
            ("Over budget", overflow),
            ("Series by metric", shares("metric", &self.metrics, 2 * ROWS)),
            (
                "Series by tenant",
                if has_tenants { shares(tenant, &self.tenants, ROWS) } else { String::new() },
            ),
            ("Labels that multiply series", self.labels()),
            ("Points not passed on as they came", dropped),
            (&fleet_title, fleet),
            (
                "Rules that would save most, each as the pipeline's last processor",
                self.suggestions(),
            ),
        ];
        let sections = sections.iter().filter(|(_, body)| !body.is_empty());
        sections.fold(self.summary(), |out, (title, body)| format!("{out}\n{title}\n{body}"))
    }
}
