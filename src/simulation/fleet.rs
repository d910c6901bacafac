//! A random fleet: what each of its targets gives at each scrape.

use std::fmt;

use fastrand::Rng;

use super::clock::{MINUTE, Millis, SECOND};
use super::protobuf::{Labels, Value};

/// The tenants that hold cards.
pub(super) const TENANTS: [&str; 3] = ["ml", "research", "vision"];
/// The tenant that has more series than its budget, and the number of them that pass unfolded.
pub(super) const WEB: &str = "web";
pub(super) const WEB_SLOTS: usize = 4;
const WEB_PODS: usize = WEB_SLOTS + 3;
/// How long before the end the pods of [`WEB`] stand still, so that their totals are known.
const WEB_REST: Millis = 3 * MINUTE;

pub(super) const MAX_WATTS: u32 = 700;

/// A card at one scrape.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    /// The holder's tenant, and the number of its pod.
    pub holder: Option<(&'static str, usize)>,
    pub is_busy: bool,
    pub watts: f64,
    /// The energy drawn since the last scrape, and the counter, which is reset once.
    pub joules_gained: f64,
    pub joules: f64,
    pub celsius: f64,
    pub has_xid: bool,
}

/// A pod of [`WEB`] at one scrape.
#[derive(Clone, Copy)]
pub(super) struct Pod {
    number: usize,
    pub requests_gained: f64,
    requests: f64,
    pub connections: f64,
}

/// What a target has at each scrape.
pub(super) enum Content {
    Node { is_dcgm: bool, model: &'static str, cards: Vec<Vec<Reading>> },
    Web { pods: Vec<Vec<Pod>> },
}

pub(super) struct Target {
    pub name: String,
    pub interval: Millis,
    /// When the first scrape is taken.
    pub phase: Millis,
    /// How far the target's clock is ahead.
    pub skew: Millis,
    pub scrapes: usize,
    sends_markers: bool,
    pub content: Content,
}

pub(super) struct Fleet {
    /// The nodes, and last the pods of [`WEB`].
    pub targets: Vec<Target>,
    /// When the scrapes end.
    pub end: Millis,
}

fn card_history(scrapes: usize, interval: Millis, rng: &mut Rng) -> Vec<Reading> {
    let (first_xid, reset) = (rng.usize(2..scrapes * 2), rng.usize(1..scrapes));
    let mut reading = Reading { joules: rng.u32(1_000_000_000..) as f64, ..Reading::default() };
    let mut history = Vec::new();
    for scrape in 0..scrapes {
        if scrape == 0 || rng.u8(..12) == 0 {
            reading.holder = TENANTS.get(rng.usize(..=TENANTS.len())).map(|&name| (name, scrape));
            reading.is_busy = reading.holder.is_some() && rng.u8(..4) > 0;
        }
        reading.watts = rng.u32(if reading.is_busy { 300..MAX_WATTS } else { 60..90 }).into();
        reading.joules_gained = reading.watts * (interval / SECOND) as f64;
        if scrape == reset {
            reading.joules = 0.0;
        }
        reading.joules += reading.joules_gained;
        reading.celsius = rng.u32(40..80).into();
        reading.has_xid = scrape >= first_xid;
        history.push(reading);
    }
    history
}

/// The pods that follow each other in one place. Only those that are folded are replaced, since who
/// gets a freed slot depends on when it is freed.
fn pod_history(place: usize, scrapes: usize, active: usize, rng: &mut Rng) -> Vec<Pod> {
    let requests = rng.u32(1000..9000).into();
    let mut pod = Pod { number: 0, requests_gained: 0.0, requests, connections: 5.0 };
    let mut history = vec![pod];
    for scrape in 1..scrapes {
        pod.requests_gained = 0.0;
        if scrape < active {
            pod.connections = rng.u32(..50).into();
            match rng.u8(..30) {
                0 | 1 if place >= WEB_SLOTS => (pod.number, pod.requests) = (scrape, 0.0),
                2 => pod.requests = 0.0,
                _ => pod.requests_gained = rng.u32(1..100).into(),
            }
        }
        pod.requests += pod.requests_gained;
        history.push(pod);
    }
    history
}

impl Fleet {
    /// Creates a fleet of `nodes` that is scraped until `end`. The nodes take turns at using
    /// dcgm-exporter's names and the portable ones.
    pub(super) fn random(nodes: usize, end: Millis, rng: &mut Rng) -> Self {
        let mut targets = Vec::new();
        for index in 0..=nodes {
            let interval = rng.choice([10, 15, 30, 30]).unwrap() * SECOND;
            let phase = rng.i64(SECOND..10 * SECOND);
            let scrapes = ((end - phase) / interval) as usize;
            let (name, content) = if index < nodes {
                let cards = (0..rng.u8(1..=2)).map(|_| card_history(scrapes, interval, rng));
                let cards = cards.collect();
                let model = rng.choice(["H100", "H100", "A100"]).unwrap();
                (format!("node-{index}"), Content::Node { is_dcgm: index % 2 == 0, model, cards })
            } else {
                let active = ((end - WEB_REST - phase) / interval) as usize;
                let pods = (0..WEB_PODS).map(|place| pod_history(place, scrapes, active, rng));
                (WEB.into(), Content::Web { pods: pods.collect() })
            };
            let skew = if rng.u8(..4) == 0 { rng.i64(-20 * SECOND..20 * SECOND) } else { 0 };
            let sends_markers = rng.bool();
            targets.push(Target { name, interval, phase, skew, scrapes, sends_markers, content });
        }
        Self { targets, end }
    }
}

fn series(name: &str, groups: &[&[(&str, &str)]]) -> Labels {
    let pairs = groups.iter().copied().flatten().copied().chain([("__name__", name)]);
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

impl Target {
    /// When a scrape is taken.
    pub(super) fn taken_at(&self, scrape: usize) -> Millis {
        self.phase + scrape as i64 * self.interval
    }

    /// The timestamp of a scrape.
    pub(super) fn time_of(&self, scrape: usize) -> Millis {
        self.taken_at(scrape) + self.skew
    }

    pub(super) fn uuid(&self, card: usize) -> String {
        let node = self.name.trim_start_matches("node-");
        format!("GPU-5f3c9a1e-7b2d-4c68-{node:0>4}-{card:012}")
    }

    /// The samples of each scrape, with markers for the series that have ended if the target sends
    /// them.
    pub(super) fn pages(&self) -> Vec<Vec<(Labels, Value)>> {
        let mut pages: Vec<Vec<(Labels, Value)>> = Vec::new();
        for scrape in 0..self.scrapes {
            let lines = self.lines(scrape);
            let mut page = Vec::new();
            for (labels, value) in pages.last().filter(|_| self.sends_markers).into_iter().flatten()
            {
                if value.is_some() && lines.iter().all(|line| line.0 != *labels) {
                    page.push((labels.clone(), None));
                }
            }
            page.extend(lines.into_iter().map(|(labels, value)| (labels, Some(value))));
            pages.push(page);
        }
        pages
    }

    fn lines(&self, scrape: usize) -> Vec<(Labels, f64)> {
        let mut lines = Vec::new();
        match &self.content {
            Content::Node { is_dcgm, model, cards } => {
                for (card, history) in cards.iter().enumerate() {
                    lines.extend(self.card_lines(*is_dcgm, model, card, history[scrape]));
                }
            }
            Content::Web { pods } => {
                for (place, history) in pods.iter().enumerate() {
                    let Pod { number, requests, connections, .. } = history[scrape];
                    let pod = format!("web-{place}-{number}");
                    let labels = [("job", WEB), ("namespace", WEB), ("pod", &pod)];
                    lines.push((series("requests_total", &[&labels]), requests));
                    lines.push((series("connections", &[&labels]), connections));
                }
            }
        }
        lines
    }

    fn card_lines(
        &self,
        is_dcgm: bool,
        model: &str,
        card: usize,
        reading: Reading,
    ) -> Vec<(Labels, f64)> {
        let Reading { holder, is_busy, watts, joules, celsius, has_xid, .. } = reading;
        let (uuid, index, node) = (&*self.uuid(card), &*card.to_string(), &*self.name);
        let pod = format!("train-{node}-{card}-{}", holder.unwrap_or_default().1);
        let owner = match holder {
            Some((tenant, _)) => vec![("namespace", tenant), ("pod", &pod), ("container", "main")],
            None => Vec::new(),
        };
        let percent = if is_busy { 50.0 + watts % 50.0 } else { 0.0 };
        let xids = f64::from(u8::from(has_xid));
        if is_dcgm {
            let target = [("job", "dcgm"), ("instance", node), ("Hostname", node)];
            let device = [("UUID", uuid), ("gpu", index), ("modelName", model)];
            let line = |name, value| (series(name, &[&target, &device, &owner]), value);
            return vec![
                line("DCGM_FI_DEV_POWER_USAGE", watts),
                line("DCGM_FI_DEV_GPU_UTIL", percent),
                line("DCGM_FI_DEV_GPU_TEMP", celsius),
                line("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", joules * 1000.0),
                line("DCGM_FI_DEV_XID_ERRORS", xids * 79.0),
            ];
        }
        let device = [("node", node), ("gpu_uuid", uuid), ("gpu", index), ("model", model)];
        let line = |name, more: &[_], value| (series(name, &[&device, more]), value);
        let mut lines = vec![
            line("gpu_up", &[], 1.0),
            line("gpu_power_watts", &[], watts),
            line("gpu_kernel_active_ratio", &[], percent / 100.0),
            line("gpu_temperature_celsius", &[], celsius),
            line("gpu_energy_joules_total", &[], joules),
            line("gpu_xid_errors_total", &[("xid", "79"), ("severity", "critical")], xids),
        ];
        if holder.is_some() {
            let labels = [&owner[..], &[("sharing", "exclusive")]].concat();
            lines.push((series("gpu_allocation_ratio", &[&device, &labels]), 1.0));
        }
        lines
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, interval, phase, skew, sends_markers, .. } = self;
        write!(out, "{name} (every {interval} from {phase}, skew {skew}, markers {sends_markers})")
    }
}
