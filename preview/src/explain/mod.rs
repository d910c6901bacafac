//! `gpupipe explain`: follows one sample through each pipeline.
//!
//! A processor says what its rules mean for the series. What comes out is not its word, but the
//! result of running it. Series that are made on the way go on too, and are listed at the end.

pub(crate) mod series;

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::engine::Chain;
use gpupipe_pipeline::metrics::Registry;
use gpupipe_terminal::Failure;
use gpupipe_terminal::{counted, harmless, harmless_lines};
use gpupipe_wire::text::write;

use crate::config::{self, ConfigLoader, OfflinePipeline, Stage};
use crate::defaults::{STORE_BYTES, default_time};
use crate::figure::Figure;

/// The arguments of `gpupipe explain`.
#[derive(Args)]
pub struct Options {
    /// A series, as in 'gpu_power_watts{node="a",gpu="0"}', or a line of a page with its value
    series: String,
    /// A config, or just its [processors.*] tables
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    /// Only this pipeline [default: each]
    #[arg(long, value_name = "NAME")]
    pipeline: Option<String>,
}

/// As a line of a page, under the names that processors see.
fn show(point: Point<'_>, store: &Store) -> String {
    let (view, mut line) = (store.view(point.series), String::new());
    let labels = write::labels(view.labels().map(|label| (label.key, label.value)));
    write::sample(&mut line, &[&view.metric.name], &[&labels], point.number().unwrap_or(f64::NAN));
    harmless(line.trim_end())
}

/// How many points have been dropped for each reason.
fn drops(registry: &Registry) -> BTreeMap<String, u64> {
    let mut reasons = BTreeMap::new();
    for reading in
        registry.read().into_iter().filter(|own| own.name == "gpupipe_points_dropped_total")
    {
        *reasons.entry(reading.label("reason").to_owned()).or_default() += reading.value as u64;
    }
    reasons
}

/// The last value of each series.
fn distinct<'a>(points: impl Iterator<Item = Point<'a>>) -> Batch {
    let mut all: Vec<Point<'_>> = Vec::new();
    for point in points.filter(|point| !point.is_stale()) {
        match all.iter_mut().find(|known| known.series == point.series) {
            Some(known) => *known = point,
            None => all.push(point),
        }
    }
    let mut batch = Batch::default();
    batch.set_whole(true);
    batch.extend(all);
    batch
}

struct Journey<'a> {
    store: &'a mut Store,
    registry: Registry,
    now: Timestamp,
    /// The sample in its present form, unless it is gone.
    own: Batch,
    /// What has been made on the way.
    others: Batch,
    text: String,
}

impl Journey<'_> {
    fn say(&mut self, word: &str, text: &str) {
        self.text += format!("   → {word:<10} {text}").trim_end();
        self.text.push('\n');
    }

    /// What comes of `batch` at once, and the reasons for which any of it was dropped.
    fn process(&mut self, chain: &mut Chain, batch: &Batch) -> (Batch, String) {
        let (before, mut out) = (drops(&self.registry), distinct(batch.iter()));
        chain.process(&mut out, self.store, self.now);
        let risen = drops(&self.registry)
            .into_iter()
            .filter(|(key, count)| count > before.get(key).unwrap_or(&0));
        (out, risen.map(|(reason, _)| reason).collect::<Vec<_>>().join(", "))
    }

    /// Which of `candidates` is the sample in another form.
    fn successor(&self, candidates: &Batch, is_dropped: bool) -> Option<usize> {
        let view = |series| self.store.view(series);
        let own = *self.own.series().first()?;
        let field = |series| Figure::of(view(series)).map(|figure| figure.field);
        let find =
            |test: &dyn Fn(_) -> bool| candidates.series().iter().position(|&other| test(other));
        let stem = view(own).metric.name.trim_end_matches("_total");
        find(&|other| other == own)
            .or_else(|| find(&|other| field(own).is_some() && field(other) == field(own)))
            .or_else(|| {
                find(&|other| {
                    view(other).metric.name.starts_with(stem)
                        && !view(other).metric.name.starts_with("gpupipe_")
                })
            })
            .or_else(|| find(&|_| !is_dropped))
    }

    fn pass(&mut self, stage: Stage) {
        let sentences =
            self.own.series().iter().flat_map(|&own| stage.processor.explain(self.store.view(own)));
        self.text.extend(sentences.map(|sentence| format!("   {}\n", harmless(&sentence))));
        // Apart, so that the ledger tells whose fate is whose. A card's `gpu_info` and allocations
        // must be known to the GPU processors first; in a budget, the sample has first claim.
        let others_lead = stage.kind.starts_with("gpu_");
        let mut chain = Stage::chain([stage]);
        let (own, others) = (distinct(self.own.iter()), distinct(self.others.iter()));
        let early = others_lead.then(|| self.process(&mut chain, &others));
        let (direct, reasons) = self.process(&mut chain, &own);
        let (carried, other_reasons) = early.unwrap_or_else(|| self.process(&mut chain, &others));
        let (mut ticked, mut flushed) = (Batch::default(), Batch::default());
        chain.tick(&mut ticked, self.store, self.now);
        chain.flush(&mut flushed, self.store, self.now);
        let made = distinct(direct.iter().chain(ticked.iter()).chain(flushed.iter()));

        let successor = self.successor(&made, !reasons.is_empty() || direct.is_empty());
        let next = successor.map(|row| made.get(row));
        match (own.iter().next(), next) {
            (None, _) => {}
            (Some(own), Some(next)) if show(own, self.store) == show(next, self.store) => {
                self.say("unchanged", "")
            }
            (Some(_), Some(next)) if ["", "normalized", "merged"].contains(&&*reasons) => {
                self.say("becomes", &show(next, self.store))
            }
            (Some(_), next) => {
                let reasons = if reasons.is_empty() {
                    "nothing comes of it"
                } else {
                    &format!("reason: {reasons}")
                };
                self.say("dropped", reasons);
                next.into_iter().for_each(|next| self.say("goes into", &show(next, self.store)));
            }
        }
        let rest =
            || made.iter().enumerate().filter(|(row, _)| Some(*row) != successor).map(|own| own.1);
        let mut names = BTreeMap::<String, Vec<_>>::new();
        rest().for_each(|point| {
            names.entry(self.store.view(point.series).metric.name.clone()).or_default().push(point)
        });
        for points in names.into_values() {
            let more = if points.len() > 1 {
                format!(", and {} like it", points.len() - 1)
            } else {
                String::new()
            };
            self.say("produces", &(show(points[0], self.store) + &more));
        }
        let changed = others.series().iter().filter(|own| !carried.series().contains(own)).count();
        if changed > 0 {
            let (count, all) = (counted(changed as u64, "series"), others.len());
            let fate = if other_reasons.is_empty() {
                "changed".into()
            } else {
                format!("changed or dropped ({other_reasons})")
            };
            self.say("also", &format!("{count} of the {all} produced earlier: {fate}"));
        }
        self.others = distinct(carried.iter().chain(rest()));
        self.own = distinct(next.into_iter());
    }
}

fn follow(line: OfflinePipeline, sample: &Batch, store: &mut Store, now: Timestamp) -> String {
    let text =
        line.name.map(|name| format!("\nPipeline `{}`\n", harmless(&name))).unwrap_or_default();
    let (own, others) = (distinct(sample.iter()), Batch::default());
    let mut journey = Journey { store, registry: line.registry, now, own, others, text };
    for (number, stage) in (1..).zip(line.stages) {
        let kind =
            if stage.name == stage.kind { String::new() } else { format!(" ({})", stage.kind) };
        journey.text += &format!("\n{number}. {}{kind}\n", harmless(&stage.name));
        if journey.own.is_empty() {
            journey.text += "   The series does not get this far.\n";
        }
        journey.pass(stage);
    }
    let Journey { mut text, own, others, store, .. } = journey;
    text += &match own.iter().next() {
        Some(point) => format!("\nResult: {}\n", show(point, store)),
        None => "\nResult: the series does not go out.\n".into(),
    };
    if !others.is_empty() {
        text += &format!(
            "        {} produced on the way will go out.\n",
            counted(others.len() as u64, "series")
        );
    }
    text
}

/// Runs `gpupipe explain`, and prints its result.
pub fn run(options: &Options, load: ConfigLoader) -> Result<(), Failure> {
    let lines = config::load_pipelines(load, &options.config, options.pipeline.as_deref())?;
    let now = default_time();
    let mut store = Store::new(STORE_BYTES);
    let sample = series::read(&options.series, now, &mut store).map_err(|cause| {
        Failure::Usage(harmless_lines(&format!(
            "error: this is not a series: {cause}\n\
             write it as 'name{{label=\"value\",other=\"value\"}}', with the single quotes, \
             or paste a line of a page"
        )))
    })?;
    let mut text: String = sample.iter().map(|point| show(point, &store) + "\n").collect();
    text.extend(lines.into_iter().map(|line| follow(line, &sample, &mut store, now)));
    gpupipe_terminal::print(&text)
}
