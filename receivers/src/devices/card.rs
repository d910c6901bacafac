//! One physical GPU: the last report of each receiver that reads it, merged into one set of series.

use std::sync::Arc;

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::xid::Severity;
use gpupipe_model::Labels;

use super::address::PciAddress;
use super::driver::Kind;
use super::identity::{Identity, Tags};
use super::layout::{Instance, Layout, Part};
use super::report::{Key, Profiling, Report, State};
use super::series::{Due, LiveSeries, Output, WantedSeries};
use super::stored::StoredCard;
use super::xids::XidCounts;

/// Names the probe that made a report.
#[derive(Clone, Copy)]
pub(super) struct ProbeId {
    /// The number of the probe's receiver among the node's sources.
    pub source: usize,
    /// The number of the driver session that the probe belongs to.
    pub session: u64,
    /// The probe's position in the session's list of GPUs.
    pub slot: usize,
}

/// What one receiver knows about a card.
pub(super) struct View {
    pub source: usize,
    pub kind: Kind,
    /// The number of the driver session that made the last report.
    pub session: u64,
    /// The position of the probe that reads the card. `None` once that probe reads another card.
    pub slot: Option<usize>,
    /// The card's identity, from the last report that had an identity.
    pub identity: Arc<Identity>,
    /// Whether the card's identity was ever read. False if the card was lost before its first
    /// reading, in which case `identity` holds only an index.
    pub is_identified: bool,
    /// The card's partitions, from the last report that listed partitions.
    pub parts: Option<Vec<Part>>,
    pub report: Report,
}

impl View {
    pub(super) fn is_read_by(&self, probe: ProbeId) -> bool {
        self.source == probe.source && self.slot == Some(probe.slot)
    }
}

#[derive(Default)]
pub(super) struct Card {
    pub node: String,
    /// The card's `gpu_uuid` label. Empty for a card that no probe has identified.
    pub uuid: String,
    /// One view for each receiver that has seen the card, with the preferred receiver first.
    pub views: Vec<View>,
    /// The address of a GPU that only the kernel log has mentioned.
    pub log_only_address: Option<PciAddress>,
    pub xids: XidCounts,
    pub series: LiveSeries,
}

impl Card {
    /// The identity given by the preferred receiver among those that could identify the card.
    pub(super) fn identity(&self) -> Option<&Identity> {
        let identified = self.views.iter().find(|view| view.is_identified);
        identified.or(self.views.first()).map(|view| &*view.identity)
    }

    pub(super) fn address(&self) -> Option<PciAddress> {
        self.log_only_address.or_else(|| self.views.iter().find_map(|view| view.identity.address()))
    }

    pub(super) fn is_read_by(&self, probe: ProbeId) -> bool {
        self.views.iter().any(|view| view.is_read_by(probe))
    }

    pub(super) fn has_index(&self, node: &str, index: u32) -> bool {
        self.node == node && self.identity().is_some_and(|identity| identity.index == index)
    }

    /// The card's name in log messages.
    pub(super) fn name(&self) -> String {
        match self.identity() {
            Some(identity) => format!("GPU {} ({})", identity.index, self.uuid),
            None => format!("the GPU at {}", self.log_only_address_text()),
        }
    }

    fn log_only_address_text(&self) -> String {
        self.log_only_address.map(|address| address.to_string()).unwrap_or_default()
    }

    /// The name under which the card's XID counts are stored.
    pub(super) fn stored_id(&self) -> String {
        if self.uuid.is_empty() { self.log_only_address_text() } else { self.uuid.clone() }
    }

    /// Continues stored XID counts. `names` are those of the node's sources.
    pub(super) fn restore_xids(&mut self, stored: StoredCard, names: &[String]) {
        for counter in &stored.counts {
            self.series.set_baseline(xid_key(counter.code, counter.severity), counter.count as f64);
        }
        self.xids.restore(stored, names);
    }

    /// The card's layout. `None` until the card has been identified and its partitions listed.
    pub(super) fn layout(&self) -> Option<Layout> {
        if self.uuid.is_empty() {
            return None;
        }
        let identity = self.identity()?;
        let views = || self.views.iter();
        Some(Layout {
            labels: self.labels(),
            uuid: self.uuid.clone(),
            driver_uuid: identity.uuid.clone(),
            index: Some(identity.index),
            minor: views().find_map(|view| view.identity.minor),
            address: self.address(),
            is_amd: views().any(|view| view.kind == Kind::Amd),
            parts: views().find_map(|view| view.parts.clone())?,
            processes: views().find_map(|view| view.report.processes.clone()),
        })
    }

    /// Emits the readings that the receiver `reporter` has just made, and any other series of the
    /// card that has changed.
    pub(super) fn emit(&mut self, reporter: Option<usize>, out: &mut Output<'_>) {
        // Some series, such as `gpu_info`, are computed from the reports of all receivers. They get
        // a point when the most preferred receiver that knows the card's state reports, and
        // otherwise only when their value changes.
        let working = self.views.iter().find(|view| view.report.state != State::Unknown);
        let lead = working.or(self.views.first());
        let due = match reporter {
            Some(source) if lead.is_none_or(|lead| lead.source == source) => Due::From(source),
            _ => Due::IfChanged,
        };
        let merged = self.merged_series().into_iter();
        let mut wanted: Vec<_> =
            merged.map(|(key, value)| WantedSeries { key, value, due }).collect();

        let up = self.views.iter().find(|view| view.report.state == State::Up);
        let instances = up.map_or(&[][..], |view| &view.report.instances);
        for View { source, report, .. } in &self.views {
            for reading in &report.readings {
                let Some(key) = key_in_layout(&reading.key, instances) else { continue };
                let is_new = reporter == Some(*source) && !reading.repeated;
                let due = if is_new { Due::From(*source) } else { Due::No };
                wanted.push(WantedSeries { key, value: reading.value, due });
            }
        }
        let labels = self.labels();
        self.series.update(labels, &wanted, out);
    }

    fn labels(&self) -> Labels {
        let Some(identity) = self.identity() else {
            let address = self.log_only_address_text();
            return Labels::from_pairs([("node", self.node.as_str()), ("pci_bus_id", &address)]);
        };
        let card = gpupipe_gpu::Card {
            node: self.node.clone(),
            index: identity.index,
            uuid: self.uuid.clone(),
            model: identity.model.clone(),
        };
        card.labels()
    }

    /// The best state of the card's profiling counters that any receiver reports.
    fn profiling(&self) -> Option<Profiling> {
        let best = self.views.iter().filter_map(|view| view.report.profiling).min()?;
        if best != Profiling::Unsupported {
            return Some(best);
        }
        // DCGM can profile cards that NVML cannot, so wait for DCGM before saying "unsupported".
        let is_pending = |view: &&View| view.kind == Kind::Dcgm && view.report.profiling.is_none();
        match self.views.iter().find(is_pending) {
            Some(dcgm) if dcgm.report.state == State::Up => None,
            Some(_) => Some(Profiling::Failed),
            None => Some(best),
        }
    }

    /// The series that are computed from all receivers' views together. `gpu_info` comes first,
    /// since processors take labels from `gpu_info`.
    fn merged_series(&self) -> Vec<(Key, f64)> {
        let reports = || self.views.iter().map(|view| &view.report);
        let mut series = Vec::new();
        if !self.views.is_empty() {
            let mut tags = Tags::new();
            for (label, value) in self.views.iter().flat_map(|view| &view.identity.details) {
                if !value.is_empty() && tags.iter().all(|(known, _)| known != label) {
                    tags.push((label.clone(), value.clone()));
                }
            }
            tags.sort();
            series.push((Key { tags, ..Field::Info.into() }, 1.0));
        }
        if reports().any(|report| report.state != State::Unknown) {
            let answers = reports().any(|report| report.state == State::Up);
            let is_lost = reports().any(|report| report.is_lost);
            series.push((Field::Up.into(), f64::from(answers && !is_lost)));
        }
        if let Some(profiling) = self.profiling() {
            let key = Key::from(Field::ProfilingUp);
            series.push(match profiling.reason() {
                Some(reason) => (key.tagged("reason", reason), 0.0),
                None => (key, 1.0),
            });
        }
        for (&(code, severity), &count) in &self.xids.counts {
            series.push((xid_key(code, severity), count as f64));
        }
        if let Some(code) = self.xids.last {
            series.push((Field::LastXid.into(), code.into()));
        }
        series
    }
}

fn xid_key(code: u32, severity: Severity) -> Key {
    Key::from(Field::XidErrors).tagged("xid", code).tagged("severity", severity.label_value())
}

/// Fits a reading's key to the card's current MIG `instances`, or returns `None` if the reading no
/// longer applies. After a repartition, one receiver can still report the old instances. Receivers
/// may also spell a profile differently, so instances are matched by id.
fn key_in_layout(key: &Key, instances: &[Instance]) -> Option<Key> {
    if let Some(reported) = &key.instance {
        let current = instances.iter().find(|instance| instance.id == reported.id)?;
        return Some(Key { instance: Some(current.clone()), ..key.clone() });
    }
    let is_partitioned = !instances.is_empty();
    if key.row().is_some_and(|row| !row.scope.covers(false, is_partitioned)) {
        return None;
    }
    Some(key.clone())
}
