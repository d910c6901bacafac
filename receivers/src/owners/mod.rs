//! What `kubelet`, `hpc_jobs` and `nvml`'s `owner` share: from a source's word on who holds what,
//! to `gpu_allocation_ratio`.
//!
//! Invariants:
//! - A card's shares add up to 1 at most, so sources that feed the same pipelines report to one
//!   [`Register`].
//! - An allocation's marker bears its successor's first timestamp.
//! - A device is free only if every source says so. Otherwise it has a holder, or a series that
//!   says that its owner is unknown.

mod id;
mod register;
mod resolve;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpupipe_gpu::holder::Sharing;
use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::{StartError, Stop, Task};
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Gauge;
pub(crate) use id::{CardId, DeviceId, Form, PartId};
use parking_lot::Mutex;
use register::{Knowledge, Register};

use crate::devices::{Hardware, Instance, Out};
use crate::schedule::Schedule;

/// What these receivers read.
pub(crate) const OWNERS: &str = "who holds the GPUs";

/// The defaults of every source.
pub(crate) const INTERVAL: Duration = Duration::from_secs(10);
pub(crate) const HOLD: Duration = Duration::from_secs(30);

/// Of one source. A node with more has a broken one.
pub(crate) const MAX_CLAIMS: usize = 4096;

/// Its labels.
pub(crate) type Holder = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unresolved {
    UnknownForm,
    NotFound,
    Ambiguous,
    NeedsApiServer,
}

impl Unresolved {
    /// The value of the `reason` label, and what to do.
    fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::UnknownForm => ("unknown_form", "this is no form of id that gpupipe knows"),
            Self::NotFound => (
                "not_found",
                "no GPU receiver lists it. If it is a MIG instance, that takes `nvml` with the right to see them",
            ),
            Self::Ambiguous => ("ambiguous", "it fits several devices"),
            Self::NeedsApiServer => (
                "needs_api_server",
                "only the API server can tell which GPU that is, and it has not",
            ),
        }
    }
}

/// That a holder has a device.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Claim {
    pub holder: Holder,
    /// As the source wrote it.
    pub id: String,
    pub device: Result<DeviceId, Unresolved>,
    /// Others may be given the device too.
    pub is_shared: bool,
    /// False if it may as well be a network card, and so is no loss if it fits no GPU.
    pub is_gpu: bool,
    /// What is to blame if it stays unresolved, in place of the nearest cause.
    pub lack: Option<Unresolved>,
}

impl Claim {
    pub(crate) fn new(holder: Holder, id: &str, device: Result<DeviceId, Unresolved>) -> Self {
        Self { holder, id: id.into(), device, is_shared: false, is_gpu: true, lack: None }
    }
}

/// What a holder's own processes have of a device that it shares.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Usage {
    pub uuid: String,
    pub instance: Option<Instance>,
    pub holder: Holder,
    pub bytes: Option<f64>,
    pub kernel_active: Option<f64>,
}

/// All that a source knows at one time.
#[derive(Clone, Debug)]
pub(crate) struct Statement {
    pub claims: Vec<Claim>,
    /// How a device with several holders is shared, which no id tells.
    pub shared_by: Sharing,
    pub usages: Vec<Usage>,
}

impl From<Vec<Claim>> for Statement {
    fn from(claims: Vec<Claim>) -> Self {
        Self { claims, shared_by: Sharing::TimeSliced, usages: Vec::new() }
    }
}

pub(crate) enum Answer {
    Said(Statement),
    /// It answered, but is not to be believed just yet.
    Unsure,
    /// With what is wrong and what to do.
    Failed(String),
}

/// Something to ask who holds the GPUs.
pub(crate) trait Source: Send + 'static {
    /// It must return within seconds.
    fn ask(&mut self, hardware: &Hardware) -> impl Future<Output = Answer> + Send;
}

pub(crate) struct Settings {
    pub interval: Duration,
    /// How long the last statement stands while the source fails.
    pub hold: Duration,
    /// For series that name no known card.
    pub node: String,
    /// Whether it has a `gpu_source_up` of its own.
    pub reports_health: bool,
    /// Whether its holders go when the process does.
    pub ends_at_exit: bool,
}

/// The register of each set of pipelines.
#[derive(Default)]
struct Registers(Mutex<BTreeMap<Vec<usize>, Arc<Mutex<Register>>>>);

pub(crate) fn start(
    source: impl Source,
    settings: Settings,
    appender: Appender,
    stop: Stop,
) -> Result<Task, StartError> {
    let (hardware, registers) =
        (appender.shared().get::<Hardware>(), appender.shared().get::<Registers>());
    let register = registers.0.lock().entry(appender.pipelines().to_vec()).or_default().clone();
    let number = register.lock().join(appender.meter(), &settings);
    if number == 0 {
        let own = register.clone();
        hardware
            .listen(&appender, Arc::new(move |hardware, out| own.lock().emit(None, hardware, out)));
        appender.keep(register.clone())?;
    }
    let up = appender.meter().gauge(
        "gpupipe_owners_up",
        "1 if the kubelet answers, or the job files can be read.",
        &[],
    );
    let mut follower =
        Follower { settings, appender, hardware, register, number, up, failure: None };
    Ok(Box::pin(async move {
        stop.run_until_cancelled(follower.follow(source, stop.clone())).await;
        if follower.settings.ends_at_exit {
            follower.tell(Knowledge::Fresh(Vec::new().into())).await;
        }
    }))
}

/// Asks one source at every beat.
struct Follower {
    settings: Settings,
    appender: Appender,
    hardware: Arc<Hardware>,
    register: Arc<Mutex<Register>>,
    number: usize,
    up: Gauge,
    /// Only a change is logged.
    failure: Option<String>,
}

impl Follower {
    async fn follow(&mut self, mut source: impl Source, stop: Stop) {
        let mut schedule = Schedule::new(self.settings.interval, Duration::ZERO, stop);
        let mut last_said: Option<Instant> = None;
        while schedule.next().await.is_some() {
            let knowledge = match source.ask(&self.hardware).await {
                Answer::Said(statement) => {
                    self.note(None);
                    last_said = Some(Instant::now());
                    Knowledge::Fresh(statement)
                }
                Answer::Unsure if self.failure.is_none() && last_said.is_none() => continue,
                Answer::Unsure if self.failure.is_none() => Knowledge::Same,
                unanswered => {
                    if let Answer::Failed(cause) = unanswered {
                        self.note(Some(cause));
                    }
                    let stands = last_said.is_some_and(|then| then.elapsed() < self.settings.hold);
                    if stands { Knowledge::Same } else { Knowledge::None }
                }
            };
            self.tell(knowledge).await;
        }
    }

    async fn tell(&self, knowledge: Knowledge) {
        let fill = |batch: &mut _, store: &mut _| {
            let mut register = self.register.lock();
            register.learn(self.number, knowledge, self.failure.is_none());
            let out = &mut Out { batch, store, time: Timestamp::now() };
            register.emit(Some(self.number), &self.hardware, out);
        };
        self.appender.submit_own(fill).await;
    }

    fn note(&mut self, failure: Option<String>) {
        let name = self.appender.meter().name();
        match (&self.failure, &failure) {
            (None, Some(cause)) => {
                tracing::warn!("receiver `{name}`: {cause}. It will keep trying")
            }
            (Some(_), None) => tracing::info!("receiver `{name}`: owners are known again"),
            _ => {}
        }
        self.up.set(failure.is_none().into());
        self.failure = failure;
    }
}

/// A sidecar's own word: its pod has every GPU that it can see.
pub(crate) struct Fixed(pub Holder);

impl Source for Fixed {
    async fn ask(&mut self, _: &Hardware) -> Answer {
        let claim = Claim::new(self.0.clone(), "all", Ok(DeviceId::whole(CardId::Every)));
        Answer::Said(vec![Claim { is_gpu: false, ..claim }].into())
    }
}

/// The task of a receiver that its config turns off.
pub(crate) fn disabled(stop: Stop) -> Task {
    Box::pin(stop.cancelled_owned())
}
