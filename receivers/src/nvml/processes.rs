//! Each process's memory and utilisation.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use gpupipe_gpu::catalogue::Field;

use super::library::{Code, Device};
use crate::devices::{Instance, Key, Missing, Process, Report};

/// For each GPU or MIG instance. Those with the most memory are kept.
const MAX_PROCESSES: usize = 256;

const ACTIVITIES: [Field; 4] = [
    Field::ProcessKernelActive,
    Field::ProcessMemoryActive,
    Field::ProcessEncoderActive,
    Field::ProcessDecoderActive,
];

/// The processes of one card, gathered device by device.
pub(super) struct Listing {
    /// Whether each gets series of its own.
    is_reported: bool,
    is_complete: bool,
    found: Vec<Process>,
}

impl Listing {
    pub(super) fn new(is_reported: bool) -> Self {
        Self { is_reported, is_complete: true, found: Vec::new() }
    }

    /// `None` if some may be missing.
    pub(super) fn finish(self) -> Option<Vec<Process>> {
        self.is_complete.then_some(self.found)
    }

    /// `devices` are a whole GPU, or the MIG devices of one `instance`.
    pub(super) fn add_memory<'a>(
        &mut self,
        devices: impl Iterator<Item = Device<'a>>,
        instance: Option<&Instance>,
        report: &mut Report,
    ) {
        let mut bytes = BTreeMap::new();
        for lists in devices.map(Device::processes) {
            // Not every card has graphics or MPS processes to list.
            self.is_complete &= lists[0].is_ok();
            for list in lists {
                let list = list.map_err(|code| report.miss(code.into(), 1)).unwrap_or_default();
                bytes.extend(list.iter().map(|process| (process.pid, process.usedGpuMemory)));
            }
        }
        let mut largest: Vec<_> = bytes.into_iter().collect();
        largest.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        report.miss(Missing::OverLimit, largest.len().saturating_sub(MAX_PROCESSES) as u64);
        self.is_complete &= largest.len() <= MAX_PROCESSES;
        for (pid, bytes) in largest.into_iter().take(MAX_PROCESSES) {
            let bytes = (bytes != u64::MAX).then_some(bytes as f64);
            if self.is_reported {
                let key = Key::on(Field::ProcessMemory, instance).tagged("pid", pid);
                report.add(key, bytes.ok_or(Missing::Unsupported));
            }
            self.found.push(Process {
                pid,
                instance: instance.cloned(),
                bytes,
                kernel_active: None,
            });
        }
    }

    /// The mean of each process's samples in the last `interval`. The driver samples only processes
    /// that did something, so one with no sample was idle.
    pub(super) fn add_activity(
        &mut self,
        device: Device<'_>,
        interval: Duration,
        report: &mut Report,
    ) {
        if self.found.is_empty() {
            return;
        }
        // The driver's own period is up to a second.
        let span = interval.max(Duration::from_secs(1));
        let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(span);
        let samples = match device.process_samples(since.as_micros() as u64) {
            Ok(samples) => samples,
            Err(Code::NOT_FOUND) => Vec::new(),
            Err(code) => {
                return report.miss(code.into(), (ACTIVITIES.len() * self.found.len()) as u64);
            }
        };
        for process in &mut self.found {
            let own = samples.iter().filter(|sample| sample.pid == process.pid);
            let own: Vec<_> = own.map(|s| [s.smUtil, s.memUtil, s.encUtil, s.decUtil]).collect();
            let mean = |nth: usize| {
                let sum = own.iter().fold(0.0, |sum, percents| sum + f64::from(percents[nth]));
                sum / own.len().max(1) as f64 / 100.0
            };
            process.kernel_active = Some(mean(0)).filter(|&ratio| ratio <= 1.0);
            for (nth, field) in ACTIVITIES.into_iter().enumerate().filter(|_| self.is_reported) {
                report.add(Key::from(field).tagged("pid", process.pid), Ok(mean(nth)));
            }
        }
    }
}
