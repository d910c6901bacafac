//! Reads the memory and utilisation of each process on a GPU.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use gpupipe_gpu::catalogue::Field;

use super::library::{Code, Device};
use crate::devices::{Instance, Key, Missing, Process, Report};

/// The most processes listed for a GPU or MIG instance. The processes with the most memory are
/// kept.
const MAX_PROCESSES: usize = 256;

const ACTIVITIES: [Field; 4] = [
    Field::ProcessKernelActive,
    Field::ProcessMemoryActive,
    Field::ProcessEncoderActive,
    Field::ProcessDecoderActive,
];

/// The processes of one card, gathered device by device.
pub(super) struct ProcessList {
    /// Whether each process gets separate series.
    is_reported: bool,
    is_complete: bool,
    found: Vec<Process>,
}

impl ProcessList {
    pub(super) fn new(is_reported: bool) -> Self {
        Self { is_reported, is_complete: true, found: Vec::new() }
    }

    /// Returns the processes, or `None` if the list may be incomplete.
    pub(super) fn finish(self) -> Option<Vec<Process>> {
        if self.is_complete { Some(self.found) } else { None }
    }

    /// Lists the processes on `devices`, with the memory that each process uses. `devices` are a
    /// whole GPU, or the MIG devices of one `instance`.
    pub(super) fn add_memory<'a>(
        &mut self,
        devices: impl Iterator<Item = Device<'a>>,
        instance: Option<&Instance>,
        report: &mut Report,
    ) {
        let mut bytes = BTreeMap::new();
        for lists in devices.map(Device::processes) {
            // Only the list of compute processes must be readable, since not every card can list
            // graphics or MPS processes.
            self.is_complete &= lists[0].is_ok();
            for list in lists {
                match list {
                    Ok(list) => bytes
                        .extend(list.iter().map(|process| (process.pid, process.usedGpuMemory))),
                    Err(code) => report.miss(code.into(), 1),
                }
            }
        }
        let mut largest: Vec<_> = bytes.into_iter().collect();
        largest.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        report.miss(Missing::OverLimit, largest.len().saturating_sub(MAX_PROCESSES) as u64);
        self.is_complete &= largest.len() <= MAX_PROCESSES;
        for (pid, bytes) in largest.into_iter().take(MAX_PROCESSES) {
            let bytes = if bytes == u64::MAX { None } else { Some(bytes as f64) };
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

    /// Adds each process's utilisation: the mean of its samples in the last `interval`. The driver
    /// samples only processes that did something, so a process with no sample was idle.
    pub(super) fn add_activity(
        &mut self,
        device: Device<'_>,
        interval: Duration,
        report: &mut Report,
    ) {
        if self.found.is_empty() {
            return;
        }
        // The driver may sample only once a second, so look back at least that far.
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
            let mut sums = [0.0; ACTIVITIES.len()];
            let mut count = 0_u32;
            for sample in samples.iter().filter(|sample| sample.pid == process.pid) {
                let percents = [sample.smUtil, sample.memUtil, sample.encUtil, sample.decUtil];
                for (sum, percent) in sums.iter_mut().zip(percents) {
                    *sum += f64::from(percent);
                }
                count += 1;
            }
            let means = sums.map(|sum| sum / f64::from(count.max(1)) / 100.0);
            process.kernel_active = Some(means[0]).filter(|&ratio| ratio <= 1.0);
            if self.is_reported {
                for (field, mean) in ACTIVITIES.into_iter().zip(means) {
                    report.add(Key::from(field).tagged("pid", process.pid), Ok(mean));
                }
            }
        }
    }
}
