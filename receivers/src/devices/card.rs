//! One physical GPU: what each source last said about it, merged into one set of series.

use std::sync::Arc;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::Labels;

use super::address::PciAddress;
use super::report::Tags;
use super::series::{Due, Out, Series, Wanted};
use super::xids::Tally;
use super::{Identity, Key, Kind, Layout, Part, Profiling, Report, State};

/// One source's knowledge of a card.
pub(super) struct View {
    pub source: usize,
    pub kind: Kind,
    /// The probe that reads it. `None` once that probe has come to read another card.
    pub slot: Option<usize>,
    /// From the last report that had one.
    pub identity: Arc<Identity>,
    /// The same.
    pub parts: Option<Vec<Part>>,
    pub report: Report,
}

#[derive(Default)]
pub(super) struct Card {
    pub node: String,
    /// The preferred source first.
    pub views: Vec<View>,
    /// Of a GPU that only the kernel log has mentioned.
    pub stray: Option<PciAddress>,
    pub xids: Tally,
    pub series: Series,
}

impl Card {
    pub(super) fn identity(&self) -> Option<&Identity> {
        let identities = || self.views.iter().map(|view| &*view.identity);
        identities().find(|identity| !identity.uuid.is_empty()).or(identities().next())
    }

    pub(super) fn uuid(&self) -> &str {
        self.identity().map_or("", |identity| &identity.uuid)
    }

    pub(super) fn address(&self) -> Option<PciAddress> {
        let of = |view: &View| PciAddress::parse(view.identity.detail("pci_bus_id")?);
        self.stray.or_else(|| self.views.iter().find_map(of))
    }

    /// For the log.
    pub(super) fn name(&self) -> String {
        match (self.identity(), self.stray) {
            (Some(identity), _) => format!("GPU {} ({})", identity.index, identity.uuid),
            (None, address) => {
                format!("the GPU at {}", address.map_or(String::new(), |a| a.to_string()))
            }
        }
    }

    /// `None` for a card that cannot be named, or whose partitions have never been seen.
    pub(super) fn layout(&self) -> Option<Layout> {
        let identity = self.identity().filter(|identity| !identity.uuid.is_empty())?;
        let views = || self.views.iter();
        Some(Layout {
            labels: self.labels(),
            uuid: identity.uuid.clone(),
            index: Some(identity.index),
            minor: views().find_map(|view| view.identity.minor),
            address: self.address(),
            is_amd: views().any(|view| view.kind == Kind::Amd),
            parts: views().find_map(|view| view.parts.clone())?,
            processes: views().find_map(|view| view.report.processes.clone()),
        })
    }

    /// Puts out what `speaker` has just read, and whatever else has changed.
    pub(super) fn emit(&mut self, speaker: Option<usize>, out: &mut Out<'_>) {
        // Series that no one source reads keep the beat of the first that is working.
        let working = self.views.iter().find(|view| view.report.state != State::Unknown);
        let lead = working.or(self.views.first()).map(|view| view.source);
        let due = speaker.filter(|&s| lead.is_none_or(|lead| lead == s));
        let due = due.map_or(Due::IfChanged, Due::From);
        let mut wanted: Vec<_> =
            self.merged().into_iter().map(|(key, value)| Wanted { key, value, due }).collect();

        // After a repartition, one source can still have the old instances. They may also spell a
        // profile differently, so they are matched by id.
        let up = self.views.iter().find(|view| view.report.state == State::Up);
        let layout = up.map_or(&[][..], |view| &view.report.instances);
        let place = |key: &Key| match &key.instance {
            Some(own) => layout.iter().find(|known| known.id == own.id).cloned().map(Some),
            None => key
                .row()
                .is_none_or(|row| row.scope.covers(false, !layout.is_empty()))
                .then_some(None),
        };
        for View { source, report, .. } in &self.views {
            wanted.extend(report.readings.iter().filter_map(|reading| {
                let is_new = speaker == Some(*source) && !reading.repeated;
                let due = if is_new { Due::From(*source) } else { Due::No };
                let key = Key { instance: place(&reading.key)?, ..reading.key.clone() };
                Some(Wanted { key, value: reading.value, due })
            }));
        }
        let labels = self.labels();
        self.series.update(labels, &wanted, out);
    }

    fn labels(&self) -> Labels {
        let Some(Identity { index, uuid, model, .. }) = self.identity() else {
            let address = self.stray.map(|address| address.to_string()).unwrap_or_default();
            return Labels::from_pairs([("node", self.node.as_str()), ("pci_bus_id", &address)]);
        };
        let (node, uuid, model) = (self.node.clone(), uuid.clone(), model.clone());
        gpupipe_gpu::Card { node, index: *index, uuid, model }.labels()
    }

    fn profiling(&self) -> Option<Profiling> {
        let best = self.views.iter().filter_map(|view| view.report.profiling).min()?;
        // That NVML cannot profile a card says little while DCGM has yet to speak.
        let silent = self
            .views
            .iter()
            .find(|view| view.kind == Kind::Dcgm && view.report.profiling.is_none());
        match silent.filter(|_| best == Profiling::Unsupported) {
            Some(view) => (view.report.state != State::Up).then_some(Profiling::Failed),
            None => Some(best),
        }
    }

    /// The series that are made from all views together. `gpu_info` is first, since processors
    /// take labels from it.
    fn merged(&self) -> Vec<(Key, f64)> {
        let reports = || self.views.iter().map(|view| &view.report);
        let mut series = Vec::new();
        if !self.views.is_empty() {
            let mut tags = Tags::new();
            for detail in self.views.iter().flat_map(|view| &view.identity.details) {
                if !detail.1.is_empty() && tags.iter().all(|(key, _)| *key != detail.0) {
                    tags.push(detail.clone());
                }
            }
            tags.sort();
            series.push((Key { tags, ..Field::Info.into() }, 1.0));
        }
        if reports().any(|report| report.state != State::Unknown) {
            let answers = reports().any(|report| report.state == State::Up);
            series.push((
                Field::Up.into(),
                (answers && !reports().any(|report| report.condemned)).into(),
            ));
        }
        if let Some(profiling) = self.profiling() {
            let key = Key::from(Field::ProfilingUp);
            series.push(match profiling.reason() {
                Some(reason) => (key.tagged("reason", reason), 0.0),
                None => (key, 1.0),
            });
        }
        for (&(code, severity), &count) in &self.xids.counts {
            let key = Key::from(Field::XidErrors).tagged("xid", code);
            series.push((key.tagged("severity", severity.word()), count as f64));
        }
        series.extend(self.xids.last.map(|code| (Field::LastXid.into(), code.into())));
        series
    }
}
