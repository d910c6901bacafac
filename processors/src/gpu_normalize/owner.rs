//! Who a line says holds its device.
//!
//! A scraper adds the exporter's own `namespace` and `pod`. Where the page has them too, one of the
//! two pairs is renamed `exported_*` or left out; on a free GPU's line only the exporter's is
//! there. So a pair without the prefix is a holder's only if it is not the exporter's.

use std::collections::BTreeSet;

use gpupipe_gpu::dcgm::OLD_POD_LABELS as POD;
use gpupipe_gpu::holder::{OWNER_LABELS, is_job_id};
use gpupipe_model::Labels;
use gpupipe_model::store::SeriesView;

use super::line::first;

const EXPORTED: &str = "exported_";

pub(super) const POD_LABELS: [&str; 3] = [POD[0].0, POD[1].0, POD[2].0];

/// AMD's exporter has these of a Slurm job.
const JOB: [&str; 2] = ["job_user", "job_partition"];

/// They come and go with a holder, and add nothing to its name.
const DROPPED: [&str; 4] = ["pod_uid", "pod_uuid", "vgpu", "job_id"];

/// A namespace and a pod.
pub(super) type Pod = [String; 2];

/// Whether the exporters use this label for a holder.
pub(super) fn is_label(key: &str) -> bool {
    let key = key.trim_start_matches(EXPORTED);
    OWNER_LABELS.contains(&key)
        || POD.iter().any(|(_, old)| *old == key)
        || JOB.contains(&key)
        || DROPPED.contains(&key)
        || key.starts_with("dra_")
}

/// Federation can add the prefix twice.
pub(super) fn exported<'a>(series: SeriesView<'a>, key: &str) -> &'a str {
    first(series, &[&format!("{EXPORTED}{EXPORTED}{key}"), &format!("{EXPORTED}{key}")])
}

/// The pod that a scraper's own series, such as `up`, are labelled with.
pub(super) fn of_target<'a>(up: SeriesView<'a>) -> [&'a str; 2] {
    [POD[0], POD[1]].map(|(key, old)| first(up, &[key, old]))
}

/// The exporter's pod, if this line shows it.
pub(super) fn exporter(line: SeriesView<'_>) -> Option<Pod> {
    let displaced = |key| if exported(line, key).is_empty() { "" } else { line.label(key) };
    let pod = ["namespace", "pod"].map(|key| displaced(key).to_owned());
    pod.iter().any(|part| !part.is_empty()).then_some(pod)
}

pub(super) struct Owner {
    /// Those of its allocation.
    pub labels: Labels,
    /// Its pod, unless that is sure not to be the exporter's.
    pub unproven: Option<Pod>,
    /// It has one of several replicas.
    pub is_shared: bool,
}

impl Owner {
    /// `None` for a free device.
    pub(super) fn of(
        line: SeriesView<'_>,
        exporter: Option<&Pod>,
        more: &BTreeSet<String>,
    ) -> Option<Self> {
        let is_exporter = |[namespace, pod, _]: [&str; 3]| {
            exporter.is_some_and(|own| *own == [namespace, pod])
                || pod.contains(if line.label("gpu_id").is_empty() {
                    "dcgm-exporter"
                } else {
                    "metrics-exporter"
                })
                || !pod.is_empty() && pod == first(line, &["Hostname", "hostname"])
        };
        let prefixed = POD.map(|(key, old)| {
            Some(exported(line, key)).filter(|own| !own.is_empty()).unwrap_or(exported(line, old))
        });
        let (old, plain) =
            (POD.map(|(_, old)| line.label(old)), POD_LABELS.map(|key| line.label(key)));
        let names_one = |pod: &[&str; 3]| !pod[0].is_empty() || !pod[1].is_empty();
        let (pod, is_proven) = if names_one(&prefixed) {
            // A label that the scraper does not have is the page's own.
            (
                [0, 1, 2].map(|at| if prefixed[at].is_empty() { plain[at] } else { prefixed[at] }),
                true,
            )
        } else {
            // dcgm-exporter 1.x, which has lower-case names, never writes `pod`.
            let is_version_one = line.metric.name.starts_with("dcgm_");
            let spellings = [Some(old), (!is_version_one).then_some(plain)];
            let found = spellings
                .into_iter()
                .flatten()
                .find(|pod| !pod[1].is_empty() && !is_exporter(*pod));
            (found.unwrap_or_default(), false)
        };
        let job = first(line, &["exported_hpc_job", "hpc_job", "job_id"]);
        let job = if is_job_id(job) { job } else { "" };
        if !names_one(&pod) && job.is_empty() {
            return None;
        }
        let more = JOB
            .into_iter()
            .chain(more.iter().map(String::as_str))
            .map(|key| (key, line.label(key)));
        let own = POD_LABELS.into_iter().zip(pod).chain([("hpc_job", job)]);
        Some(Self {
            labels: Labels::from_pairs(more.chain(own)),
            unproven: (!is_proven && names_one(&pod)).then(|| [pod[0].into(), pod[1].into()]),
            is_shared: !line.label("vgpu").is_empty(),
        })
    }
}
