//! SM, tensor, memory and link activity from GPM, on Hopper and newer. A value is the difference of
//! two samples, so it covers the whole time since the last round. GPM keeps no profiler out.

use std::time::{Duration, Instant};

use gpupipe_gpu::catalogue::Field::{self, *};
use gpupipe_gpu::catalogue::{Scale, Scope};

use super::identity::MigDevice;
use super::library::{Code, Device, Result, Sample};
use crate::devices::{Instance, Key, Missing, Profiling, Rate, Report};

/// NVML wants its samples more than 100 ms apart.
const APART: Duration = Duration::from_millis(105);

/// With the `nvmlGpmMetricId_t`.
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

/// The whole card, or an instance and a UUID, which tells it from a successor with the same id.
type Target = Option<(Instance, String)>;

#[derive(Default)]
pub(super) struct Gpm {
    last: Vec<(Target, Instant, Sample)>,
}

fn take(device: Device<'_>, target: &Target) -> Result<(Instant, Sample)> {
    let sample = device.sample(target.as_ref().map(|(instance, _)| instance.id))?;
    Ok((Instant::now(), sample))
}

pub(super) fn why_not(code: Code) -> Profiling {
    match code.into() {
        _ if code == Code::IN_USE => Profiling::InUse,
        Missing::Unsupported => Profiling::Unsupported,
        Missing::Denied => Profiling::NoPermission,
        _ => Profiling::Failed,
    }
}

impl Gpm {
    /// `instances` has one MIG device of each.
    pub(super) fn read(
        &mut self,
        device: Device<'_>,
        instances: &[&MigDevice<'_>],
        interval: Duration,
        report: &mut Report,
    ) -> Profiling {
        let mut last = std::mem::take(&mut self.last);
        last.retain(|(_, taken, _)| Rate::is_recent(taken.elapsed(), interval));
        let targets = instances.iter().map(|mig| Some((mig.instance.clone(), mig.uuid.clone())));
        let earlier = |target: Target| {
            let kept = last.extract_if(.., |(known, ..)| *known == target).next();
            let sample =
                kept.map_or_else(|| take(device, &target), |(_, at, sample)| Ok((at, sample)));
            (target, sample)
        };
        let earlier: Vec<_> = targets.chain([None]).map(earlier).collect();
        let youngest = earlier.iter().filter_map(|(_, sample)| Some(sample.as_ref().ok()?.0)).max();
        std::thread::sleep(
            youngest.map_or(Duration::ZERO, |at| APART.saturating_sub(at.elapsed())),
        );

        let mut best = Profiling::Unsupported;
        for (target, earlier) in earlier {
            let instance = target.as_ref().map(|(instance, _)| instance);
            let belongs = |(field, ..): &&(Field, u32, Scale)| {
                field.row().scope.covers(instance.is_some(), !instances.is_empty())
            };
            let metrics: Vec<_> = METRICS.iter().filter(belongs).collect();
            let ids: Vec<_> = metrics.iter().map(|(_, id, _)| *id).collect();
            let values = earlier.and_then(|(_, earlier)| {
                let (taken, sample) = take(device, &target)?;
                let values = sample.since(&earlier, &ids);
                self.last.push((target.clone(), taken, sample));
                values
            });
            let values = values.unwrap_or_else(|code| vec![Err(code); ids.len()]);
            for (&&(field, _, scale), value) in metrics.iter().zip(values) {
                let reading = value.map(|value| scale.to_base(value)).map_err(Missing::from);
                let added = report.add(Key::on(field, instance), reading).is_some();
                if field.row().scope == Scope::Device {
                    best = best.min(if added {
                        Profiling::Up
                    } else {
                        value.map_or_else(why_not, |_| Profiling::NoData)
                    });
                }
            }
        }
        best
    }
}
