//! Reads from a line's labels which pod or job holds the line's device.
//!
//! A scraper adds the `namespace` and `pod` of the exporter itself. If the line already has those
//! labels, one of the two pairs is renamed `exported_*` or left out. A free GPU's line has only the
//! exporter's pair. So a pair without the prefix names a holder only if it is not the exporter's.

use std::collections::BTreeSet;

use gpupipe_gpu::dcgm::OLD_POD_LABELS;
use gpupipe_gpu::holder::{OWNER_LABELS, is_job_id};
use gpupipe_model::Labels;
use gpupipe_model::store::SeriesView;
use serde::{Deserialize, Serialize};

/// The prefix that Prometheus gives to a scraped label whose name a target label has too.
const EXPORTED: &str = "exported_";

/// The labels that name a holder's namespace, pod and container, in that order.
pub(super) const POD_LABELS: [&str; 3] =
    [OLD_POD_LABELS[0].0, OLD_POD_LABELS[1].0, OLD_POD_LABELS[2].0];

/// The labels with which AMD's exporter describes a Slurm job.
const JOB_LABELS: [&str; 2] = ["job_user", "job_partition"];

/// Labels that change with the holder but add nothing to the holder's name. They are dropped.
const DROPPED_LABELS: [&str; 4] = ["pod_uid", "pod_uuid", "vgpu", "job_id"];

/// A pod's namespace and name.
pub(super) type Pod = [String; 2];

/// The values of the [`POD_LABELS`], under one spelling of their names. Each may be empty.
#[derive(Clone, Copy, Default)]
struct Workload<'a> {
    namespace: &'a str,
    pod: &'a str,
    container: &'a str,
}

impl<'a> Workload<'a> {
    /// Reads a workload's namespace, pod and container. For each, `value` is called with the
    /// label's current name and with its name in dcgm-exporter 1.x.
    fn read(value: impl Fn(&str, &str) -> &'a str) -> Self {
        let [namespace, pod, container] = OLD_POD_LABELS.map(|(key, old)| value(key, old));
        Self { namespace, pod, container }
    }

    fn is_named(&self) -> bool {
        !self.namespace.is_empty() || !self.pod.is_empty()
    }

    /// Whether this pod is the exporter that serves `line`. It is if it is the `known` pod of the
    /// exporter, if it has an exporter's usual name, or if its name is the line's host name.
    fn is_exporter(&self, line: SeriesView<'_>, known: Option<&Pod>) -> bool {
        let is_amd = !line.label("gpu_id").is_empty();
        let usual_name = if is_amd { "metrics-exporter" } else { "dcgm-exporter" };
        known.is_some_and(|known| *known == [self.namespace, self.pod])
            || self.pod.contains(usual_name)
            || self.pod == line.first_label(&["Hostname", "hostname"])
    }
}

/// Whether the exporters use this label to describe a holder.
pub(super) fn is_holder_label(key: &str) -> bool {
    let key = key.trim_start_matches(EXPORTED);
    OWNER_LABELS.contains(&key)
        || OLD_POD_LABELS.iter().any(|(_, old)| *old == key)
        || JOB_LABELS.contains(&key)
        || DROPPED_LABELS.contains(&key)
        || key.starts_with("dra_")
}

/// The value of a label that a scraper has renamed `exported_*`. Federation can add the prefix twice.
pub(super) fn exported<'a>(series: SeriesView<'a>, key: &str) -> &'a str {
    series.first_label(&[&format!("{EXPORTED}{EXPORTED}{key}"), &format!("{EXPORTED}{key}")])
}

/// The namespace and pod of a scrape target, read from the scraper's `up` series for that target.
pub(super) fn target_pod(up: SeriesView<'_>) -> [&str; 2] {
    let target = Workload::read(|key, old| up.first_label(&[key, old]));
    [target.namespace, target.pod]
}

/// The exporter's pod, if a line shows it. A line does when its holder's labels were renamed
/// `exported_*`, because the labels without the prefix are then the scraper's.
pub(super) fn exporter_pod(line: SeriesView<'_>) -> Option<Pod> {
    let from_scraper = |key| if exported(line, key).is_empty() { "" } else { line.label(key) };
    let pod = ["namespace", "pod"].map(|key| from_scraper(key).to_owned());
    if pod.iter().all(String::is_empty) { None } else { Some(pod) }
}

/// The workload that a line names under `exported_*` labels, if the line has those.
fn exported_workload(line: SeriesView<'_>) -> Option<Workload<'_>> {
    let prefixed = |key: &str, old: &str| match exported(line, key) {
        "" => exported(line, old),
        value => value,
    };
    if !Workload::read(prefixed).is_named() {
        return None;
    }
    // A label keeps its original name if the scraper has no label of the same name.
    Some(Workload::read(|key, old| match prefixed(key, old) {
        "" => line.label(key),
        value => value,
    }))
}

/// The workload that a line names under labels without a prefix, unless that is the exporter.
fn plain_workload<'a>(line: SeriesView<'a>, exporter: Option<&Pod>) -> Option<Workload<'a>> {
    let is_holder =
        |workload: &Workload<'_>| !workload.pod.is_empty() && !workload.is_exporter(line, exporter);
    let old_style = Workload::read(|_, old| line.label(old));
    if is_holder(&old_style) {
        return Some(old_style);
    }
    // dcgm-exporter 1.x, whose metric names are in lower case, never writes a `pod` label. On its
    // lines that label is the scraper's, and names no holder.
    if line.metric.name.starts_with("dcgm_") {
        return None;
    }
    Some(Workload::read(|key, _| line.label(key))).filter(is_holder)
}

/// The pod or job that a line names as the holder of its device.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Owner {
    /// The labels that identify the holder on its allocation series.
    pub labels: Labels,
    /// The holder's pod, if that pod may yet turn out to be the exporter's.
    pub unconfirmed_pod: Option<Pod>,
    /// Whether the holder has one of several replicas of the device, as under time-slicing.
    pub is_shared: bool,
}

impl Owner {
    /// Reads a line's holder. `None` if the device is free. `exporter` is the exporter's pod if that
    /// is known, and `extra_labels` names more labels that belong to a holder.
    pub(super) fn of(
        line: SeriesView<'_>,
        exporter: Option<&Pod>,
        extra_labels: &BTreeSet<String>,
    ) -> Option<Self> {
        let confirmed = exported_workload(line);
        let workload = confirmed.or_else(|| plain_workload(line, exporter)).unwrap_or_default();
        let job = line.first_label(&["exported_hpc_job", "hpc_job", "job_id"]);
        let job = if is_job_id(job) { job } else { "" };
        if !workload.is_named() && job.is_empty() {
            return None;
        }
        let labels = JOB_LABELS
            .into_iter()
            .chain(extra_labels.iter().map(String::as_str))
            .map(|key| (key, line.label(key)))
            .chain(POD_LABELS.into_iter().zip([
                workload.namespace,
                workload.pod,
                workload.container,
            ]))
            .chain([("hpc_job", job)]);
        let is_unconfirmed = confirmed.is_none() && workload.is_named();
        Some(Self {
            labels: Labels::from_pairs(labels),
            unconfirmed_pod: is_unconfirmed
                .then(|| [workload.namespace.into(), workload.pod.into()]),
            is_shared: !line.label("vgpu").is_empty(),
        })
    }
}
