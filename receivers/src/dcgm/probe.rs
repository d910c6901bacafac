//! Reads one NVIDIA GPU through DCGM.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::{Entity, GPU, Value};
use super::connection::Connection;
use super::library::{Code, Result};
use super::liveness::{LOST, Liveness};
use super::watches::{MigLayout, Watches};
use super::{health, xids};
use crate::devices::{Identity, MetricRef, Part, Probe, Report, SilenceDetector, State};

// DCGM's ids of the fields that identify a GPU.
const UUID: u16 = 54;
const MINOR_NUMBER: u16 = 55;
const NVML_INDEX: u16 = 52;

pub(super) struct Gpu {
    connection: Arc<Connection>,
    entity: Entity,
    identity: Option<Arc<Identity>>,
    watches: Option<Watches>,
    liveness: Liveness,
    silence: SilenceDetector,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.drain_xids();
    }
}

impl Probe for Gpu {
    fn read(&mut self) -> Report {
        let mut report = Report::default();
        report.state = match self.fill(&mut report) {
            Ok(state) => state,
            Err(code) if code.ends_connection() => {
                self.connection.broken.store(true, Relaxed);
                return Report { identity: self.identity.clone(), ..Report::default() };
            }
            Err(Code::GPU_LOST) => State::Down(LOST.into()),
            Err(Code(code)) => {
                self.watches = None;
                State::Down(format!("DCGM failed with error {code}"))
            }
        };
        report.identity = self.identity.clone();
        report
    }
}

impl Gpu {
    pub(super) fn new(connection: Arc<Connection>, id: u32) -> Self {
        // Count this GPU's XIDs from now on, or from where an earlier connection stopped reading.
        connection.settings.history.xids.lock().entry(id).or_default();
        Self {
            connection,
            entity: Entity { group: GPU, id },
            identity: None,
            watches: None,
            liveness: Liveness::default(),
            silence: SilenceDetector::default(),
        }
    }

    /// Reads the GPU's identity. Returns `None` while DCGM gives a temporary blank for the UUID. A
    /// GPU that has no UUID at all gets an empty one.
    fn identify(&self) -> Result<Option<Identity>> {
        let Connection { engine, settings, .. } = &*self.connection;
        let mut ids: Vec<_> = settings.selection.details.iter().map(|(id, _)| *id).collect();
        ids.extend([NVML_INDEX, MINOR_NUMBER]);
        ids.sort_unstable();
        ids.dedup();
        let values = match engine.latest(self.entity, &ids, true) {
            // A field that the engine does not know fails the whole call, so ask for each alone.
            Err(Code::BAD_PARAMETER | Code::UNKNOWN_FIELD) => ids
                .iter()
                .flat_map(|&id| engine.latest(self.entity, &[id], true))
                .flatten()
                .collect(),
            values => values?,
        };
        let text = |id: u16| values.iter().find(|value| value.field == id).and_then(Value::text);
        let found = |(id, label): &(u16, _)| Some((Clone::clone(label), text(*id)?));
        let mut identity = Identity {
            index: text(NVML_INDEX).and_then(|index| index.parse().ok()).unwrap_or(self.entity.id),
            minor: text(MINOR_NUMBER).and_then(|minor| minor.parse().ok()),
            details: settings.selection.details.iter().filter_map(found).collect(),
            ..Identity::default()
        };
        let lacks_uuid = values.iter().any(|value| value.field == UUID && value.is_absent());
        match identity.detail("gpu_uuid") {
            Some(uuid) => identity.uuid = uuid.into(),
            None if lacks_uuid => {}
            None => return Ok(None),
        }
        identity.model = identity.detail("model").unwrap_or_default().into();
        identity.details.retain(|(label, _)| label != "gpu_uuid" && label != "model");
        identity.details.push(("vendor".into(), "nvidia".into()));
        Ok(Some(identity))
    }

    /// Moves the GPU's new XIDs to the inbox. Returns false if DCGM failed to give them.
    fn drain_xids(&self) -> bool {
        let (Some(watches), Some(identity)) = (&self.watches, &self.identity) else { return true };
        xids::read(&self.connection, &watches.xids, self.entity, identity).is_ok()
    }

    fn fill(&mut self, report: &mut Report) -> Result<State> {
        let connection = self.connection.clone();
        // XIDs are read first, since the most important XID comes from a GPU that no longer
        // answers.
        let sees_xids = self.drain_xids();
        if !connection.listed.lock().contains(&self.entity.id) {
            return Err(Code::GPU_LOST);
        }
        if self.identity.is_none() {
            self.identity = self.identify()?.map(Arc::new);
        }
        if self.identity.is_none() {
            return Ok(self.liveness.state(&connection, report, 0));
        }
        let layout = MigLayout::of(&connection, self.entity)?;
        let watches = match self.watches.take().filter(|watches| watches.layout == layout) {
            Some(watches) => watches,
            None => Watches::begin(&connection, self.entity, layout)?,
        };
        let watches = self.watches.insert(watches);
        report.sees_xids = sees_xids;
        report.instances = watches.instances.iter().map(|(_, instance)| instance.clone()).collect();
        let model = self.identity.as_ref().map_or("", |identity| &identity.model);
        report.parts =
            Some(report.instances.iter().map(|instance| Part::of(instance, model)).collect());

        let basic: Vec<_> =
            connection.basic.iter().flat_map(|group| group.fields.clone()).collect();
        let newest = watches.read(&connection, self.entity, &basic, report)?;
        let state = self.liveness.state(&connection, report, newest);
        if state != State::Up {
            report.readings.clear();
            return Ok(state);
        }

        let fields = watches.profiler.fields(&connection, &watches.group, self.entity.id);
        if !fields.is_empty() {
            let before = report.readings.len();
            or_missing(watches.read(&connection, self.entity, &fields, report), report)?;
            watches.profiler.record_reading(report.readings.len() > before);
        }
        report.profiling = watches.profiler.state();
        if self.silence.remove_false_zeros(report) {
            watches.profiler.restart();
        }
        if report.profiling != watches.profiler.state() {
            watches.profiler.mark_silent();
        }

        let selection = &connection.settings.selection;
        if selection.health && watches.health_begun {
            or_missing(health::read(&watches.group, report), report)?;
        } else if selection.health {
            watches.health_begun = or_missing(health::begin(&watches.group), report)?.is_some();
        }
        if selection.peers {
            or_missing(health::read_peers(&connection.engine, self.entity.id, report), report)?;
        }
        let is_unasked = |metric: &MetricRef| {
            selection.fields.iter().any(|field| !field.reported && field.metric == *metric)
        };
        report.readings.retain(|reading| !is_unasked(&reading.key.metric));
        Ok(State::Up)
    }
}

/// Counts a failed call as a missing reading, so that the GPU's other readings still go out. Only a
/// lost connection stays an error.
fn or_missing<T>(result: Result<T>, report: &mut Report) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(code) if code.ends_connection() => Err(code),
        Err(code) => {
            report.miss(code.into(), 1);
            Ok(None)
        }
    }
}
