//! Reads AMD GPUs from the files that the amdgpu driver keeps in sysfs. It needs no library.

mod card;
mod gpu_metrics;
mod partitions;
mod sysfs;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use card::Gpu;
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::engine::Appender;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::devices::{
    self, Driver, DriverGuard, Kind, MAX_GPUS, Session, Settings, SharedProbe, XidInbox,
};

/// The kernel's DRM class directory, which lists the graphics cards.
pub const SYSFS: &str = "/sys/class/drm";

/// `type = "amd"`
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The time between readings.
    interval: Period,
    /// How long a GPU may take to answer before it counts as down. Opening the driver, and a GPU's
    /// first reading after opening, may take four times as long.
    timeout: Period,
    /// The kernel's DRM class directory, which has a `card<n>` entry for each GPU.
    sysfs: PathBuf,
    /// The `node` label. By default `$NODE_NAME`, or else the host name.
    node: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            interval: Period::seconds(10),
            timeout: Period::seconds(5),
            sysfs: SYSFS.into(),
            node: None,
        }
    }
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        Ok(Box::new(Self { sysfs: context.resolve(&self.sysfs), ..self }))
    }
}

impl Receiver for Config {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let Self { interval: Period(interval), timeout: Period(timeout), sysfs, node } = *self;
        let driver = Amd::new(sysfs, interval);
        devices::start(
            driver,
            Settings {
                kind: Kind::Amd,
                interval,
                timeout,
                node,
                kernel_log: None,
                allocations: None,
            },
            appender,
            stop,
        )
    }

    fn reads(&self) -> Option<&'static str> {
        Some("AMD's GPUs")
    }
}

/// Each GPU's PCI address and sysfs directory, sorted by address.
type Listing = Vec<(String, PathBuf)>;

/// Lists the amdgpu cards in a DRM class directory. Connectors (`card0-DP-1`) and partitions, which
/// have no PCI address, are left out.
fn list(drm: &Path) -> std::io::Result<Listing> {
    let gpu = |entry: std::io::Result<std::fs::DirEntry>| {
        let entry = entry.ok()?;
        entry.file_name().to_str()?.strip_prefix("card")?.parse::<u32>().ok()?;
        let directory = entry.path().join("device");
        let uevent = sysfs::text(&directory.join("uevent")).ok()?;
        if sysfs::uevent_value(&uevent, "DRIVER")? != "amdgpu" {
            return None;
        }
        Some((sysfs::uevent_value(&uevent, "PCI_SLOT_NAME")?.to_owned(), directory))
    };
    let mut gpus: Listing = std::fs::read_dir(drm)?.filter_map(gpu).collect();
    gpus.sort();
    gpus.dedup_by(|a, b| a.0 == b.0);
    Ok(gpus)
}

pub(crate) struct Amd {
    sysfs: PathBuf,
    interval: Duration,
    /// The PCI address of every GPU seen so far. A GPU's index is its position here, so a GPU keeps
    /// its index when an earlier GPU vanishes.
    addresses: Vec<String>,
}

impl Amd {
    pub(crate) fn new(sysfs: PathBuf, interval: Duration) -> Self {
        Self { sysfs, interval, addresses: Vec::new() }
    }
}

impl Driver for Amd {
    fn open(&mut self, guard: &DriverGuard, _: &XidInbox) -> Result<Box<dyn Session>, String> {
        let advice = "Load the amdgpu driver, or set `sysfs` to the DRM class directory. With no \
                      GPU, try `gpupipe demo`";
        let place = self.sysfs.display();
        let listing = list(&self.sysfs)
            .map_err(|error| format!("cannot read {place} ({error}). {advice}"))?;
        tracing::debug!(sysfs = %place, cards = listing.len(), "listed the amdgpu cards");
        if listing.is_empty() {
            return Err(format!("there is no AMD GPU in {place}. {advice}"));
        }
        for (address, _) in &listing {
            if !self.addresses.contains(address) && self.addresses.len() < MAX_GPUS {
                self.addresses.push(address.clone());
            }
        }
        let mut probes: Vec<SharedProbe> = Vec::new();
        for (index, address) in (0..).zip(&self.addresses) {
            let listed = listing.iter().find(|(known, _)| known == address);
            let directory = listed.map(|(_, directory)| directory.clone());
            let gpu = Gpu::new(index, address, directory, self.interval, guard.clone());
            probes.push(Arc::new(Mutex::new(gpu)));
        }
        Ok(Box::new(AmdSession { sysfs: self.sysfs.clone(), listing, probes }))
    }
}

struct AmdSession {
    sysfs: PathBuf,
    listing: Listing,
    probes: Vec<SharedProbe>,
}

impl Session for AmdSession {
    fn probes(&self) -> &[SharedProbe] {
        &self.probes
    }

    fn is_broken(&mut self) -> bool {
        list(&self.sysfs).ok().as_ref() != Some(&self.listing)
    }
}
