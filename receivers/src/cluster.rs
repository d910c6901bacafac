//! What the receivers that use Kubernetes' API server share.

use std::collections::BTreeMap;
use std::path::Path;

use gpupipe_gpu::holder::{self, OWNER_LABELS};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::{Counter, Meter};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::watcher;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

pub(crate) const NO_CLUSTER: &str =
    "this is not a pod, and neither `kubeconfig` nor $KUBECONFIG is set";

/// By `kubeconfig`, or if that is empty by `$KUBECONFIG` or the pod's service account. Never by
/// `~/.kube/config`, which is likely to be of some other cluster. `None` if there is none of them.
pub(crate) async fn connect(
    kubeconfig: &Path,
) -> Result<Option<kube::Client>, Box<dyn std::error::Error + Send + Sync>> {
    let file = match kubeconfig.as_os_str().is_empty() {
        true => Kubeconfig::from_env()?,
        false => Some(Kubeconfig::read_from(kubeconfig)?),
    };
    let config = match file {
        Some(file) => {
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
        }
        None if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() => kube::Config::incluster()?,
        None => return Ok(None),
    };
    Ok(Some(kube::Client::try_from(config)?))
}

/// The counter of what went wrong with objects of this `kind`.
pub(crate) fn errors(meter: &Meter, kind: &str) -> Counter {
    let help = "Failed requests to the API server, and objects that there was no room for.";
    meter.counter("gpupipe_api_server_errors_total", help, &[("kind", kind)])
}

pub(crate) fn status_code(error: &watcher::Error) -> Option<u16> {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchFailed(kube::Error::Api(status))
        | WatchError(status) => Some(status.code),
        _ => None,
    }
}

/// Why the objects called `plural` cannot be watched. `purpose` is what goes without them.
pub(crate) fn explain(plural: &str, purpose: &str, error: &watcher::Error) -> String {
    match status_code(error) {
        Some(403) => {
            format!("may not read {plural}, for {purpose}. Grant it `list` and `watch` on them")
        }
        _ => format!("cannot watch {plural}, for {purpose} ({error}). It will keep trying"),
    }
}

/// `pod_labels` as it is written.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "write [\"team\"], or { team = \"example.com/team\" }")]
#[schemars(inline)]
pub(crate) enum PodLabels {
    Table(BTreeMap<String, String>),
    List(Vec<String>),
}

/// Reads `pod_labels`. In a list, each label keeps its name.
pub(crate) fn pod_labels<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    Ok(match PodLabels::deserialize(deserializer)? {
        PodLabels::Table(table) => table,
        PodLabels::List(keys) => {
            let name = |key: &str| key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            keys.into_iter().map(|key| (name(&key), key)).collect()
        }
    })
}

/// Refuses the names of a device's and a holder's labels, and those that the receiver has `taken`.
pub(crate) fn check_pod_labels(
    labels: &BTreeMap<String, String>,
    taken: &[&str],
) -> Result<(), ConfigError> {
    holder::check_labels("pod_labels", labels.keys())?;
    let Some(name) = OWNER_LABELS.iter().chain(taken).find(|&&name| labels.contains_key(name))
    else {
        return Ok(());
    };
    let cause = format!("`{name}` is a label that gpupipe sets itself");
    Err(ConfigError::new("pod_labels", cause, "rename it"))
}
