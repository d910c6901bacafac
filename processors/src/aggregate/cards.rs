//! Tells which series report the same metric of the same card, and so count once in a group.

use ahash::{HashMap, HashSet};
use gpupipe_gpu::cards::{cluster, is_exporter_pod, machine, stand_in_uuid, usable_uuid};
use gpupipe_gpu::catalogue::{self, Field, Row, Scope};
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::state::Slab;
use gpupipe_model::store::SeriesView;
use serde::{Deserialize, Serialize};

/// The labels that name a holder. A scraper puts `exported_` before those that it sets itself.
const HOLDER_LABELS: [[&str; 2]; 4] = [
    ["exported_namespace", "namespace"],
    ["exported_pod", "pod"],
    ["exported_container", "container"],
    ["exported_hpc_job", "hpc_job"],
];

/// One metric of one card or MIG instance.
#[derive(Clone, Copy, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(super) struct CardMetric {
    card: u32,
    /// A hash of the metric's name, the instance, and the labels that the metric has of its own.
    metric: u32,
}

/// How a card was first reported, as hashes.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct Report {
    has_uuid: bool,
    job: u64,
    /// The card's machine and index, if the machine was given by its real name.
    location: Option<u64>,
}

/// Numbers the cards. A card is known by its UUID, or with none by its machine and index.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Cards {
    all: Slab<Report>,
    /// The card for each hash of a UUID, of a location, or of both.
    by_name: HashMap<u64, u32>,
}

/// Whether the metric of a catalogue row is about a holder or a process.
fn is_of_holder(row: &Row) -> bool {
    row.name.starts_with("gpu_allocation_") || row.name.starts_with("gpu_process_")
}

/// Whether the series of a catalogue row end and return in normal operation.
pub(super) fn is_intermittent(row: &Row) -> bool {
    let with_changing_labels =
        [Field::Verdict, Field::HealthStatus, Field::ProfilingUp, Field::SourceUp];
    is_of_holder(row) || with_changing_labels.iter().any(|field| field.row().name == row.name)
}

/// The labels that tell one card's series of a metric apart, beside the row's own and the holder's.
fn dimension_labels(row: &Row) -> &'static [&'static str] {
    match row.name {
        "gpu_verdict" => &["verdict", "kind"],
        "gpu_xid_errors_total" => &["xid"],
        "gpu_health_status" => &["watch", "error"],
        "gpu_link_peer_status" => &["peer_gpu"],
        "gpu_source_up" => &["source"],
        "gpu_instance_info" => &["compute_instance"],
        "gpu_allocation_unresolved" => &["device_id"],
        name if name.starts_with("gpu_process_") => &["pid"],
        name if name.starts_with("gpu_link_") => &["link", "nvlink"],
        _ => &[],
    }
}

/// The words that are equal for a card's series of the same metric, whoever sends them.
fn metric_words<'a>(series: &SeriesView<'a>, row: &'static Row) -> Vec<&'a str> {
    // dcgm-exporter repeats a card's own figures for each MIG instance.
    let instance_labels: &[&str] = match row.scope {
        Scope::Card => &["gpu_instance"],
        Scope::Device => &["gpu_instance", "GPU_I_ID"],
    };
    let mut words = vec![row.name, series.first_label(instance_labels)];
    words.extend(dimension_labels(row).iter().map(|key| series.label(key)));
    if let Some(otel) = row.otel.filter(|otel| otel.name == series.metric.name) {
        words.extend(otel.attributes.iter().map(|(key, _)| series.label(key)));
        words.push(series.label("hw.state"));
    } else if let Some((key, value)) = row.label {
        words.push(if series.metric.name == row.name { series.label(key) } else { value });
    }
    if is_of_holder(row) {
        words.extend(HOLDER_LABELS.map(|keys| series.first_label(&keys)));
    }
    words
}

/// The catalogue's row for a series of cumulative numbers.
pub(super) fn row_of(series: &SeriesView<'_>) -> Option<&'static Row> {
    catalogue::row_of(&series.metric.name).filter(|_| !series.metric.kind.is_delta())
}

impl Cards {
    /// The card and metric of a series of the catalogue's `row`. `None` if it names no card.
    pub(super) fn metric_of(
        &mut self,
        series: &SeriesView<'_>,
        row: &'static Row,
        hasher: Fingerprints,
    ) -> Option<CardMetric> {
        let card = self.card_of(series, hasher)?;
        Some(CardMetric { card, metric: hasher.of_words(metric_words(series, row)) as u32 })
    }

    fn card_of(&mut self, series: &SeriesView<'_>, hasher: Fingerprints) -> Option<u32> {
        let (machine, index) = (machine(*series), series.first_label(&["gpu", "pci_bus_id"]));
        let is_located = !machine.is_empty() && !index.is_empty();
        let location = is_located.then(|| hasher.of_words([cluster(*series), machine, index]));
        let uuid = usable_uuid(*series).filter(|&uuid| uuid != stand_in_uuid(machine, index));
        let is_address = machine == series.first_label(&["instance", "service.instance.id"]);
        let host = machine.split('.').next().unwrap_or(machine).to_ascii_lowercase();
        let report = Report {
            has_uuid: uuid.is_some(),
            job: hasher.of_words([series.first_label(&["job", "service.name"])]),
            location: (is_located && !is_address && !is_exporter_pod(machine))
                .then(|| hasher.of_words([&*host, index])),
        };
        let Some(uuid) = uuid else {
            return Some(self.find_or_add(location?, report));
        };

        let name = hasher.of_words([uuid]);
        let at_location = location.and_then(|location| self.by_name.get(&location).copied());
        if let Some(card) = at_location
            && !self.all[card as usize].has_uuid
            && !self.by_name.contains_key(&name)
        {
            self.all[card as usize] = report;
            self.by_name.insert(name, card);
        }
        let mut card = self.find_or_add(name, report);
        // One job that gives a UUID at two locations has two cards, as clones of a virtual GPU are.
        let first = self.all[card as usize];
        if first.job == report.job
            && first.location.zip(report.location).is_some_and(|(a, b)| a != b)
        {
            card = self.find_or_add(hasher.of_words([uuid, &host, index, ""]), report);
        }
        if let Some(location) = location {
            self.by_name.insert(location, card);
        }
        Some(card)
    }

    fn find_or_add(&mut self, name: u64, report: Report) -> u32 {
        *self.by_name.entry(name).or_insert_with(|| self.all.insert(report) as u32)
    }

    /// Forgets the cards that none of `in_use` is of.
    pub(super) fn retain(&mut self, in_use: impl Iterator<Item = CardMetric>) {
        let in_use: HashSet<u32> = in_use.map(|metric| metric.card).collect();
        self.all.retain(|card, _| in_use.contains(&(card as u32)));
        self.by_name.retain(|_, card| in_use.contains(card));
    }
}
