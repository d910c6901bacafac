//! Loading NVML, and knowing when to load it again.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::library::{Code, Library, OpenError};
use super::probe::Gpu;
use crate::devices::{Driver, Hold, Inbox, MAX_GPUS, Session, SharedProbe, loader_message};

/// After this many rounds with every GPU failing, the handles are taken to be from a driver that has
/// gone. While one GPU works NVML is left alone, since starting it beside a sick one can hang.
const PATIENCE: u32 = 3;

#[derive(Clone)]
pub(crate) struct Nvml {
    pub library: PathBuf,
    pub interval: Duration,
    /// Whether each process gets series of its own.
    pub processes: bool,
    /// Whether they are listed all the same, for another receiver.
    pub wants_processes: Arc<AtomicBool>,
}

impl Driver for Nvml {
    fn open(&mut self, hold: &Hold, inbox: &Inbox) -> Result<Box<dyn Session>, String> {
        let library = Library::open(&self.library, hold).map_err(|error| self.explain(error))?;
        let count = library.count().map_err(|code| self.explain(OpenError::Init(code)))?;
        if count == 0 {
            return Err("the NVIDIA driver lists no GPU. In a container, ask for the devices \
                        (NVIDIA_VISIBLE_DEVICES=all); with no GPU, try `gpupipe demo`"
                .into());
        }
        let failing: Vec<Arc<AtomicBool>> =
            (0..count).take(MAX_GPUS).map(|_| Arc::default()).collect();
        let probe = |(index, failing): (u32, &Arc<AtomicBool>)| -> SharedProbe {
            Arc::new(Mutex::new(Gpu::new(
                library.clone(),
                index,
                self.clone(),
                failing.clone(),
                inbox.clone(),
            )))
        };
        let probes = (0..).zip(&failing).map(probe).collect();
        Ok(Box::new(Loaded { library, count, probes, failing, failed_rounds: 0 }))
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

struct Loaded {
    library: Arc<Library>,
    count: u32,
    probes: Vec<SharedProbe>,
    /// Whether each probe's last round failed.
    failing: Vec<Arc<AtomicBool>>,
    failed_rounds: u32,
}

impl Session for Loaded {
    fn probes(&self) -> &[SharedProbe] {
        &self.probes
    }

    fn is_broken(&mut self) -> bool {
        let all_fail = self.failing.iter().all(|failing| failing.load(Relaxed));
        self.failed_rounds = if all_fail { self.failed_rounds + 1 } else { 0 };
        self.failed_rounds >= PATIENCE || self.library.count() != Ok(self.count)
    }
}
