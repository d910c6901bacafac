//! One simulated card: its holders, its physics and its faults.

use fastrand::Rng;
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::{Card, Subject, xid};

use super::workload::{self, Activity, Workload};

pub(super) const MODEL: &str = "NVIDIA H100 80GB HBM3";
const MEMORY_BYTES: f64 = 80.0 * (1u64 << 30) as f64;
const IDLE_WATTS: f64 = 70.0;
const MAX_WATTS: f64 = 700.0;
/// The id, profile, compute slices (of 7) and memory slices (of 8) of each MIG instance.
const MIG_LAYOUT: [(&str, &str, f64, f64); 4] = [
    ("2", "3g.40gb", 3.0, 4.0),
    ("3", "2g.20gb", 2.0, 2.0),
    ("9", "1g.10gb", 1.0, 1.0),
    ("10", "1g.10gb", 1.0, 1.0),
];
const TIME_SLICES: usize = 4;
/// The chance that a free place gets a new pod, whenever the last one ends.
const DEMAND: f64 = 0.88;
const FAULT_SECONDS: f64 = 300.0;

pub(super) fn node_name(node: u32) -> String {
    format!("sim-{node:04}")
}

type Report<'a> = dyn FnMut(&mut Subject, Field, f64) + 'a;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    FellOffBus,
    DoubleBitError,
    WearingMemory,
    Overheating,
}

struct Pod {
    workload: Workload,
    allocation: Subject,
}

/// What pods are given: the whole card, or a MIG instance.
struct Device {
    subject: Subject,
    sharing: &'static str,
    /// Its share of the card's compute.
    share: f64,
    memory_bytes: f64,
    places: Vec<Option<Pod>>,
    activity: Activity,
    /// Its pod never leaves of itself.
    is_pinned: bool,
}

impl Pod {
    fn new(
        device: (&Subject, &str),
        (namespace, workload): (&str, Workload),
        rng: &mut Rng,
    ) -> Self {
        let allocation = device.0.with(&[
            ("namespace", namespace),
            ("pod", &format!("{}-{:08x}", workload.name(), rng.u32(..))),
            ("container", workload.name()),
            ("sharing", device.1),
        ]);
        Self { workload, allocation }
    }
}

impl Device {
    fn new(subject: Subject, sharing: &'static str, share: f64, memory_share: f64) -> Self {
        let places = if sharing == "time_sliced" { TIME_SLICES } else { 1 };
        Self {
            subject,
            sharing,
            share,
            memory_bytes: MEMORY_BYTES * memory_share,
            places: std::iter::repeat_with(|| None).take(places).collect(),
            activity: Activity::default(),
            is_pinned: false,
        }
    }

    fn step(&mut self, churn: f64, rng: &mut Rng) {
        let part = 1.0 / self.places.len() as f64;
        self.activity = Activity::default();
        for place in &mut self.places {
            if rng.f64() < churn && !self.is_pinned {
                *place = (rng.f64() < DEMAND)
                    .then(|| Pod::new((&self.subject, self.sharing), workload::draw(rng), rng));
            }
            if let Some(pod) = place {
                self.activity.add(pod.workload.activity(rng), part);
            }
        }
    }

    fn report(&mut self, report: &mut Report<'_>) {
        let Activity { kernel, sm, tensor, dram, memory } = self.activity;
        let used = (memory * self.memory_bytes).round();
        for (field, value) in [
            (Field::EngineActive, kernel),
            (Field::SmActive, sm),
            (Field::SmOccupancy, sm * 0.45),
            (Field::TensorActive, tensor),
            (Field::DramActive, dram),
            (Field::MemoryUsed, used),
            (Field::MemoryFree, self.memory_bytes - used),
        ] {
            report(&mut self.subject, field, value);
        }
        // As on real cards, a MIG instance has no such figure.
        if self.sharing != "mig" {
            report(&mut self.subject, Field::KernelActive, kernel);
        }
        let holders = self.places.iter().flatten().count() as f64;
        for pod in self.places.iter_mut().flatten() {
            report(&mut pod.allocation, Field::Allocation, self.share / holders);
        }
    }
}

pub(super) struct SimulatedCard {
    subject: Subject,
    info: Subject,
    devices: Vec<Device>,
    watts: f64,
    joules: f64,
    /// With the seconds that it has left.
    fault: Option<(Fault, f64)>,
    xids: Vec<(u32, Subject, f64)>,
    corrected: f64,
    uncorrected: f64,
    throttled: f64,
}

impl SimulatedCard {
    /// On every other node, the last two cards are partitioned and time-sliced.
    pub(super) fn new(node: u32, index: u32, rng: &mut Rng) -> Self {
        let mut uuid = format!("GPU-{:032x}", rng.u128(..));
        [24, 20, 16, 12].into_iter().for_each(|at| uuid.insert(at, '-'));
        let card = Card { node: node_name(node), index, uuid, model: MODEL.into() };
        let subject = card.subject().with(&[("simulated", "true")]);
        let instance = |(id, profile, compute, memory): (&str, &str, f64, f64)| {
            let subject = subject.with(&[("gpu_instance", id), ("mig_profile", profile)]);
            Device::new(subject, "mig", compute / 7.0, memory / 8.0)
        };
        let mut devices = match (node % 2, index) {
            (0, 6) => MIG_LAYOUT.map(instance).into(),
            (0, 7) => vec![Device::new(subject.with(&[]), "time_sliced", 1.0, 1.0)],
            _ => vec![Device::new(subject.with(&[]), "exclusive", 1.0, 1.0)],
        };
        devices.iter_mut().for_each(|device: &mut Device| device.step(1.0, rng));
        let xid = |code: u32| {
            (code, subject.with(&[("xid", &code.to_string()), ("severity", "critical")]), 0.0)
        };
        Self {
            info: subject.with(&[("vendor", "nvidia")]),
            devices,
            watts: IDLE_WATTS,
            joules: f64::from(rng.u32(1_000_000..)),
            fault: None,
            xids: xid::CRITICAL.map(xid).into(),
            corrected: 0.0,
            uncorrected: 0.0,
            throttled: 0.0,
            subject,
        }
    }

    fn has(&self, fault: Fault) -> bool {
        self.fault.is_some_and(|(present, _)| present == fault)
    }

    /// Gives its first device to a pod that stays until the card fails.
    pub(super) fn pin(&mut self, holder: (&str, Workload), rng: &mut Rng) {
        let device = &mut self.devices[0];
        device.places[0] = Some(Pod::new((&device.subject, device.sharing), holder, rng));
        device.is_pinned = true;
    }

    pub(super) fn is_free(&self) -> bool {
        let mut places = self.devices.iter().flat_map(|device| &device.places);
        !self.has(Fault::FellOffBus) && places.all(Option::is_none)
    }

    pub(super) fn fail(&mut self, rng: &mut Rng) {
        use Fault::*;
        if self.fault.is_none() {
            self.suffer(
                [FellOffBus, DoubleBitError, WearingMemory, Overheating][rng.u8(..4) as usize],
            );
        }
    }

    pub(super) fn suffer(&mut self, fault: Fault) {
        use Fault::*;
        self.fault = Some((fault, FAULT_SECONDS));
        let code = match fault {
            FellOffBus => xid::FELL_OFF_BUS,
            DoubleBitError => xid::DOUBLE_BIT_ECC,
            WearingMemory | Overheating => return,
        };
        self.uncorrected += f64::from(fault == DoubleBitError);
        self.xids.iter_mut().filter(|(known, ..)| *known == code).for_each(|xid| xid.2 += 1.0);
        // Either error kills whatever runs on the card.
        for device in &mut self.devices {
            device.places.fill_with(|| None);
            device.is_pinned = false;
        }
    }

    pub(super) fn step(&mut self, seconds: f64, churn: f64, rng: &mut Rng) {
        if self.has(Fault::FellOffBus) {
            // It comes back with a reloaded driver, whose energy counter starts again.
            self.joules = 0.0;
        } else {
            let mut total = Activity::default();
            for device in &mut self.devices {
                device.step(churn, rng);
                total.add(device.activity, device.share);
            }
            let load =
                0.06 * total.kernel + 0.44 * total.sm + 0.5 * total.tensor + 0.25 * total.dram;
            let held_back = if self.has(Fault::Overheating) { 0.6 } else { 1.0 };
            let watts = IDLE_WATTS + (MAX_WATTS - IDLE_WATTS) * load.min(1.0) * held_back;
            self.watts = (watts * 1e3).round() / 1e3;
            self.joules += self.watts * seconds;
        }
        if self.has(Fault::WearingMemory) {
            self.corrected += f64::from(rng.u8(1..10));
        } else if self.has(Fault::Overheating) {
            self.throttled += seconds;
        }
        self.fault =
            self.fault.filter(|&(_, left)| left > 0.0).map(|(f, left)| (f, left - seconds));
    }

    pub(super) fn report(&mut self, report: &mut Report<'_>) {
        let (lost, hot) = (self.has(Fault::FellOffBus), self.has(Fault::Overheating));
        report(&mut self.subject, Field::Up, (!lost).into());
        report(&mut self.info, Field::Info, 1.0);
        for (_, subject, count) in &mut self.xids {
            report(subject, Field::XidErrors, *count);
        }
        if lost {
            return;
        }
        let celsius = if hot { 91.0 } else { (26.0 + self.watts / 14.0).round() };
        let megahertz = match (hot, self.watts > IDLE_WATTS) {
            (_, false) => 345.0,
            (true, true) => 1110.0,
            (false, true) => 1980.0,
        };
        for (field, value) in [
            (Field::Power, self.watts),
            (Field::Energy, self.joules),
            (Field::Temperature, celsius),
            (Field::MemoryTemperature, celsius + 5.0),
            (Field::SmClock, megahertz * 1e6),
            (Field::MemoryClock, 2619e6),
            (Field::EccCorrectable, self.corrected),
            (Field::EccUncorrectable, self.uncorrected),
            (Field::ThrottleThermal, self.throttled),
        ] {
            report(&mut self.subject, field, value);
        }
        self.devices.iter_mut().for_each(|device| device.report(report));
    }
}
