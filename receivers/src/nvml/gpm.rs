//! Reads SM, tensor, memory and link activity from NVML's GPU Performance Monitoring (GPM), on
//! Hopper and newer. A value is the difference of two samples, so it covers the whole time since
//! the last reading. Using GPM does not block other profilers.

use std::time::{Duration, Instant};

use gpupipe_gpu::catalogue::Field::{self, *};
use gpupipe_gpu::catalogue::{Scale, Scope};

use super::identity::MigDevice;
use super::library::{Code, Device, Result, Sample};
use crate::devices::{Instance, Key, Missing, Profiling, Rate, Report};

/// The least time between two GPM samples. NVML requires more than 100 ms.
const MIN_SAMPLE_GAP: Duration = Duration::from_millis(105);

/// The fields read from GPM, each with its `nvmlGpmMetricId_t` and unit.
const METRICS: [(Field, u32, Scale); 12] = [
    (EngineActive, 1, Scale::Percent),
    (SmActive, 2, Scale::Percent),
    (SmOccupancy, 3, Scale::Percent),
    (TensorActive, 5, Scale::Percent),
    (DramActive, 10, Scale::Percent),
    (Fp64Active, 11, Scale::Percent),
    (Fp32Active, 12, Scale::Percent),
    (Fp16Active, 13, Scale::Percent),
    (PcieTransmit, 20, Scale::Mebi),
    (PcieReceive, 21, Scale::Mebi),
    (LinkReceive, 60, Scale::Mebi),
    (LinkTransmit, 61, Scale::Mebi),
];

/// What a GPM sample is taken of.
#[derive(Clone, PartialEq)]
enum Target {
    Card,
    /// A MIG instance. The UUID tells the instance from a later instance with the same id.
    Instance {
        instance: Instance,
        uuid: String,
    },
}

impl Target {
    fn instance(&self) -> Option<&Instance> {
        match self {
            Self::Card => None,
            Self::Instance { instance, .. } => Some(instance),
        }
    }
}

struct TimedSample {
    taken: Instant,
    sample: Sample,
}

/// One GPU's GPM samples from the last reading.
#[derive(Default)]
pub(super) struct Gpm {
    last: Vec<(Target, TimedSample)>,
}

fn take_sample(device: Device<'_>, target: &Target) -> Result<TimedSample> {
    let sample = device.sample(target.instance().map(|instance| instance.id))?;
    Ok(TimedSample { taken: Instant::now(), sample })
}

/// The state of the profiling counters after a GPM call has failed with `code`.
pub(super) fn profiling_state(code: Code) -> Profiling {
    match code.into() {
        _ if code == Code::IN_USE => Profiling::InUse,
        Missing::Unsupported => Profiling::Unsupported,
        Missing::NoPermission => Profiling::NoPermission,
        _ => Profiling::Failed,
    }
}

impl Gpm {
    /// Adds the GPM readings of a card and its GPU instances, and returns the state of the card's
    /// profiling counters. `instances` has one MIG device for each GPU instance.
    pub(super) fn read(
        &mut self,
        device: Device<'_>,
        instances: &[&MigDevice<'_>],
        interval: Duration,
        report: &mut Report,
    ) -> Profiling {
        let mut last = std::mem::take(&mut self.last);
        last.retain(|(_, earlier)| Rate::is_recent(earlier.taken.elapsed(), interval));
        let targets = instances
            .iter()
            .map(|mig| Target::Instance { instance: mig.instance.clone(), uuid: mig.uuid.clone() });
        let mut baselines = Vec::new();
        for target in targets.chain([Target::Card]) {
            let baseline = match last.extract_if(.., |(known, _)| *known == target).next() {
                Some((_, kept)) => Ok(kept),
                None => take_sample(device, &target),
            };
            baselines.push((target, baseline));
        }
        let times = baselines.iter().filter_map(|(_, sample)| Some(sample.as_ref().ok()?.taken));
        if let Some(newest) = times.max() {
            std::thread::sleep(MIN_SAMPLE_GAP.saturating_sub(newest.elapsed()));
        }

        let mut best = Profiling::Unsupported;
        for (target, baseline) in baselines {
            let instance = target.instance();
            let belongs = |(field, ..): &&(Field, u32, Scale)| {
                field.row().scope.covers(instance.is_some(), !instances.is_empty())
            };
            let metrics: Vec<_> = METRICS.iter().filter(belongs).collect();
            let ids: Vec<_> = metrics.iter().map(|(_, id, _)| *id).collect();
            let values = baseline.and_then(|baseline| {
                let current = take_sample(device, &target)?;
                let values = current.sample.since(&baseline.sample, &ids);
                self.last.push((target.clone(), current));
                values
            });
            let values = values.unwrap_or_else(|code| vec![Err(code); ids.len()]);
            for (&&(field, _, scale), value) in metrics.iter().zip(values) {
                let reading = value.map(|value| scale.to_base(value)).map_err(Missing::from);
                let added = report.add(Key::on(field, instance), reading).is_some();
                if field.row().scope == Scope::Device {
                    let state = match value {
                        _ if added => Profiling::Up,
                        Ok(_) => Profiling::NoData,
                        Err(code) => profiling_state(code),
                    };
                    best = best.min(state);
                }
            }
        }
        best
    }
}
