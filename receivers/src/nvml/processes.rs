//! Each process's memory and utilisation.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use gpupipe_gpu::catalogue::Field;

use super::library::{Code, Device};
use crate::devices::{Instance, Key, Missing, Report};

/// For each GPU or MIG instance. Those with the most memory are kept.
const MAX_PROCESSES: usize = 256;

/// `devices` are a whole GPU, or the MIG devices of one `instance`. Returns the process ids.
pub(super) fn memory<'a>(
    devices: impl Iterator<Item = Device<'a>>,
    instance: Option<&Instance>,
    report: &mut Report,
) -> Vec<u32> {
    let mut bytes = BTreeMap::new();
    for list in devices.flat_map(Device::processes) {
        let list = list.map_err(|code| report.miss(code.into(), 1)).unwrap_or_default();
        bytes.extend(list.iter().map(|process| (process.pid, process.usedGpuMemory)));
    }
    let mut largest: Vec<_> = bytes.into_iter().collect();
    largest.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
    report.miss(Missing::OverLimit, largest.len().saturating_sub(MAX_PROCESSES) as u64);
    largest.truncate(MAX_PROCESSES);
    for &(pid, bytes) in &largest {
        let bytes = if bytes == u64::MAX { Err(Missing::Unsupported) } else { Ok(bytes as f64) };
        report.add(Key::on(Field::ProcessMemory, instance).tagged("pid", pid), bytes);
    }
    largest.into_iter().map(|(pid, _)| pid).collect()
}

/// The mean of each process's samples in the last `interval`. The driver samples only processes that
/// did something, so one with no sample was idle.
pub(super) fn utilization(
    device: Device<'_>,
    pids: &[u32],
    interval: Duration,
    report: &mut Report,
) {
    const FIELDS: [Field; 4] = [
        Field::ProcessKernelActive,
        Field::ProcessMemoryActive,
        Field::ProcessEncoderActive,
        Field::ProcessDecoderActive,
    ];
    if pids.is_empty() {
        return;
    }
    // The driver's own period is up to a second.
    let span = interval.max(Duration::from_secs(1));
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(span);
    let samples = match device.process_samples(since.as_micros() as u64) {
        Ok(samples) => samples,
        Err(Code::NOT_FOUND) => Vec::new(),
        Err(code) => return report.miss(code.into(), (FIELDS.len() * pids.len()) as u64),
    };
    for &pid in pids {
        let own = samples.iter().filter(|sample| sample.pid == pid);
        let own: Vec<_> = own.map(|s| [s.smUtil, s.memUtil, s.encUtil, s.decUtil]).collect();
        for (nth, field) in FIELDS.into_iter().enumerate() {
            let sum = own.iter().fold(0.0, |sum, percents| sum + f64::from(percents[nth]));
            let mean = sum / own.len().max(1) as f64;
            report.add(Key::from(field).tagged("pid", pid), Ok(mean / 100.0));
        }
    }
}
