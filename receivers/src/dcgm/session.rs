//! The connection to a host engine, and knowing when to make it again.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::abi::MAX_FIELDS_IN_GROUP;
use super::library::{Code, Engine, FieldGroup, Library};
use super::probe::Gpu;
use super::selection::Selection;
use super::xids::{self, Cursor};
use crate::devices::{Driver, Hold, Inbox, Session, SharedProbe, loader_message};

const LIBRARIES: [&str; 2] = ["libdcgm.so.4", "libdcgm.so.3"];
/// After this many rounds with nothing but old or blank values, the connection is made again. The
/// wait doubles each time, since starting an embedded engine beside a sick GPU can hang.
const PATIENCE: u32 = 3;
const MAX_DOUBLINGS: u32 = 5;

#[derive(Clone)]
pub(super) struct Dcgm {
    pub name: String,
    pub library: Option<PathBuf>,
    pub host: String,
    pub interval: Duration,
    pub timeout: Duration,
    pub selection: Arc<Selection>,
    pub past: Arc<Past>,
}

/// What outlives a connection.
#[derive(Default)]
pub(super) struct Past {
    /// The engine gives only old or blank values. A new connection proves nothing.
    pub stalled: AtomicBool,
    reconnections: AtomicU32,
    /// By GPU id.
    pub xids: Mutex<HashMap<u32, Cursor>>,
}

/// What a session's probes share.
pub(super) struct Connection {
    pub settings: Dcgm,
    pub engine: Arc<Engine>,
    /// The fields that need no profiling. They are apart from those that do, which can fail.
    pub plain: Vec<Arc<FieldGroup>>,
    pub xids: Arc<FieldGroup>,
    pub paused: AtomicBool,
    pub broken: AtomicBool,
    pub inbox: Inbox,
    /// The GPUs that the engine lists now. DCGM 4 leaves out one that is lost.
    pub listed: Mutex<Vec<u32>>,
    /// The newest timestamp of any GPU.
    pub newest: AtomicI64,
}

impl Connection {
    /// A little under the interval, so that each round finds a new sample.
    pub(super) fn period(&self) -> Duration {
        self.settings.interval.mul_f64(0.9)
    }

    /// How long DCGM keeps samples: long enough that XIDs outlast a slow round.
    pub(super) fn keep(&self) -> Duration {
        4 * (self.settings.interval + self.settings.timeout)
    }

    pub(super) fn is_paused(&self) -> bool {
        self.paused.load(Relaxed)
    }
}

fn load(library: Option<&Path>) -> Result<Library, String> {
    let loaded = match library {
        Some(path) => Library::load(path),
        None => Library::load(LIBRARIES[0].as_ref())
            .or_else(|first| Library::load(LIBRARIES[1].as_ref()).map_err(|_| first)),
    };
    loaded.map_err(|error| {
        format!(
            "cannot load {} ({}). Install NVIDIA's datacenter-gpu-manager package, or set `library`. \
             From Hopper on, the nvml receiver has the profiling figures without it",
            library.map_or(LIBRARIES.join(" or "), |path| path.display().to_string()),
            loader_message(&error)
        )
    })
}

fn explain(code: Code, host: &str) -> String {
    match code {
        Code::NOT_SUPPORTED => {
            "the library is not DCGM 3 or 4. Set `library` to libdcgm.so.4".into()
        }
        Code::NO_NVML => "DCGM finds no NVIDIA driver. Check that `nvidia-smi` works".into(),
        Code::NEEDS_ROOT | Code::NO_PERMISSION => {
            "DCGM denies access. Run as root, or set `host` to an nv-hostengine that does".into()
        }
        Code::WRONG_VERSION => {
            format!(
                "nv-hostengine at {host} is of another version than libdcgm. Make them the same"
            )
        }
        Code::DISCONNECTED if !host.is_empty() => format!(
            "cannot reach nv-hostengine at {host}. Start it (`systemctl start nvidia-dcgm`), or \
             leave `host` out to embed one"
        ),
        Code(code) => {
            format!("DCGM failed with error {code}. Check that `dcgmi discovery -l` works")
        }
    }
}

/// The outer error is a library that does not load; the inner one, no engine at `host`.
pub(crate) fn find(
    library: Option<&Path>,
    host: &str,
    timeout: Duration,
) -> Result<Result<usize, String>, String> {
    let engine = load(library)?.connect(host, timeout, &Hold::default());
    Ok(engine
        .and_then(|engine| engine.gpus())
        .map(|gpus| gpus.len())
        .map_err(|code| explain(code, host)))
}

impl Driver for Dcgm {
    fn open(&mut self, hold: &Hold, inbox: &Inbox) -> Result<Box<dyn Session>, String> {
        // A process has one embedded engine, and the old one's end would stop the new.
        if self.host.is_empty() && Arc::strong_count(hold) > 1 {
            return Err("a call into DCGM has not returned. Look for XIDs in `dmesg`".into());
        }
        let explain = |code| explain(code, &self.host);
        let library = load(self.library.as_deref())?;
        let engine = library.connect(&self.host, self.timeout, hold).map_err(explain)?;
        let gpus = engine.gpus().map_err(explain)?;
        if gpus.is_empty() {
            return Err("DCGM lists no GPU. Check that `nvidia-smi` works".into());
        }
        let connection = Arc::new(Connection {
            settings: self.clone(),
            plain: self.field_groups(&engine).map_err(explain)?,
            xids: Arc::new(engine.field_group(&[xids::FIELD]).map_err(explain)?),
            engine,
            paused: AtomicBool::default(),
            broken: AtomicBool::default(),
            inbox: inbox.clone(),
            listed: Mutex::new(gpus.clone()),
            newest: AtomicI64::default(),
        });
        let probe =
            |&id: &u32| -> SharedProbe { Arc::new(Mutex::new(Gpu::new(connection.clone(), id))) };
        let probes = gpus.iter().map(probe).collect();
        Ok(Box::new(Connected { connection, gpus, probes, stalled_rounds: 0 }))
    }
}

impl Dcgm {
    fn field_groups(&self, engine: &Arc<Engine>) -> Result<Vec<Arc<FieldGroup>>, Code> {
        let groups = |ids: &[u16]| {
            ids.chunks(MAX_FIELDS_IN_GROUP)
                .map(|ids| engine.field_group(ids).map(Arc::new))
                .collect()
        };
        let is_unknown = |code| [Code::BAD_PARAMETER, Code::UNKNOWN_FIELD].contains(&code);
        let ids = self.selection.ids(false);
        match groups(&ids) {
            // An engine refuses a whole group for one field that is newer than it is.
            Err(code) if is_unknown(code) => {
                let (unknown, known): (Vec<u16>, _) =
                    ids.iter().partition(|&&id| engine.field_group(&[id]).is_err_and(is_unknown));
                tracing::info!(
                    "receiver `{}`: this DCGM is too old for the fields {unknown:?}",
                    self.name
                );
                groups(&known)
            }
            groups => groups,
        }
    }
}

struct Connected {
    connection: Arc<Connection>,
    gpus: Vec<u32>,
    probes: Vec<SharedProbe>,
    stalled_rounds: u32,
}

impl Session for Connected {
    fn probes(&self) -> &[SharedProbe] {
        &self.probes
    }

    fn is_broken(&mut self) -> bool {
        let Connection { settings, engine, broken, listed, .. } = &*self.connection;
        let Past { stalled, reconnections, .. } = &*settings.past;
        if stalled.load(Relaxed) {
            self.stalled_rounds += 1;
        } else {
            self.stalled_rounds = 0;
            reconnections.store(0, Relaxed);
        }
        if self.stalled_rounds > PATIENCE << reconnections.load(Relaxed).min(MAX_DOUBLINGS) {
            reconnections.fetch_add(1, Relaxed);
            return true;
        }
        // A GPU that leaves the list keeps its probe, which reports it as lost.
        let Ok(gpus) = engine.gpus() else { return true };
        let has_grown = gpus.iter().any(|id| !self.gpus.contains(id));
        *listed.lock() = gpus;
        has_grown || broken.load(Relaxed)
    }

    fn trouble(&self) -> Option<String> {
        let cause = "DCGM's values are old or blank: it has stopped sampling, as it does after XID \
                     119, or its clock is behind this machine's. Look for XIDs in `dmesg`, and \
                     restart nv-hostengine if it is a separate one";
        self.connection.settings.past.stalled.load(Relaxed).then(|| cause.into())
    }

    fn set_paused(&mut self, paused: bool) -> Result<bool, String> {
        let needed = match self.connection.engine.set_paused(paused) {
            Ok(()) => true,
            Err(Code::NOT_SUPPORTED | Code::NO_MODULE | Code::NO_PROFILING) => false,
            Err(Code::IN_USE | Code::PROFILING_LIBRARY) if !paused => {
                return Err("another profiler still has the counters; it will keep trying".into());
            }
            Err(code) => return Err(explain(code, &self.connection.settings.host)),
        };
        self.connection.paused.store(paused && needed, Relaxed);
        Ok(needed)
    }
}
