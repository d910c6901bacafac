//! Asks DCGM to sample the fields of one GPU and its MIG instances, and reads the samples. Each GPU
//! has a separate DCGM group, since a group of different models cannot be profiled.

use std::collections::HashMap;
use std::sync::Arc;

use gpupipe_gpu::catalogue::Scope;

use super::abi::{COMPUTE_INSTANCE, Entity, GPU_INSTANCE, Value};
use super::connection::Connection;
use super::library::{Code, Group, Result, Watch};
use super::profiling::Profiler;
use super::values::{between, now_micros};
use crate::devices::{Instance, Key, Missing, Rate, Report};

const NAME: u16 = 50;

/// A MIG GPU instance, as DCGM's hierarchy lists it.
#[derive(PartialEq)]
struct GpuInstance {
    entity: Entity,
    /// NVML's id for the instance.
    id: u32,
    profile_id: u32,
}

/// The MIG instances of a GPU. The watches are set up again whenever the layout changes.
#[derive(Default, PartialEq)]
pub(super) struct MigLayout {
    instances: Vec<GpuInstance>,
    compute_instances: Vec<Entity>,
}

impl MigLayout {
    pub(super) fn of(connection: &Connection, gpu: Entity) -> Result<Self> {
        let hierarchy = match connection.engine.hierarchy() {
            Err(Code::NOT_SUPPORTED) => return Ok(Self::default()),
            hierarchy => hierarchy?,
        };
        let entries = || hierarchy.entries.iter().take(hierarchy.count as usize);
        let children = |group, parent| {
            entries().filter(move |e| e.entity.group == group && e.parent == parent)
        };
        let instances = || children(GPU_INSTANCE, gpu);
        Ok(Self {
            instances: instances()
                .map(|e| GpuInstance {
                    entity: e.entity,
                    id: e.instance_id,
                    profile_id: e.profile_id,
                })
                .collect(),
            compute_instances: instances()
                .flat_map(|e| children(COMPUTE_INSTANCE, e.entity))
                .map(|e| e.entity)
                .collect(),
        })
    }
}

/// The watches on one GPU. DCGM stops sampling when they are dropped.
pub(super) struct Watches {
    pub layout: MigLayout,
    pub instances: Vec<(Entity, Instance)>,
    pub profiler: Profiler,
    _basic: Vec<Watch>,
    pub xids: Watch,
    pub group: Arc<Group>,
    pub health_begun: bool,
    /// The timestamp of each value at the last reading, by MIG instance id and field id.
    seen: HashMap<(Option<u32>, u16), i64>,
}

impl Watches {
    pub(super) fn begin(connection: &Connection, gpu: Entity, layout: MigLayout) -> Result<Self> {
        let engine = &connection.engine;
        let mut entities = vec![gpu];
        let mut instances = Vec::new();
        for &GpuInstance { entity, id, .. } in &layout.instances {
            let name = engine.latest(entity, &[NAME], true)?.first().and_then(Value::text);
            let profile =
                name.as_deref().and_then(|name| name.rsplit(' ').next()).unwrap_or_default();
            instances.push((entity, Instance { id, profile: profile.into() }));
            entities.push(entity);
        }
        let group = Arc::new(engine.group(&entities)?);
        let watch = |group: &Arc<Group>, fields| {
            group.watch(fields, connection.period(), connection.retention())
        };
        let _basic =
            connection.basic.iter().map(|fields| watch(&group, fields)).collect::<Result<_>>()?;
        // Watch the MIG compute instances for XIDs too, since DCGM records an XID that an
        // application caused only on the compute instance that ran the application.
        let with_xids = match &layout.compute_instances[..] {
            [] => group.clone(),
            more => Arc::new(engine.group(&[&entities, more].concat())?),
        };
        let xids = watch(&with_xids, &connection.xids)?;
        engine.update()?;
        tracing::debug!(gpu = gpu.id, instances = instances.len(), "asked DCGM to watch a GPU");
        Ok(Self {
            layout,
            instances,
            profiler: Profiler::default(),
            _basic,
            xids,
            group,
            health_begun: false,
            seen: HashMap::new(),
        })
    }

    /// Adds the newest values of the fields `ids`, for the GPU and for each instance. Returns the
    /// time of the newest value that is not blank.
    pub(super) fn read(
        &mut self,
        connection: &Connection,
        gpu: Entity,
        ids: &[u16],
        report: &mut Report,
    ) -> Result<i64> {
        let Connection { engine, settings, .. } = connection;
        let mut newest = 0;
        let instances = self.instances.iter().map(|(entity, instance)| (*entity, Some(instance)));
        for (entity, instance) in [(gpu, None)].into_iter().chain(instances) {
            let belongs =
                |scope: Scope| scope.covers(instance.is_some(), !self.instances.is_empty());
            let fields = settings.selection.fields.iter();
            let wanted: Vec<_> =
                fields.filter(|w| belongs(w.scope) && ids.contains(&w.id)).collect();
            let asked: Vec<_> =
                ids.iter().copied().filter(|&id| wanted.iter().any(|w| w.id == id)).collect();
            let values = engine.latest(entity, &asked, false)?;
            let now = now_micros();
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
                    let key = Key::of(wanted.metric.clone(), instance);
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
