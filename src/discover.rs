//! `gpupipe run` with no config: finds this machine's GPUs and kubelet, and writes an ordinary config
//! that reads them.

use gpupipe_receivers::{amd, dcgm, inventory, kubelet, nvml};
use gpupipe_terminal::Failure;

use crate::config::{self, Plan, Source};

pub(crate) async fn plan() -> Result<Plan, Failure> {
    let (nvidia, amd) = tokio::join!(
        inventory::nvidia(nvml::LIBRARY.as_ref()),
        inventory::amd(amd::SYSFS.as_ref())
    );
    // Each entry is a receiver's name, and the TOML of its keys.
    let mut receivers = Vec::new();
    if let Ok(gpus) = &nvidia {
        receivers.push(("nvml", "processes = true".into()));
        if gpus.iter().any(|gpu| gpu.no_profiling == Some("unsupported")) {
            match inventory::dcgm(None, dcgm::LOCAL_HOST_ENGINE).await {
                Ok(Ok(_)) => {
                    receivers.push(("dcgm", format!("host = '{}'", dcgm::LOCAL_HOST_ENGINE)))
                }
                Ok(Err(_)) => receivers.push(("dcgm", String::new())),
                Err(_) => tracing::warn!(
                    "some GPUs have no SM or tensor figures without DCGM; see `gpupipe doctor`"
                ),
            }
        }
    }
    if amd.is_ok() {
        receivers.push(("amd", String::new()));
    }
    if receivers.is_empty()
        && let Err(cause) = nvidia
    {
        let cause = cause.trim_end_matches(". With no GPU, try `gpupipe demo`");
        return Err(Failure::Runtime(format!(
            "error: found no GPU. For NVIDIA: {cause}.\n\
             `gpupipe doctor` says more, `gpupipe demo` needs no GPU, and `gpupipe run -c FILE` runs a config"
        )));
    }
    // Look for the directory of the kubelet's socket, and not for the socket itself, which is
    // missing while the kubelet restarts.
    if std::path::Path::new(kubelet::SOCKET).parent().is_some_and(|directory| directory.exists()) {
        receivers.push(("kubelet", String::new()));
    }
    let tables: String =
        receivers.iter().map(|(name, keys)| format!("[receivers.{name}]\n{keys}\n")).collect();
    let names: Vec<_> = receivers.iter().map(|(name, _)| name).collect();
    let text = format!(
        "[service]\nadmin = '${{GPUPIPE_ADMIN:-127.0.0.1:8888}}'\nmemory_limit = '128MiB'\n{tables}\
         [exporters.prometheus]\nlisten = '${{GPUPIPE_LISTEN:-127.0.0.1:9400}}'\n\
         [pipelines.main]\nreceivers = {names:?}\nexporters = ['prometheus']\n"
    );
    config::plan(&Source::new("the built-in config", text)).map_err(Failure::Usage)
}
