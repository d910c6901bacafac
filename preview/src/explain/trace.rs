//! Runs one sample through a pipeline's processors, and writes down what happens at each.
//!
//! Each processor describes what its rules mean for the series, but the outcome that is shown comes
//! from running the processor. Series that are produced on the way go through the later processors
//! too, and are counted at the end.

use std::collections::BTreeMap;

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::engine::Chain;
use gpupipe_pipeline::metrics::Registry;
use gpupipe_terminal::{counted, harmless};
use gpupipe_wire::text::write;

use crate::config::{OfflinePipeline, Stage};
use crate::counters::{self, POINTS_DROPPED};
use crate::gpu_metric::GpuMetric;

/// Formats a point as a line of a page, under the names that processors see.
pub(super) fn format_point(point: Point<'_>, store: &Store) -> String {
    let view = store.view(point.series);
    let labels = write::labels(view.labels().map(|label| (label.key, label.value)));
    let mut line = String::new();
    write::sample(&mut line, &[&view.metric.name], &[&labels], point.number().unwrap_or(f64::NAN));
    harmless(line.trim_end())
}

/// How many points the processors have dropped so far, for each reason.
fn drops_by_reason(registry: &Registry) -> BTreeMap<String, u64> {
    let mut drops = BTreeMap::new();
    for reading in counters::nonzero(&registry.read(), POINTS_DROPPED) {
        *drops.entry(reading.label("reason").to_owned()).or_default() += reading.value as u64;
    }
    drops
}

/// A batch with the last sample of each series in `points`, and no stale markers.
fn last_of_each_series<'a>(points: impl IntoIterator<Item = Point<'a>>) -> Batch {
    let mut last_points: Vec<Point<'_>> = Vec::new();
    for point in points.into_iter().filter(|point| !point.is_stale()) {
        match last_points.iter_mut().find(|known| known.series == point.series) {
            Some(known) => *known = point,
            None => last_points.push(point),
        }
    }
    let mut batch = Batch::default();
    batch.set_whole(true);
    batch.extend(last_points);
    batch
}

/// What a processor did with one batch.
struct Outcome {
    /// The points that came out at once, before any tick or flush.
    output: Batch,
    /// The reasons for which points were dropped, separated by commas. Empty if none was dropped.
    drop_reasons: String,
}

/// The state of one sample's way through a pipeline.
struct Trace<'a> {
    store: &'a mut Store,
    registry: Registry,
    now: Timestamp,
    /// The traced sample in its current form. Empty once a processor has dropped it.
    sample: Batch,
    /// The other series that the processors have produced so far.
    byproducts: Batch,
    /// The explanation so far.
    text: String,
}

impl Trace<'_> {
    /// Adds a line such as `→ becomes    gpu_power_watts 1` to the explanation.
    fn write_step(&mut self, verb: &str, detail: &str) {
        self.text += format!("   → {verb:<10} {detail}").trim_end();
        self.text.push('\n');
    }

    /// Puts a batch through `chain`, and finds the drop reasons from the counters that increased.
    fn process(&mut self, chain: &mut Chain, mut batch: Batch) -> Outcome {
        let drops_before = drops_by_reason(&self.registry);
        chain.process(&mut batch, self.store, self.now);
        let mut reasons = Vec::new();
        for (reason, count) in drops_by_reason(&self.registry) {
            if count > drops_before.get(&reason).copied().unwrap_or(0) {
                reasons.push(reason);
            }
        }
        Outcome { output: batch, drop_reasons: reasons.join(", ") }
    }

    /// Finds the row of `output` that is the traced sample in its new form. In order of preference,
    /// that is the same series, the same GPU field, or a metric whose name extends the sample's.
    /// Failing those it is the first row, unless the sample was dropped.
    fn find_successor(&self, output: &Batch, was_dropped: bool) -> Option<usize> {
        let sample = *self.sample.series().first()?;
        let candidates = output.series();
        if let Some(row) = candidates.iter().position(|&id| id == sample) {
            return Some(row);
        }
        let field_of = |id: SeriesId| GpuMetric::of(self.store.view(id)).map(|gpu| gpu.field);
        if let Some(field) = field_of(sample)
            && let Some(row) = candidates.iter().position(|&id| field_of(id) == Some(field))
        {
            return Some(row);
        }
        let stem = self.store.view(sample).metric.name.trim_end_matches("_total");
        let extends_name = |&id: &SeriesId| {
            let name = &self.store.view(id).metric.name;
            name.starts_with(stem) && !name.starts_with("gpupipe_")
        };
        if let Some(row) = candidates.iter().position(extends_name) {
            return Some(row);
        }
        if was_dropped || candidates.is_empty() { None } else { Some(0) }
    }

    /// Runs the traced sample through one processor, along with the series that earlier processors
    /// produced (the byproducts), and explains the result.
    fn run_stage(&mut self, stage: Stage) {
        for &series in self.sample.series() {
            for sentence in stage.processor.explain(self.store.view(series)) {
                self.text += &format!("   {}\n", harmless(&sentence));
            }
        }

        // The traced sample and the byproducts (the series that earlier processors produced) go in
        // separate batches, so that the drop counters show which of them was dropped. A GPU
        // processor gets the byproducts first, since it needs a card's `gpu_info` and allocations
        // from them. Any other processor gets the sample first, so that byproducts cannot use up a
        // budget's room before the sample arrives.
        let byproducts_go_first = stage.kind.starts_with("gpu_");
        let mut chain = Stage::chain([stage]);
        let sample = last_of_each_series(self.sample.iter());
        let byproducts = last_of_each_series(self.byproducts.iter());
        let of_sample;
        let of_byproducts;
        if byproducts_go_first {
            of_byproducts = self.process(&mut chain, byproducts);
            of_sample = self.process(&mut chain, sample);
        } else {
            of_sample = self.process(&mut chain, sample);
            of_byproducts = self.process(&mut chain, byproducts);
        }
        let mut ticked = Batch::default();
        chain.tick(&mut ticked, self.store, self.now);
        let mut flushed = Batch::default();
        chain.flush(&mut flushed, self.store, self.now);
        let output =
            last_of_each_series(of_sample.output.iter().chain(ticked.iter()).chain(flushed.iter()));

        let was_dropped = !of_sample.drop_reasons.is_empty() || of_sample.output.is_empty();
        let mut produced: Vec<_> = output.iter().collect();
        let successor = self.find_successor(&output, was_dropped).map(|row| produced.remove(row));
        self.describe_sample(successor, &of_sample.drop_reasons);
        self.describe_produced(&produced);
        self.describe_byproducts(&of_byproducts);
        self.byproducts = last_of_each_series(of_byproducts.output.iter().chain(produced));
        self.sample = last_of_each_series(successor);
    }

    /// Runs a stage that the config does not name. It is shown only if it has a rule for the sample.
    fn run_implicit_stage(&mut self, stage: Stage) {
        let has_rule = |&series| !stage.processor.explain(self.store.view(series)).is_empty();
        let is_shown = self.sample.series().iter().any(has_rule);
        let length_before = self.text.len();
        self.text += &format!("\n{} (added by gpupipe)\n", stage.name);
        self.run_stage(stage);
        if !is_shown {
            self.text.truncate(length_before);
        }
    }

    /// Says whether a processor left the sample unchanged, changed it or dropped it.
    fn describe_sample(&mut self, successor: Option<Point<'_>>, drop_reasons: &str) {
        let Some(sample) = self.sample.iter().next() else { return };
        let before = format_point(sample, self.store);
        let after = successor.map(|point| format_point(point, self.store));
        if let Some(after) = &after {
            if *after == before {
                self.write_step("unchanged", "");
                return;
            }
            if ["", "normalized", "merged"].contains(&drop_reasons) {
                self.write_step("becomes", after);
                return;
            }
        }
        if drop_reasons.is_empty() {
            self.write_step("dropped", "nothing comes of it");
        } else {
            self.write_step("dropped", &format!("reason: {drop_reasons}"));
        }
        if let Some(after) = &after {
            self.write_step("goes into", after);
        }
    }

    /// Lists the new series that a processor produced, with one example for each metric.
    fn describe_produced(&mut self, produced: &[Point<'_>]) {
        let mut by_metric = BTreeMap::<String, Vec<Point<'_>>>::new();
        for &point in produced {
            let name = self.store.view(point.series).metric.name.clone();
            by_metric.entry(name).or_default().push(point);
        }
        for points in by_metric.into_values() {
            let mut detail = format_point(points[0], self.store);
            if points.len() > 1 {
                detail += &format!(", and {} like it", points.len() - 1);
            }
            self.write_step("produces", &detail);
        }
    }

    /// Says how many of the series from earlier processors this processor changed or dropped.
    fn describe_byproducts(&mut self, outcome: &Outcome) {
        let kept = outcome.output.series();
        let changed = self.byproducts.series().iter().filter(|id| !kept.contains(id)).count();
        if changed == 0 {
            return;
        }
        let changed = counted(changed as u64, "series");
        let total = self.byproducts.len();
        let mut detail = format!("{changed} of the {total} produced earlier: changed");
        if !outcome.drop_reasons.is_empty() {
            detail += &format!(" or dropped ({})", outcome.drop_reasons);
        }
        self.write_step("also", &detail);
    }

    /// Ends the explanation with what leaves the pipeline, and returns it.
    fn finish(self) -> String {
        let mut text = self.text;
        match self.sample.iter().next() {
            Some(point) => text += &format!("\nResult: {}\n", format_point(point, self.store)),
            None => text += "\nResult: the series does not go out.\n",
        }
        if !self.byproducts.is_empty() {
            let series = counted(self.byproducts.len() as u64, "series");
            text += &format!("        {series} produced on the way will go out.\n");
        }
        text
    }
}

/// Explains what each processor of a pipeline does to `sample`.
pub(super) fn trace_pipeline(
    pipeline: OfflinePipeline,
    sample: &Batch,
    store: &mut Store,
    now: Timestamp,
) -> String {
    let mut trace = Trace {
        store,
        registry: pipeline.registry,
        now,
        sample: last_of_each_series(sample.iter()),
        byproducts: Batch::default(),
        text: String::new(),
    };
    if let Some(name) = &pipeline.name {
        trace.text += &format!("\nPipeline `{}`\n", harmless(name));
    }
    let mut number = 0;
    for stage in pipeline.stages {
        if stage.is_implicit {
            trace.run_implicit_stage(stage);
            continue;
        }
        number += 1;
        trace.text += &format!("\n{number}. {}", harmless(&stage.name));
        if stage.name != stage.kind {
            trace.text += &format!(" ({})", stage.kind);
        }
        trace.text.push('\n');
        if trace.sample.is_empty() {
            trace.text += "   The series does not get this far.\n";
        }
        trace.run_stage(stage);
    }
    trace.finish()
}
