//! What DCGM is asked to sample on one GPU, for one layout of it, and the reading of that. Each GPU
//! has a group of its own, since a group of unlike GPUs cannot be profiled.

use std::collections::HashMap;
use std::sync::Arc;

use gpupipe_gpu::catalogue::Scope;

use super::abi::{COMPUTE_INSTANCE, Entity, GPU_INSTANCE, Value};
use super::library::{Code, Group, Result, Watch};
use super::profiling::Profiler;
use super::session::Connection;
use super::values::{between, now_micros};
use crate::devices::{Instance, Key, Missing, Rate, Report};

const NAME: u16 = 50;

/// How a GPU is partitioned.
#[derive(Default, PartialEq)]
pub(super) struct Layout {
    /// Each GPU instance's entity, NVML id and profile id.
    instances: Vec<(Entity, u32, u32)>,
    compute_instances: Vec<Entity>,
}

impl Layout {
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
            instances: instances().map(|e| (e.entity, e.instance_id, e.profile_id)).collect(),
            compute_instances: instances()
                .flat_map(|e| children(COMPUTE_INSTANCE, e.entity))
                .map(|e| e.entity)
                .collect(),
        })
    }
}

pub(super) struct Watches {
    pub layout: Layout,
    pub instances: Vec<(Entity, Instance)>,
    pub profiler: Profiler,
    _plain: Vec<Watch>,
    pub xids: Watch,
    pub group: Arc<Group>,
    pub health_begun: bool,
    /// The timestamp of each value of the last round, by instance and field.
    seen: HashMap<(Option<u32>, u16), i64>,
}

impl Watches {
    pub(super) fn begin(connection: &Connection, gpu: Entity, layout: Layout) -> Result<Self> {
        let (engine, mut entities, mut instances) = (&connection.engine, vec![gpu], Vec::new());
        for &(entity, id, _) in &layout.instances {
            let name = engine.latest(entity, &[NAME], true)?.first().and_then(Value::text);
            let profile =
                name.as_deref().and_then(|name| name.rsplit(' ').next()).unwrap_or_default();
            instances.push((entity, Instance { id, profile: profile.into() }));
            entities.push(entity);
        }
        let group = Arc::new(engine.group(&entities)?);
        let watch = |group: &Arc<Group>, fields| {
            group.watch(fields, connection.period(), connection.keep())
        };
        let _plain =
            connection.plain.iter().map(|fields| watch(&group, fields)).collect::<Result<_>>()?;
        // An application's XID is kept only on its compute instance.
        let with_xids = match &layout.compute_instances[..] {
            [] => group.clone(),
            more => Arc::new(engine.group(&[&entities, more].concat())?),
        };
        let xids = watch(&with_xids, &connection.xids)?;
        engine.update()?;
        let (profiler, health_begun, seen) = Default::default();
        Ok(Self { layout, instances, profiler, _plain, xids, group, health_begun, seen })
    }

    /// Adds the newest values of `ids`, for the GPU and for each instance. Returns the newest time.
    pub(super) fn read(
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
            let belongs =
                |scope: Scope| scope.covers(instance.is_some(), !self.instances.is_empty());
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
