//! Asks the kubelet which pods hold the GPUs, and the API server for what the kubelet leaves out.

mod api_server;
mod claims;
mod dra;
mod object_cache;
mod pod_resources;
mod processes;
mod restart_grace;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use api_server::ApiServer;
use claims::{DraCache, GpuPods};
use gpupipe_gpu::holder::Sharing;
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Flag, Period};
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Gauge;
use restart_grace::{ListStatus, RestartGrace, SocketId};
use schemars::JsonSchema;
use serde::Deserialize;
use tracing::Span;

use crate::cluster;
use crate::devices::{Hardware, node_name};
use crate::owners::{self, Answer, Claim, MAX_CLAIMS, Settings, Source, Statement, Usage};

/// The path of the kubelet's pod-resources socket, unless the kubelet's root directory was moved.
pub const SOCKET: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";

/// The longest wait for the kubelet's list of pods.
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
    /// `false` turns the receiver off. This lets an environment variable switch it.
    enabled: Flag,
    /// The time between two lists of pods. A pod that lives for less can be missed.
    interval: Period,
    /// The path of the kubelet's pod-resources socket. The kubelet's root is `/var/lib/k0s/kubelet`
    /// on k0s, and `/var/snap/microk8s/common/var/lib/kubelet` on MicroK8s.
    socket: PathBuf,
    /// How long the last list of pods is still used while the kubelet gives no list.
    hold: Period<true>,
    /// The node's name in Kubernetes. By default `$NODE_NAME`, or else the host name.
    node: Option<String>,
    /// Labels to add to allocations, and the pod label that each is taken from. In a list, each
    /// pod label keeps its name, with `_` for other signs. One of the labels can be the tenant.
    #[serde(deserialize_with = "cluster::pod_labels")]
    #[schemars(with = "cluster::PodLabels")]
    pod_labels: BTreeMap<String, String>,
    /// How GPUs are shared, which device ids do not tell. By default as the node's labels say, or
    /// else by time-slicing.
    shared_by: Option<SharedBy>,
    /// `false` never asks the API server. Otherwise each kind of object is watched, for this node
    /// only, from when it is first needed.
    api_server: Flag,
    /// How to reach the API server. By default `$KUBECONFIG`, else the pod's service account.
    /// `~/.kube/config` is never read.
    kubeconfig: PathBuf,
    /// The path of the host's `/proc`, for finding the container of each process on a shared GPU.
    proc: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: Flag(true),
            interval: Period(owners::INTERVAL),
            socket: SOCKET.into(),
            hold: Period(owners::HOLD),
            node: None,
            pod_labels: BTreeMap::new(),
            shared_by: None,
            api_server: Flag(true),
            kubeconfig: PathBuf::new(),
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
        let node = node_name(self.node.clone());
        let meter = appender.meter();
        let kubeconfig = if self.api_server.0 { Some(self.kubeconfig) } else { None };
        let help = "Processes on GPUs whose pod could not be found, while some GPU is shared.";
        let kubelet = Kubelet {
            socket: self.socket,
            proc: self.proc,
            shared_by: self.shared_by.map(|given| match given {
                SharedBy::TimeSliced => Sharing::TimeSliced,
                SharedBy::Mps => Sharing::Mps,
            }),
            // A kubelet registers its host's name in lower case.
            api_server: ApiServer::new(
                kubeconfig,
                node.to_lowercase(),
                self.pod_labels,
                meter.clone(),
            ),
            grace: RestartGrace::new(std::env::var("POD_NAME").ok()),
            dra_cache: DraCache::new(),
            unplaced: meter.gauge("gpupipe_processes_unplaced", help, &[]),
            span: meter.span().clone(),
        };
        let settings = Settings {
            interval: self.interval.0,
            hold: self.hold.0,
            node,
            reports_health: true,
            ends_at_exit: false,
        };
        Ok(owners::start(kubelet, settings, appender, stop))
    }

    fn has_state(&self) -> bool {
        self.enabled.0
    }

    fn reads(&self) -> Option<&'static str> {
        Some(owners::OWNERS)
    }
}

/// Returns how many pods the kubelet lists, and how many of those pods have GPUs.
pub(crate) async fn count_pods(socket: &Path) -> Result<(usize, usize), String> {
    let pods = pod_resources::list(socket, TIMEOUT).await?;
    let claims = GpuPods::of(&pods).claims(None, None, &mut DraCache::new());
    let gpus = claims.iter().filter(|claim| claim.is_gpu);
    let holders: BTreeSet<_> =
        gpus.map(|claim| (claim.holder.get("namespace"), claim.holder.get("pod"))).collect();
    Ok((pods.len(), holders.len()))
}

/// The source that learns from the kubelet which pods hold the GPUs.
struct Kubelet {
    socket: PathBuf,
    proc: PathBuf,
    shared_by: Option<Sharing>,
    api_server: ApiServer,
    grace: RestartGrace,
    dra_cache: DraCache,
    unplaced: Gauge,
    span: Span,
}

impl Source for Kubelet {
    async fn ask(&mut self, hardware: &Hardware) -> Answer {
        let started = Instant::now();
        let pods = match pod_resources::list(&self.socket, TIMEOUT).await {
            Ok(pods) => pods,
            Err(cause) => {
                tracing::debug!(
                    parent: &self.span,
                    duration = ?started.elapsed(),
                    error = %cause,
                    "got no list of pods from the kubelet"
                );
                self.grace.record_failure();
                return Answer::Failed(cause);
            }
        };
        let status = self.grace.check(&pods, SocketId::of(&self.socket), Instant::now());
        tracing::debug!(
            parent: &self.span,
            pods = pods.len(),
            ?status,
            duration = ?started.elapsed(),
            "listed the kubelet's pods"
        );
        match status {
            ListStatus::Trusted => {}
            ListStatus::Filling => return Answer::Unsure,
            ListStatus::Incomplete => {
                return Answer::Failed("the kubelet does not list the pods that it runs".into());
            }
        }

        let gpu_pods = GpuPods::of(&pods);
        let needs_pods =
            gpu_pods.has_tokens() || (self.api_server.adds_labels() && !gpu_pods.is_empty());
        let facts = if needs_pods { self.api_server.pods().await } else { None };
        let slices = if gpu_pods.has_dra() { self.api_server.slices().await } else { None };
        let claims = gpu_pods.claims(facts.as_ref(), slices.as_deref(), &mut self.dra_cache);
        tracing::debug!(
            parent: &self.span,
            claims = claims.len(),
            unresolved = claims.iter().filter(|claim| claim.device.is_err()).count(),
            api_server_pods = facts.as_ref().map(|pods| pods.len()),
            resource_slices = slices.as_ref().map(Vec::len),
            "found the pods' GPUs"
        );
        if claims.len() > MAX_CLAIMS {
            return Answer::Failed(format!("the kubelet lists over {MAX_CLAIMS} GPUs"));
        }
        let usages = self.usages(&claims, hardware).await;
        let shared_by = match self.shared_by {
            None if shared_claims(&claims).next().is_some() => self.api_server.sharing().await,
            given => given,
        };
        Answer::Known(Statement {
            claims,
            shared_by: shared_by.unwrap_or(Sharing::TimeSliced),
            usages,
        })
    }
}

/// Returns the claims on GPUs that another holder has too, or could be given.
fn shared_claims(claims: &[Claim]) -> impl Iterator<Item = &Claim> + Clone {
    claims.iter().filter(|claim| {
        let is_co_holder =
            |other: &Claim| other.device == claim.device && other.holder != claim.holder;
        claim.is_gpu && claim.device.is_ok() && (claim.is_shared || claims.iter().any(is_co_holder))
    })
}

impl Kubelet {
    /// Measures how much of each shared GPU each holder's processes use. Returns nothing if no GPU
    /// is shared, or if the GPUs or the API server's pods are unknown.
    async fn usages(&mut self, claims: &[Claim], hardware: &Hardware) -> Vec<Usage> {
        let holders: BTreeSet<_> = shared_claims(claims).map(|claim| &claim.holder).collect();
        let list_cards = hardware.list_cards().filter(|_| !holders.is_empty());
        let pods = if list_cards.is_some() { self.api_server.pods().await } else { None };
        hardware.want_processes(pods.is_some());
        let (Some(list_cards), Some(pods)) = (list_cards, pods) else {
            self.unplaced.set(0);
            return Vec::new();
        };
        let proc = self.proc.clone();
        let cards = list_cards.cards.clone();
        let locations = tokio::task::spawn_blocking(move || processes::locate(&proc, &cards)).await;
        let (usages, unplaced) = processes::usages(
            &list_cards.cards,
            &locations.unwrap_or_default(),
            &pods,
            holders.iter().copied(),
        );
        tracing::debug!(
            parent: &self.span,
            holders = holders.len(),
            unplaced,
            "matched the processes on shared GPUs to pods"
        );
        self.unplaced.set(unplaced);
        usages
    }
}
