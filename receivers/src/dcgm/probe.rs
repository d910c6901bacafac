//! One round on one GPU. Each has a DCGM group of its own, since a group of unlike GPUs cannot be
//! profiled, and so that one that hangs holds up no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use gpupipe_gpu::catalogue::{Field, Scope};

use super::abi::{Entity, GPU, GPU_INSTANCE, Value};
use super::health;
use super::library::{Code, Group, Result, Watch};
use super::profiling::Profiler;
use super::selection::VITAL;
use super::session::Connection;
use super::values::{between, now_micros};
use super::xids::Xids;
use crate::devices::{
    Figure, Identity, Inbox, Instance, Key, Missing, Probe, Rate, Report, Silence, State,
};

const NAME: u16 = 50;
const NVML_INDEX: u16 = 52;

/// Each MIG instance's entity, NVML id and profile id.
type Layout = Vec<(Entity, u32, u32)>;

/// What is watched for one layout of the GPU.
struct Watches {
    layout: Layout,
    instances: Vec<(Entity, Instance)>,
    profiler: Profiler,
    _plain: Vec<Watch>,
    xids: Watch,
    group: Arc<Group>,
    health_begun: bool,
    /// The timestamp of each value of the last round, by instance and field.
    seen: HashMap<(Option<u32>, u16), i64>,
}

pub(super) struct Gpu {
    connection: Arc<Connection>,
    entity: Entity,
    identity: Option<Arc<Identity>>,
    watches: Option<Watches>,
    xids: Xids,
    silence: Silence,
}

const LOST: &str = "DCGM has no reading of it. Look for XIDs in `dmesg`";

impl Probe for Gpu {
    fn read(&mut self, inbox: &Inbox) -> Report {
        let mut report = Report::default();
        report.state = match self.fill(&mut report, inbox) {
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
        let (identity, watches, silence) = Default::default();
        Self {
            connection,
            entity: Entity { group: GPU, id },
            identity,
            watches,
            xids: Xids::new(),
            silence,
        }
    }

    fn identify(&self) -> Result<Identity> {
        let Connection { engine, settings, .. } = &*self.connection;
        let mut ids: Vec<_> = settings.selection.details.iter().map(|(id, _)| *id).collect();
        ids.push(NVML_INDEX);
        ids.sort_unstable();
        ids.dedup();
        let values = match engine.latest(self.entity, &ids, true) {
            // One field that the engine does not know fails them all.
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
            details: settings.selection.details.iter().filter_map(found).collect(),
            ..Identity::default()
        };
        identity.uuid = identity.detail("gpu_uuid").ok_or(Code::GPU_LOST)?.into();
        identity.model = identity.detail("model").unwrap_or_default().into();
        identity.details.retain(|(label, _)| label != "gpu_uuid" && label != "model");
        identity.details.push(("vendor".into(), "nvidia".into()));
        Ok(identity)
    }

    fn layout(&self) -> Result<Layout> {
        let hierarchy = match self.connection.engine.hierarchy() {
            Err(Code::NOT_SUPPORTED) => return Ok(Layout::new()),
            hierarchy => hierarchy?,
        };
        let entries = hierarchy.entries.iter().take(hierarchy.count as usize);
        let own = entries
            .filter(|entry| entry.entity.group == GPU_INSTANCE && entry.parent == self.entity);
        Ok(own.map(|entry| (entry.entity, entry.instance_id, entry.profile_id)).collect())
    }

    fn watch(&self, layout: Layout) -> Result<Watches> {
        let connection = &*self.connection;
        let mut instances = Vec::new();
        for &(entity, id, _) in &layout {
            let name =
                connection.engine.latest(entity, &[NAME], true)?.first().and_then(Value::text);
            let profile =
                name.as_deref().and_then(|name| name.rsplit(' ').next()).unwrap_or_default();
            instances.push((entity, Instance { id, profile: profile.into() }));
        }
        let entities: Vec<_> =
            [self.entity].into_iter().chain(layout.iter().map(|(e, ..)| *e)).collect();
        let group = Arc::new(connection.engine.group(&entities)?);
        let watch = |fields| group.watch(fields, connection.period(), connection.keep());
        let _plain = connection.plain.iter().map(watch).collect::<Result<_>>()?;
        let xids = watch(&connection.xids)?;
        connection.engine.update()?;
        let (profiler, health_begun, seen) = Default::default();
        Ok(Watches { layout, instances, profiler, _plain, xids, group, health_begun, seen })
    }

    fn fill(&mut self, report: &mut Report, inbox: &Inbox) -> Result<State> {
        let connection = self.connection.clone();
        // First, since the XID that matters most comes with a GPU that no longer answers.
        let xids = self
            .watches
            .as_ref()
            .map(|w| self.xids.read(&connection.engine, &w.xids, self.entity, inbox));
        if self.identity.is_none() {
            self.identity = Some(Arc::new(self.identify()?));
        }
        let layout = self.layout()?;
        let watches = match self.watches.take().filter(|watches| watches.layout == layout) {
            Some(watches) => watches,
            None => self.watch(layout)?,
        };
        let watches = self.watches.insert(watches);
        report.sees_xids = xids.is_none_or(|read| read.is_ok());
        report.instances = watches.instances.iter().map(|(_, instance)| instance.clone()).collect();

        let plain: Vec<_> =
            connection.plain.iter().flat_map(|group| group.fields.clone()).collect();
        let newest = watches.read(&connection, self.entity, &plain, report)?;
        let state = judge(&connection, report, newest);
        if state != State::Up {
            report.readings.clear();
            return Ok(state);
        }

        let fields = watches.profiler.fields(&connection, &watches.group, self.entity.id);
        if !fields.is_empty() {
            let before = report.readings.len();
            or_missing(watches.read(&connection, self.entity, &fields, report), report)?;
            watches.profiler.note(report.readings.len() > before);
        }
        report.profiling = watches.profiler.state();
        if self.silence.review(report) {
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
        let is_unasked =
            |figure: &Figure| selection.figures.iter().any(|w| !w.reported && w.figure == *figure);
        report.readings.retain(|reading| !is_unasked(&reading.key.figure));
        Ok(State::Up)
    }
}

/// A part that fails costs only itself, unless the connection has gone.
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

/// Tells a GPU that has stopped from an engine that has. `newest` is the GPU's newest timestamp.
fn judge(connection: &Connection, report: &Report, newest: i64) -> State {
    let Connection { settings, .. } = connection;
    let anywhere = connection.newest.fetch_max(newest, Relaxed);
    let is_vital = |field: Field| VITAL.contains(&field);
    if report
        .readings
        .iter()
        .any(|r| matches!(r.key.figure, Figure::Known(field) if is_vital(field)))
    {
        settings.frozen.store(false, Relaxed);
        State::Up
    } else if report.missed(Missing::Stale) && between(newest, anywhere) <= settings.interval {
        settings.frozen.store(true, Relaxed);
        State::Unknown
    } else {
        State::Down(LOST.into())
    }
}

impl Watches {
    /// Adds the newest values of `ids`, for the GPU and for each instance. Returns the newest time.
    fn read(
        &mut self,
        connection: &Connection,
        gpu: Entity,
        ids: &[u16],
        report: &mut Report,
    ) -> Result<i64> {
        let Connection { engine, settings, .. } = connection;
        let (mut newest, instances) =
            (0, self.instances.iter().map(|(e, instance)| (*e, Some(instance))));
        for (entity, instance) in [(gpu, None)].into_iter().chain(instances) {
            let belongs = |scope| match scope {
                Scope::Card => instance.is_none(),
                Scope::Device => instance.is_some() || self.instances.is_empty(),
            };
            let figures = settings.selection.figures.iter();
            let wanted: Vec<_> =
                figures.filter(|w| belongs(w.scope) && ids.contains(&w.id)).collect();
            let asked: Vec<_> =
                ids.iter().copied().filter(|&id| wanted.iter().any(|w| w.id == id)).collect();
            let (values, now) = (engine.latest(entity, &asked, false)?, now_micros());
            for value in &values {
                let is_recent = Rate::is_recent(between(value.micros, now), settings.interval);
                let number = value
                    .number()
                    .and_then(|n| if is_recent { Ok(n) } else { Err(Missing::Stale) });
                if matches!(number, Ok(_) | Err(Missing::Stale)) {
                    newest = newest.max(value.micros);
                }
                let last = self.seen.insert((instance.map(|i| i.id), value.field), value.micros);
                for wanted in wanted.iter().filter(|wanted| wanted.id == value.field) {
                    let key = Key::of(wanted.figure.clone(), instance);
                    if let Some(reading) = report.add(key, number.map(|n| wanted.scale.to_base(n)))
                    {
                        reading.repeated = last == Some(value.micros);
                    }
                }
            }
        }
        Ok(newest)
    }
}
