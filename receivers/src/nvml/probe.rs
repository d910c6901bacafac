//! One round on one GPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use gpupipe_gpu::catalogue::Field;

use super::Nvml;
use super::figures::{self, Links};
use super::gpm::{self, Gpm};
use super::identity::{self, MigDevice};
use super::library::{Code, Device, Events, Library, Result};
use super::processes::Listing;
use crate::devices::{
    Identity, Inbox, Key, Missing, Part, Probe, Profiling, Report, Sighting, Silence, State,
};

pub(super) struct Gpu {
    library: Arc<Library>,
    index: u32,
    settings: Nvml,
    failing: Arc<AtomicBool>,
    /// Kept once it has been read in full.
    identity: Option<Arc<Identity>>,
    /// With their GPU's UUID, and the time up to which they have been read.
    events: Option<(Events, String, Instant)>,
    inbox: Inbox,
    gpm: Gpm,
    links: Links,
    silence: Silence,
}

impl Probe for Gpu {
    fn read(&mut self) -> Report {
        // First, since the XID that matters most comes with a GPU that no longer answers.
        self.drain_xids();
        let mut report = Report::default();
        let filled = self.fill(&mut report);
        report.condemned = report.missed(Missing::Lost)
            || filled.is_err_and(|code| Missing::from(code) == Missing::Lost);
        report.state = match filled {
            Err(code) => State::Down(explain(code)),
            Ok(()) if report.condemned => State::Down(explain(Code::GPU_LOST)),
            Ok(()) if report.readings.is_empty() && report.missed(Missing::Failed) => {
                State::Down(format!("every call fails. {CONTAINER}"))
            }
            Ok(()) => State::Up,
        };
        report.sees_xids = self.events.is_some();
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
        inbox: Inbox,
    ) -> Self {
        let (identity, events, gpm, links, silence) = Default::default();
        Self { library, index, settings, failing, identity, events, inbox, gpm, links, silence }
    }

    fn drain_xids(&mut self) {
        let Some((events, uuid, drained)) = &mut self.events else { return };
        for _ in 0..Inbox::ROUND {
            let asked = Instant::now();
            match events.next() {
                Ok(code @ 1..=0xffff) => {
                    self.inbox.put(uuid, Sighting::since(*drained, code as u32))
                }
                Ok(_) => {}
                Err(Code::TIMEOUT) => return *drained = asked,
                // The set is made again once the GPU answers.
                Err(_) => return self.events = None,
            }
        }
    }

    fn identify(&mut self, device: Device<'_>) -> Result<Arc<Identity>> {
        let uuid = device.uuid()?;
        if let Some(known) = self.identity.as_ref().filter(|known| known.uuid == uuid) {
            return Ok(known.clone());
        }
        if self.identity.is_some() {
            (self.events, self.gpm, self.links) = Default::default();
        }
        let (identity, complete) = identity::read(&self.library, device, self.index)?;
        let identity = Arc::new(identity);
        self.identity = complete.then(|| identity.clone());
        Ok(identity)
    }

    fn fill(&mut self, report: &mut Report) -> Result<()> {
        let library = self.library.clone();
        let device = library.device(self.index)?;
        let uuid = &report.identity.insert(self.identify(device)?).uuid;
        if self.events.is_none() {
            self.events =
                device.watch_xids().ok().map(|events| (events, uuid.clone(), Instant::now()));
        }
        figures::card(device, report);
        self.links.read(device, self.settings.interval, report);
        // With the layout unknown, there is no telling what the other figures would belong to.
        match identity::mig_devices(device) {
            Ok(migs) => self.fill_devices(device, &migs, report),
            Err(code) => report.miss(code.into(), 1),
        }
        Ok(())
    }

    fn fill_devices(&mut self, device: Device<'_>, migs: &[MigDevice<'_>], report: &mut Report) {
        let Nvml { interval, processes, ref wants_processes, .. } = self.settings;
        let mut listing =
            (processes || wants_processes.load(Relaxed)).then(|| Listing::new(processes));
        let model = report.identity.as_ref().map_or("", |identity| &identity.model);
        // Without the right to see its instances, a partitioned card has one part with no name.
        let is_hidden = migs.is_empty() && device.is_partitioned() == Ok(true);
        let hidden = is_hidden.then(|| Part { share: 1.0, ..Part::default() });
        report.parts = Some(migs.iter().map(|mig| mig.part(model)).chain(hidden).collect());
        let mut instances: Vec<&MigDevice<'_>> = Vec::new();
        for mig in migs {
            let info =
                Key::on(Field::InstanceInfo, Some(&mig.instance)).tagged("mig_uuid", &mig.uuid);
            report.add(info.tagged("compute_instance", mig.compute_instance), Ok(1.0));
            if instances.iter().all(|known| known.instance != mig.instance) {
                instances.push(mig);
            }
        }
        for MigDevice { device, instance, .. } in &instances {
            report.instances.push(instance.clone());
            figures::memory(*device, Some(instance), report);
            if let Some(listing) = &mut listing {
                let parts = migs.iter().filter(|mig| mig.instance == *instance);
                listing.add_memory(parts.map(|mig| mig.device), Some(instance), report);
            }
        }
        if instances.is_empty() {
            figures::memory(device, None, report);
            if let Some(listing) = &mut listing {
                listing.add_memory([device].into_iter(), None, report);
                listing.add_activity(device, interval, report);
            }
        }
        report.processes = listing.and_then(Listing::finish);
        let profiling = match device.has_gpm() {
            Ok(true) => self.gpm.read(device, &instances, interval, report),
            Ok(false) => Profiling::Unsupported,
            Err(code) => gpm::why_not(code),
        };
        if profiling == Profiling::Unsupported {
            figures::sampled_pcie(device, report);
        }
        report.profiling = Some(profiling);
        if self.silence.review(report) {
            self.gpm = Gpm::default();
        }
    }
}
