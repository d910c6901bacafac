//! Asks the kubelet which pods hold the GPUs, and the API server for what the kubelet leaves out.

mod api_server;
mod claims;
mod doubt;
mod dra;
mod mirror;
mod pod_resources;
mod processes;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use api_server::ApiServer;
use claims::{Holdings, Remembered};
use doubt::{Doubt, Verdict};
use gpupipe_gpu::holder::Sharing;
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Flag, Period};
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Gauge;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::cluster;
use crate::devices::{Hardware, node_name};
use crate::owners::{self, Answer, Claim, MAX_CLAIMS, Settings, Source, Statement, Usage};

/// Where the kubelet listens unless its root was moved.
pub const SOCKET: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum SharedBy {
    TimeSliced,
    Mps,
}

/// `type = "kubelet"`
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// False turns the receiver off, so that a variable can.
    enabled: Flag,
    /// The time between two lists of pods. A pod that lives for less can be missed.
    interval: Period,
    /// The pod-resources socket. Its root is `/var/lib/k0s/kubelet` on k0s, and
    /// `/var/snap/microk8s/common/var/lib/kubelet` on MicroK8s.
    socket: PathBuf,
    /// How long the last list stands while the kubelet gives none.
    hold: Period<true>,
    /// The node's name in Kubernetes. By default `$NODE_NAME`, or else the host name.
    node: Option<String>,
    /// Labels to add to allocations, and the pod label that each is taken from. In a list, each
    /// keeps its name, with `_` for other signs. One of them can be the tenant.
    #[serde(deserialize_with = "cluster::pod_labels")]
    #[schemars(with = "cluster::PodLabels")]
    pod_labels: BTreeMap<String, String>,
    /// How GPUs are shared, which device ids do not tell. By default as the node's labels say, or
    /// else by time-slicing.
    shared_by: Option<SharedBy>,
    /// `false` never asks the API server. Otherwise each kind is watched, for this node only, from when it is
    /// first needed.
    api_server: Flag,
    /// How to reach the API server. By default `$KUBECONFIG`, else the pod's service account.
    /// `~/.kube/config` is never read.
    kubeconfig: PathBuf,
    /// The host's `/proc`.
    proc: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        let (node, pod_labels, shared_by, kubeconfig) = Default::default();
        Self {
            enabled: Flag(true),
            interval: Period(owners::INTERVAL),
            socket: SOCKET.into(),
            hold: Period(owners::HOLD),
            node,
            pod_labels,
            shared_by,
            api_server: Flag(true),
            kubeconfig,
            proc: "/proc".into(),
        }
    }
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        cluster::check_pod_labels(&self.pod_labels, &[])?;
        if !self.api_server.0 && !self.pod_labels.is_empty() {
            let cause = "pod labels come from the API server, and `api_server` is false";
            return Err(ConfigError::new("pod_labels", cause, "remove one of the two"));
        }
        Ok(Box::new(Self {
            socket: context.resolve_unless_empty(&self.socket).unwrap_or(SOCKET.into()),
            kubeconfig: context.resolve_unless_empty(&self.kubeconfig).unwrap_or_default(),
            proc: context.resolve(&self.proc),
            ..self
        }))
    }
}

impl Receiver for Config {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        if !self.enabled.0 {
            return Ok(owners::disabled(stop));
        }
        let (node, meter) = (node_name(self.node.clone()), appender.meter());
        let access = self.api_server.0.then_some(self.kubeconfig);
        let help = "Processes on GPUs whose pod could not be found, while some GPU is shared.";
        let kubelet = Kubelet {
            socket: self.socket,
            proc: self.proc,
            shared_by: self.shared_by.map(|given| match given {
                SharedBy::TimeSliced => Sharing::TimeSliced,
                SharedBy::Mps => Sharing::Mps,
            }),
            // A kubelet registers its host's name in lower case.
            api_server: ApiServer::new(access, node.to_lowercase(), self.pod_labels, meter.clone()),
            doubt: Doubt::new(std::env::var("POD_NAME").ok()),
            remembered: Remembered::new(),
            unplaced: meter.gauge("gpupipe_processes_unplaced", help, &[]),
        };
        let settings = Settings {
            interval: self.interval.0,
            hold: self.hold.0,
            node,
            reports_health: true,
            ends_at_exit: false,
        };
        owners::start(kubelet, settings, appender, stop)
    }

    fn reads(&self) -> Option<&'static str> {
        Some(owners::OWNERS)
    }
}

/// How many pods the kubelet lists, and how many of them have GPUs.
pub(crate) async fn count_pods(socket: &Path) -> Result<(usize, usize), String> {
    let pods = pod_resources::list(socket, TIMEOUT).await?;
    let claims = Holdings::of(&pods).claims(None, None, &mut Remembered::new());
    let gpus = claims.iter().filter(|claim| claim.is_gpu);
    let holders: BTreeSet<_> =
        gpus.map(|c| (c.holder.get("namespace"), c.holder.get("pod"))).collect();
    Ok((pods.len(), holders.len()))
}

struct Kubelet {
    socket: PathBuf,
    proc: PathBuf,
    shared_by: Option<Sharing>,
    api_server: ApiServer,
    doubt: Doubt,
    remembered: Remembered,
    unplaced: Gauge,
}

impl Source for Kubelet {
    async fn ask(&mut self, hardware: &Hardware) -> Answer {
        let pods = match pod_resources::list(&self.socket, TIMEOUT).await {
            Ok(pods) => pods,
            Err(cause) => {
                self.doubt.note_failure();
                return Answer::Failed(cause);
            }
        };
        let socket = self.socket.metadata().map(|own| (own.ino(), own.mtime(), own.mtime_nsec()));
        match self.doubt.judge(&pods, socket.unwrap_or_default(), Instant::now()) {
            Verdict::Believe => {}
            Verdict::Wait => return Answer::Unsure,
            Verdict::Lost => {
                return Answer::Failed("the kubelet does not list the pods that it runs".into());
            }
        }

        let holdings = Holdings::of(&pods);
        let needs_pods =
            holdings.has_tokens() || self.api_server.adds_labels() && !holdings.is_empty();
        let facts = if needs_pods { self.api_server.pods().await } else { None };
        let slices = if holdings.has_dra() { self.api_server.slices().await } else { None };
        let claims = holdings.claims(facts.as_ref(), slices.as_deref(), &mut self.remembered);
        if claims.len() > MAX_CLAIMS {
            return Answer::Failed(format!("the kubelet lists over {MAX_CLAIMS} GPUs"));
        }
        let usages = self.usages(&claims, hardware).await;
        let shared_by = match self.shared_by {
            None if sharers(&claims).next().is_some() => self.api_server.sharing().await,
            given => given,
        };
        Answer::Said(Statement {
            claims,
            shared_by: shared_by.unwrap_or(Sharing::TimeSliced),
            usages,
        })
    }
}

/// The claims on devices that others have, or may be given.
fn sharers(claims: &[Claim]) -> impl Iterator<Item = &Claim> + Clone {
    claims.iter().filter(|claim| {
        let is_rival = |other: &Claim| other.device == claim.device && other.holder != claim.holder;
        claim.is_gpu && claim.device.is_ok() && (claim.is_shared || claims.iter().any(is_rival))
    })
}

impl Kubelet {
    async fn usages(&mut self, claims: &[Claim], hardware: &Hardware) -> Vec<Usage> {
        let holders: BTreeSet<_> = sharers(claims).map(|claim| &claim.holder).collect();
        let census = hardware.census().filter(|_| !holders.is_empty());
        let pods = if census.is_some() { self.api_server.pods().await } else { None };
        hardware.want_processes(pods.is_some());
        let Some((census, pods)) = census.zip(pods) else {
            self.unplaced.set(0);
            return Vec::new();
        };
        let (proc, cards) = (self.proc.clone(), census.cards.clone());
        let homes = tokio::task::spawn_blocking(move || processes::homes(&proc, &cards)).await;
        let (usages, unplaced) = processes::usages(
            &census.cards,
            &homes.unwrap_or_default(),
            &pods,
            holders.iter().copied(),
        );
        self.unplaced.set(unplaced);
        usages
    }
}
