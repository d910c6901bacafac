//! What the `kubelet` and `kubernetes` receivers share: connecting to the API server, watching its
//! objects, and the `pod_labels` key.

mod watch;

use std::collections::BTreeMap;
use std::path::Path;

use gpupipe_gpu::holder::{self, OWNER_LABELS};
use gpupipe_pipeline::config::ConfigError;
use kube::config::{KubeConfigOptions, Kubeconfig};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
pub(crate) use watch::{Watch, WatchFailed, WatchedKind, error_counter};

/// The message for when [`connect`] finds no way to reach an API server.
pub(crate) const NO_CLUSTER: &str =
    "this is not a pod, and neither `kubeconfig` nor $KUBECONFIG is set";

/// Creates a client of the API server, or returns `None` if no cluster is configured.
///
/// The client uses the `kubeconfig` file. If that path is empty, it uses `$KUBECONFIG`, or else the
/// pod's service account. `~/.kube/config` is never read, since it is likely to name another
/// cluster.
pub(crate) async fn connect(
    kubeconfig: &Path,
) -> Result<Option<kube::Client>, Box<dyn std::error::Error + Send + Sync>> {
    let file = if kubeconfig.as_os_str().is_empty() {
        Kubeconfig::from_env()?
    } else {
        Some(Kubeconfig::read_from(kubeconfig)?)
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

/// The two forms of the `pod_labels` key: a table from series label to pod label, or a list.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "write [\"team\"], or { team = \"example.com/team\" }")]
#[schemars(inline)]
pub(crate) enum PodLabels {
    Table(BTreeMap<String, String>),
    List(Vec<String>),
}

/// Deserializes `pod_labels` into a map from series label to pod label. In the list form each pod
/// label keeps its name, with `_` for any character that is not a letter or a digit.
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

/// Refuses `pod_labels` that would overwrite a label of gpupipe's own: a device's label, a holder's
/// label, or one of the receiver's `reserved` labels.
pub(crate) fn check_pod_labels(
    labels: &BTreeMap<String, String>,
    reserved: &[&str],
) -> Result<(), ConfigError> {
    holder::check_labels("pod_labels", labels.keys())?;
    let Some(name) = OWNER_LABELS.iter().chain(reserved).find(|&&name| labels.contains_key(name))
    else {
        return Ok(());
    };
    let cause = format!("`{name}` is a label that gpupipe sets itself");
    Err(ConfigError::new("pod_labels", cause, "rename it"))
}
