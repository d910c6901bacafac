//! One simulated card: its pods, its power and temperature, and its faults.

use fastrand::Rng;
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::{Card, Subject, xid};

use super::workload::{self, Activity, Workload};

pub(super) const GPUS_PER_NODE: u32 = 8;
pub(super) const MODEL: &str = "NVIDIA H100 80GB HBM3";
const MEMORY_BYTES: f64 = 80.0 * (1u64 << 30) as f64;
const IDLE_WATTS: f64 = 70.0;
const MAX_WATTS: f64 = 700.0;
/// The instances of a simulated MIG card.
const MIG_LAYOUT: [MigInstance; 4] = [
    MigInstance { id: "2", profile: "3g.40gb", compute_slices: 3.0, memory_slices: 4.0 },
    MigInstance { id: "3", profile: "2g.20gb", compute_slices: 2.0, memory_slices: 2.0 },
    MigInstance { id: "9", profile: "1g.10gb", compute_slices: 1.0, memory_slices: 1.0 },
    MigInstance { id: "10", profile: "1g.10gb", compute_slices: 1.0, memory_slices: 1.0 },
];
const TIME_SLICES: usize = 4;
/// The chance that a new pod takes the place of a pod that has ended on a device.
const DEMAND: f64 = 0.88;
const FAULT_SECONDS: f64 = 300.0;

pub(super) fn node_name(node: u32) -> String {
    format!("sim-{node:04}")
}

type Report<'a> = dyn FnMut(&mut Subject, Field, f64) + 'a;

struct MigInstance {
    id: &'static str,
    profile: &'static str,
    /// The instance's compute slices, out of the card's 7.
    compute_slices: f64,
    /// The instance's memory slices, out of the card's 8.
    memory_slices: f64,
}

struct XidCounter {
    code: u32,
    subject: Subject,
    count: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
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

/// A device that pods are given: a whole card, or a MIG instance.
struct Device {
    subject: Subject,
    sharing: &'static str,
    /// The device's share of the card's compute.
    share: f64,
    memory_bytes: f64,
    /// One slot for each pod that can use the device at the same time.
    slots: Vec<Option<Pod>>,
    activity: Activity,
    /// Whether the device's pod stays until the card fails.
    is_pinned: bool,
}

impl Pod {
    fn new(
        device: &Subject,
        sharing: &str,
        namespace: &str,
        workload: Workload,
        rng: &mut Rng,
    ) -> Self {
        let allocation = device.with(&[
            ("namespace", namespace),
            ("pod", &format!("{}-{:08x}", workload.name(), rng.u32(..))),
            ("container", workload.name()),
            ("sharing", sharing),
        ]);
        Self { workload, allocation }
    }
}

impl Device {
    fn new(subject: Subject, sharing: &'static str, share: f64, memory_share: f64) -> Self {
        let slots = if sharing == "time_sliced" { TIME_SLICES } else { 1 };
        Self {
            subject,
            sharing,
            share,
            memory_bytes: MEMORY_BYTES * memory_share,
            slots: std::iter::repeat_with(|| None).take(slots).collect(),
            activity: Activity::default(),
            is_pinned: false,
        }
    }

    fn step(&mut self, churn: f64, rng: &mut Rng) {
        let part = 1.0 / self.slots.len() as f64;
        self.activity = Activity::default();
        for slot in &mut self.slots {
            if rng.f64() < churn && !self.is_pinned {
                *slot = None;
                if rng.f64() < DEMAND {
                    let (namespace, workload) = workload::draw(rng);
                    *slot = Some(Pod::new(&self.subject, self.sharing, namespace, workload, rng));
                }
            }
            if let Some(pod) = slot {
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
        // As on real cards, a MIG instance reports no kernel activity.
        if self.sharing != "mig" {
            report(&mut self.subject, Field::KernelActive, kernel);
        }
        let holders = self.slots.iter().flatten().count() as f64;
        for pod in self.slots.iter_mut().flatten() {
            report(&mut pod.allocation, Field::Allocation, self.share / holders);
        }
    }
}

pub(super) struct SimulatedCard {
    /// The card's node and index, for the debug log.
    node: u32,
    index: u32,
    subject: Subject,
    info: Subject,
    devices: Vec<Device>,
    watts: f64,
    joules: f64,
    /// The card's current fault, and the seconds until the fault ends.
    fault: Option<(Fault, f64)>,
    xids: Vec<XidCounter>,
    corrected: f64,
    uncorrected: f64,
    throttled: f64,
}

impl SimulatedCard {
    /// Makes a card with random pods. On even-numbered nodes, card 6 is partitioned with MIG and
    /// card 7 is time-sliced.
    pub(super) fn new(node: u32, index: u32, rng: &mut Rng) -> Self {
        let mut uuid = format!("GPU-{:032x}", rng.u128(..));
        for at in [24, 20, 16, 12] {
            uuid.insert(at, '-');
        }
        let card = Card { node: node_name(node), index, uuid, model: MODEL.into() };
        let subject = card.subject().with(&[("simulated", "true")]);
        let instance = |mig: MigInstance| {
            let subject = subject.with(&[("gpu_instance", mig.id), ("mig_profile", mig.profile)]);
            Device::new(subject, "mig", mig.compute_slices / 7.0, mig.memory_slices / 8.0)
        };
        let mut devices: Vec<Device> = match (node % 2, index) {
            (0, 6) => MIG_LAYOUT.map(instance).into(),
            (0, 7) => vec![Device::new(subject.with(&[]), "time_sliced", 1.0, 1.0)],
            _ => vec![Device::new(subject.with(&[]), "exclusive", 1.0, 1.0)],
        };
        for device in &mut devices {
            device.step(1.0, rng);
        }
        let xid = |code: u32| {
            let subject = subject.with(&[("xid", &code.to_string()), ("severity", "critical")]);
            XidCounter { code, subject, count: 0.0 }
        };
        Self {
            node,
            index,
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

    /// Gives the card's first device to a pod that stays until the card fails.
    pub(super) fn pin(&mut self, namespace: &str, workload: Workload, rng: &mut Rng) {
        let device = &mut self.devices[0];
        device.slots[0] = Some(Pod::new(&device.subject, device.sharing, namespace, workload, rng));
        device.is_pinned = true;
    }

    pub(super) fn is_free(&self) -> bool {
        let mut slots = self.devices.iter().flat_map(|device| &device.slots);
        !self.has(Fault::FellOffBus) && slots.all(Option::is_none)
    }

    pub(super) fn start_random_fault(&mut self, rng: &mut Rng) {
        use Fault::*;
        if self.fault.is_none() {
            self.start_fault(
                [FellOffBus, DoubleBitError, WearingMemory, Overheating][rng.u8(..4) as usize],
            );
        }
    }

    pub(super) fn start_fault(&mut self, fault: Fault) {
        use Fault::*;
        self.fault = Some((fault, FAULT_SECONDS));
        tracing::debug!(node = %node_name(self.node), gpu = self.index, ?fault, "started a fault");
        let code = match fault {
            FellOffBus => xid::FELL_OFF_BUS,
            DoubleBitError => xid::DOUBLE_BIT_ECC,
            WearingMemory | Overheating => return,
        };
        tracing::debug!(node = %node_name(self.node), gpu = self.index, xid = code, "saw an XID");
        if fault == DoubleBitError {
            self.uncorrected += 1.0;
        }
        if let Some(counter) = self.xids.iter_mut().find(|counter| counter.code == code) {
            counter.count += 1.0;
        }
        // Falling off the bus and a double-bit error both kill every pod on the card.
        for device in &mut self.devices {
            device.slots.fill_with(|| None);
            device.is_pinned = false;
        }
    }

    pub(super) fn step(&mut self, seconds: f64, churn: f64, rng: &mut Rng) {
        if self.has(Fault::FellOffBus) {
            // The card comes back with a reloaded driver, whose energy counter starts again.
            self.joules = 0.0;
        } else {
            let mut total = Activity::default();
            for device in &mut self.devices {
                device.step(churn, rng);
                total.add(device.activity, device.share);
            }
            let load =
                0.06 * total.kernel + 0.44 * total.sm + 0.5 * total.tensor + 0.25 * total.dram;
            let throttle_factor = if self.has(Fault::Overheating) { 0.6 } else { 1.0 };
            let watts = IDLE_WATTS + (MAX_WATTS - IDLE_WATTS) * load.min(1.0) * throttle_factor;
            self.watts = (watts * 1e3).round() / 1e3;
            self.joules += self.watts * seconds;
        }
        if self.has(Fault::WearingMemory) {
            self.corrected += f64::from(rng.u8(1..10));
        } else if self.has(Fault::Overheating) {
            self.throttled += seconds;
        }
        self.fault = match self.fault {
            Some((fault, left)) if left > 0.0 => Some((fault, left - seconds)),
            _ => None,
        };
    }

    pub(super) fn report(&mut self, report: &mut Report<'_>) {
        let lost = self.has(Fault::FellOffBus);
        let hot = self.has(Fault::Overheating);
        report(&mut self.subject, Field::Up, (!lost).into());
        report(&mut self.info, Field::Info, 1.0);
        for counter in &mut self.xids {
            report(&mut counter.subject, Field::XidErrors, counter.count);
        }
        if lost {
            return;
        }
        let celsius = if hot { 91.0 } else { (26.0 + self.watts / 14.0).round() };
        let megahertz = if self.watts <= IDLE_WATTS {
            345.0
        } else if hot {
            1110.0
        } else {
            1980.0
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
        for device in &mut self.devices {
            device.report(report);
        }
    }
}
