//! Connects to a DCGM host engine, and decides when to reconnect.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::abi::MAX_FIELDS_IN_GROUP;
use super::connection::{Connection, Dcgm, History};
use super::library::{Code, Engine, FieldGroup, Library};
use super::probe::Gpu;
use super::xids;
use crate::devices::{Driver, DriverGuard, Session, SharedProbe, XidInbox, loader_message};

const LIBRARIES: [&str; 2] = ["libdcgm.so.4", "libdcgm.so.3"];
/// The receiver reconnects after this many checks in which DCGM gave only old or blank values. The
/// wait doubles with each reconnection, since starting an embedded engine beside a faulty GPU can
/// hang.
const MAX_STALLED_CHECKS: u32 = 3;
const MAX_DOUBLINGS: u32 = 5;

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

/// Counts the GPUs of the host engine at `host`. The outer error means that the library does not
/// load, and the inner error that no engine answers.
pub(crate) fn find(
    library: Option<&Path>,
    host: &str,
    timeout: Duration,
) -> Result<Result<usize, String>, String> {
    let engine = load(library)?.connect(host, timeout, &DriverGuard::default());
    Ok(engine
        .and_then(|engine| engine.gpus())
        .map(|gpus| gpus.len())
        .map_err(|code| explain(code, host)))
}

impl Driver for Dcgm {
    fn open(&mut self, guard: &DriverGuard, inbox: &XidInbox) -> Result<Box<dyn Session>, String> {
        // Refuse to start an embedded host engine while a stuck call keeps the old session open. A
        // process can have only one embedded engine, so closing the old session later would stop
        // the new session's engine too.
        if self.host.is_empty() && Arc::strong_count(guard) > 1 {
            return Err("a call into DCGM has not returned. Look for XIDs in `dmesg`".into());
        }
        let explain = |code| explain(code, &self.host);
        let library = load(self.library.as_deref())?;
        tracing::debug!(library = ?self.library, "loaded DCGM");
        let engine = library.connect(&self.host, self.timeout, guard).map_err(explain)?;
        tracing::debug!(embedded = self.host.is_empty(), "connected to DCGM's host engine");
        let gpus = engine.gpus().map_err(explain)?;
        if gpus.is_empty() {
            return Err("DCGM lists no GPU. Check that `nvidia-smi` works".into());
        }
        let connection = Arc::new(Connection {
            settings: self.clone(),
            basic: self.field_groups(&engine).map_err(explain)?,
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
        Ok(Box::new(DcgmSession { connection, gpus, probes, stalled_checks: 0 }))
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
            // An old host engine refuses a whole group of fields if it does not know one of them.
            // Find the unknown fields, and try again without them.
            Err(code) if is_unknown(code) => {
                let (unknown, known): (Vec<u16>, _) =
                    ids.iter().partition(|&&id| engine.field_group(&[id]).is_err_and(is_unknown));
                tracing::info!("this DCGM is too old for the fields {unknown:?}");
                groups(&known)
            }
            groups => groups,
        }
    }
}

struct DcgmSession {
    connection: Arc<Connection>,
    gpus: Vec<u32>,
    probes: Vec<SharedProbe>,
    stalled_checks: u32,
}

impl Session for DcgmSession {
    fn probes(&self) -> &[SharedProbe] {
        &self.probes
    }

    fn is_broken(&mut self) -> bool {
        let Connection { settings, engine, broken, listed, .. } = &*self.connection;
        let History { stalled, reconnections, .. } = &*settings.history;
        if stalled.load(Relaxed) {
            self.stalled_checks += 1;
        } else {
            self.stalled_checks = 0;
            reconnections.store(0, Relaxed);
        }
        if self.stalled_checks
            > MAX_STALLED_CHECKS << reconnections.load(Relaxed).min(MAX_DOUBLINGS)
        {
            reconnections.fetch_add(1, Relaxed);
            return true;
        }
        // Only a new GPU needs a new session. A GPU that DCGM no longer lists keeps its probe,
        // which reports the GPU as lost.
        let Ok(gpus) = engine.gpus() else { return true };
        let has_grown = gpus.iter().any(|id| !self.gpus.contains(id));
        *listed.lock() = gpus;
        has_grown || broken.load(Relaxed)
    }

    fn problem(&self) -> Option<String> {
        let cause = "DCGM's values are old or blank: it has stopped sampling, as it does after XID \
                     119, or its clock is behind this machine's. Look for XIDs in `dmesg`, and \
                     restart nv-hostengine if it is a separate one";
        self.connection.settings.history.stalled.load(Relaxed).then(|| cause.into())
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
