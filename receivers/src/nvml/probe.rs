//! Reads one NVIDIA GPU through NVML.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use gpupipe_gpu::catalogue::Field;

use super::gpm::{self, Gpm};
use super::identity::{self, MigDevice};
use super::library::{Code, Device, Events, Library, Result};
use super::processes::ProcessList;
use super::readings::{self, Links};
use super::settings::Nvml;
use crate::devices::{
    Identity, Key, Missing, Part, Probe, Profiling, Report, SilenceDetector, State, XidEvent,
    XidInbox,
};

/// A subscription to one GPU's XIDs.
struct XidWatch {
    events: Events,
    card: Arc<Identity>,
    /// The time at which the queue of events was last found empty.
    drained: Instant,
}

pub(super) struct Gpu {
    library: Arc<Library>,
    index: u32,
    settings: Nvml,
    /// Tells the session whether the last reading failed.
    failing: Arc<AtomicBool>,
    /// The GPU's identity, cached once every part of it has been read.
    identity: Option<Arc<Identity>>,
    xid_watch: Option<XidWatch>,
    inbox: XidInbox,
    gpm: Gpm,
    links: Links,
    silence: SilenceDetector,
}

impl Probe for Gpu {
    fn read(&mut self) -> Report {
        // XIDs are read first, since the most important XID comes from a GPU that no longer
        // answers.
        self.drain_xids();
        let mut report = Report::default();
        let filled = self.fill(&mut report);
        report.is_lost = report.missed(Missing::Lost)
            || filled.is_err_and(|code| Missing::from(code) == Missing::Lost);
        report.state = match filled {
            Err(code) => State::Down(explain(code)),
            Ok(()) if report.is_lost => State::Down(explain(Code::GPU_LOST)),
            Ok(()) if report.readings.is_empty() && report.missed(Missing::Failed) => {
                State::Down(format!("every call fails. {CONTAINER}"))
            }
            Ok(()) => State::Up,
        };
        report.sees_xids = self.xid_watch.is_some();
        self.failing.store(report.state != State::Up, Relaxed);
        report
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.drain_xids();
    }
}

const CONTAINER: &str =
    "If `nvidia-smi` works on the host, this container has lost its devices: restart it";

fn explain(code: Code) -> String {
    match code {
        Code::GPU_LOST | Code::RESET_REQUIRED => {
            "it has fallen off the bus or needs a reset. Look for XIDs in `dmesg`".into()
        }
        Code::NO_PERMISSION => "access is denied. Give this user access to /dev/nvidia*".into(),
        Code(code) => format!("NVML failed with error {code}. {CONTAINER}"),
    }
}

impl Gpu {
    pub(super) fn new(
        library: Arc<Library>,
        index: u32,
        settings: Nvml,
        failing: Arc<AtomicBool>,
        inbox: XidInbox,
    ) -> Self {
        Self {
            library,
            index,
            settings,
            failing,
            identity: None,
            xid_watch: None,
            inbox,
            gpm: Gpm::default(),
            links: Links::default(),
            silence: SilenceDetector::default(),
        }
    }

    fn drain_xids(&mut self) {
        let Some(watch) = &mut self.xid_watch else { return };
        for _ in 0..XidInbox::MAX_PER_READING {
            let asked = Instant::now();
            match watch.events.next() {
                Ok(code @ 1..=0xffff) => {
                    self.inbox.put(&watch.card, XidEvent::since(watch.drained, code as u32));
                }
                Ok(_) => {}
                Err(Code::TIMEOUT) => {
                    watch.drained = asked;
                    return;
                }
                Err(_) => {
                    // Drop the failed subscription to XIDs. A later reading subscribes again, once
                    // the GPU answers.
                    self.xid_watch = None;
                    return;
                }
            }
        }
    }

    fn identify(&mut self, device: Device<'_>) -> Result<Arc<Identity>> {
        let uuid = identity::uuid(device)?;
        if let Some(known) = self.identity.as_ref().filter(|known| known.uuid == uuid) {
            return Ok(known.clone());
        }
        if self.identity.is_some() {
            // A different card now has this GPU index, so forget the old card's XID subscription,
            // profiling samples and NVLink totals.
            self.xid_watch = None;
            self.gpm = Gpm::default();
            self.links = Links::default();
        }
        let (identity, complete) = identity::read(&self.library, device, self.index)?;
        let identity = Arc::new(identity);
        self.identity = if complete { Some(identity.clone()) } else { None };
        Ok(identity)
    }

    fn fill(&mut self, report: &mut Report) -> Result<()> {
        let library = self.library.clone();
        let device = library.device(self.index)?;
        let card = self.identify(device)?;
        report.identity = Some(card.clone());
        if let Some(watch) = &mut self.xid_watch {
            watch.card = card;
        } else if let Ok(events) = device.watch_xids() {
            self.xid_watch = Some(XidWatch { events, card, drained: Instant::now() });
        }
        readings::card(device, report);
        self.links.read(device, self.settings.interval, report);
        // If the MIG devices cannot be listed, memory and profiling readings are left out, since
        // they could belong either to the card or to an instance.
        match identity::mig_devices(device) {
            Ok(migs) => self.fill_devices(device, &migs, report),
            Err(code) => report.miss(code.into(), 1),
        }
        Ok(())
    }

    fn fill_devices(&mut self, device: Device<'_>, migs: &[MigDevice<'_>], report: &mut Report) {
        let Nvml { interval, processes, ref wants_processes, .. } = self.settings;
        let mut process_list = None;
        if processes || wants_processes.load(Relaxed) {
            process_list = Some(ProcessList::new(processes));
        }
        let model = report.identity.as_ref().map_or("", |identity| &identity.model);
        let mut parts: Vec<_> = migs.iter().map(|mig| mig.part(model)).collect();
        // If the card is partitioned but this process may not see its MIG instances, list a single
        // nameless partition that stands for the whole card.
        if migs.is_empty() && device.is_partitioned() == Ok(true) {
            parts.push(Part { share: 1.0, ..Part::default() });
        }
        report.parts = Some(parts);
        let mut instances: Vec<&MigDevice<'_>> = Vec::new();
        for mig in migs {
            let mut info = Key::on(Field::InstanceInfo, Some(&mig.instance));
            if !mig.uuid.is_empty() {
                info = info.tagged("mig_uuid", &mig.uuid);
            }
            report.add(info.tagged("compute_instance", mig.compute_instance), Ok(1.0));
            if instances.iter().all(|known| known.instance != mig.instance) {
                instances.push(mig);
            }
        }
        for MigDevice { device, instance, .. } in &instances {
            report.instances.push(instance.clone());
            readings::memory(*device, Some(instance), report);
            if let Some(process_list) = &mut process_list {
                let parts = migs.iter().filter(|mig| mig.instance == *instance);
                process_list.add_memory(parts.map(|mig| mig.device), Some(instance), report);
            }
        }
        if instances.is_empty() {
            readings::memory(device, None, report);
            if let Some(process_list) = &mut process_list {
                process_list.add_memory([device].into_iter(), None, report);
                process_list.add_activity(device, interval, report);
            }
        }
        report.processes = process_list.and_then(ProcessList::finish);
        let profiling = match device.has_gpm() {
            Ok(true) => self.gpm.read(device, &instances, interval, report),
            Ok(false) => Profiling::Unsupported,
            Err(code) => gpm::profiling_state(code),
        };
        if profiling == Profiling::Unsupported {
            readings::sampled_pcie(device, report);
        }
        report.profiling = Some(profiling);
        if self.silence.remove_false_zeros(report) {
            self.gpm = Gpm::default();
        }
    }
}
