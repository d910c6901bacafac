//! Loads NVML, and decides when NVML must be loaded again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::library::{Code, Library, OpenError};
use super::probe::Gpu;
use super::settings::Nvml;
use crate::devices::{
    Driver, DriverGuard, MAX_GPUS, Session, SharedProbe, XidInbox, loader_message,
};

/// NVML is loaded again after this many checks in a row in which every GPU failed, since the
/// handles are then probably from a driver that was unloaded. While any GPU works NVML is left
/// alone, since initialising NVML beside a faulty GPU can hang.
const MAX_FAILED_CHECKS: u32 = 3;

impl Driver for Nvml {
    fn open(&mut self, guard: &DriverGuard, inbox: &XidInbox) -> Result<Box<dyn Session>, String> {
        let library = Library::open(&self.library, guard).map_err(|error| self.explain(error))?;
        tracing::debug!(library = %self.library.display(), "loaded NVML");
        let count = library.count().map_err(|code| self.explain(OpenError::Init(code)))?;
        if count == 0 {
            return Err("the NVIDIA driver lists no GPU. In a container, ask for the devices \
                        (NVIDIA_VISIBLE_DEVICES=all); with no GPU, try `gpupipe demo`"
                .into());
        }
        let mut failing = Vec::new();
        let mut probes: Vec<SharedProbe> = Vec::new();
        for index in (0..count).take(MAX_GPUS) {
            let is_failing = Arc::<AtomicBool>::default();
            failing.push(is_failing.clone());
            let gpu = Gpu::new(library.clone(), index, self.clone(), is_failing, inbox.clone());
            probes.push(Arc::new(Mutex::new(gpu)));
        }
        Ok(Box::new(NvmlSession { library, count, probes, failing, failed_checks: 0 }))
    }
}

impl Nvml {
    fn explain(&self, error: OpenError) -> String {
        let library = self.library.display();
        match error {
            OpenError::Load(cause) => format!(
                "cannot load {library} ({}). Install the NVIDIA driver, or set `library` to its \
                 libnvidia-ml.so.1; in a container, use the NVIDIA runtime with the `utility` \
                 capability. With no GPU, try `gpupipe demo`",
                loader_message(&cause)
            ),
            OpenError::Init(Code::FUNCTION_NOT_FOUND) => {
                format!(
                    "{library} is not NVML. Set `library` to the NVIDIA driver's libnvidia-ml.so.1"
                )
            }
            OpenError::Init(Code::DRIVER_NOT_LOADED) => {
                "the NVIDIA driver is not loaded. Load it with `modprobe nvidia` and check \
                 `nvidia-smi`. With no GPU, try `gpupipe demo`"
                    .into()
            }
            OpenError::Init(Code::VERSION_MISMATCH) => {
                "the NVIDIA library and kernel module are of different versions. Reboot, or \
                 reload the module"
                    .into()
            }
            OpenError::Init(Code::NO_PERMISSION) => {
                "the NVIDIA driver denies access. Give this user read and write access to \
                 /dev/nvidia*"
                    .into()
            }
            OpenError::Init(Code(code)) => {
                format!("NVML failed with error {code}. Check that `nvidia-smi` works")
            }
        }
    }
}

struct NvmlSession {
    library: Arc<Library>,
    count: u32,
    probes: Vec<SharedProbe>,
    /// Whether each probe's last reading failed.
    failing: Vec<Arc<AtomicBool>>,
    failed_checks: u32,
}

impl Session for NvmlSession {
    fn probes(&self) -> &[SharedProbe] {
        &self.probes
    }

    fn is_broken(&mut self) -> bool {
        let all_fail = self.failing.iter().all(|failing| failing.load(Relaxed));
        self.failed_checks = if all_fail { self.failed_checks + 1 } else { 0 };
        self.failed_checks >= MAX_FAILED_CHECKS || self.library.count() != Ok(self.count)
    }
}
