//! Tests that the stored samples of `state_dir` open whole, whatever today's date is.

use std::time::Duration;

use super::*;
use crate::support::backend::Backend;
use crate::support::kubelet::Kubelet;
use crate::support::{becomes, in_repository, now_millis};

#[track_caller]
fn assert_no_state_errors(gpupipe: &Gpupipe) {
    let errors = ["gpupipe_checkpoint_errors_total", "gpupipe_state_errors_total"];
    assert_eq!(errors.map(|metric| gpupipe.self_metric(metric)), [0.0; 2]);
    assert!(!gpupipe.process.log().contains("afresh"));
}

/// The greatest value of each series that matches `selector`, added up and
/// rounded. A series that has ended counts too.
fn reached(samples: &Samples, selector: &str) -> f64 {
    let mut greatest = BTreeMap::new();
    for sample in samples.select(selector) {
        let value = greatest.entry(&sample.labels).or_insert(0.0);
        *value = sample.value.max(*value);
    }
    greatest.values().sum::<f64>().round()
}

/// Waits until each selector has [`reached`] its value.
#[track_caller]
fn assert_reached<const N: usize>(backend: &Backend, expected: [(&str, f64); N]) {
    let found = |samples| expected.map(|(selector, _)| (selector, reached(&samples, selector)));
    becomes(|| found(backend.samples()), expected);
}

/// The processors under which the checkpoints of version 1 were written.
const CHECKPOINTED: &str = "
processors = ['gpu_accounting', 'budget', 'aggregate']
[processors.gpu_accounting]
interval = '100ms'
[processors.aggregate]
rules = [
  { match = 'w', by = ['t'], outputs = ['sum', 'min', 'p50'] },
  { match = 'e_total', outputs = ['total'] },
  { match = 'h', outputs = ['histogram'] },
]
[processors.budget]
tenant_label = 't'
max_series_per_tenant = 4
fold_reserve = 0.75
max_new_per_hour = 8
shed = ['pod']
fold_interval = '10s'
";

#[test]
fn a_state_dir_with_checkpoints_and_a_queue_of_version_1_opens_whole() {
    let state = StateDir::new();
    copy_files(&in_repository("tests/samples/queue-v1"), &state.queue());
    std::fs::create_dir(state.path("checkpoints")).unwrap();
    for (sample, name) in [
        ("accounting-v1", "main.gpu_accounting"),
        ("aggregate-v1", "main.aggregate"),
        ("budget-v1", "main.budget"),
        ("allocations-v1", "kubelet"),
    ] {
        let sample = in_repository("tests/samples").join(sample);
        std::fs::copy(sample, state.path("checkpoints").join(name)).unwrap();
    }
    let backend = Backend::start();
    let kubelet = Kubelet::start(&["ml/b GPU-0"]);
    let config = |processors: &str| {
        let relay = state.config(&backend.remote_write());
        format!("{relay}{processors}{}", owners_pipeline(&kubelet))
    };

    // The first process is killed with nothing delivered, so the second has only what it converted.
    backend.refuse_with(Some(503));
    let gpupipe = Gpupipe::run(&config(CHECKPOINTED));
    assert_no_state_errors(&gpupipe);
    assert!(!state.path("checkpoints").exists());
    stop(gpupipe, "KILL");
    let gpupipe = Gpupipe::run(&config(CHECKPOINTED));
    backend.refuse_with(None);
    assert_reached(&backend, [("state=busy namespace=ml", 60.0)]);
    becomes(|| backend.samples().history("pod=a"), "stale");
    assert_series(&backend.samples(), 3, 2..7);

    assert_eq!(gpupipe.self_metric("gpupipe_budget_series pool=health_reserve"), 1.0);

    // Removing the processors ends their windows and folds, even if today is before their date. No
    // sample has come since the start, so these series can only be from the checkpoints.
    assert!(gpupipe.reload(&config("")));
    for series in
        ["gpupipe_aggregate_completeness_ratio rule=3", "e_total otel_metric_overflow=true"]
    {
        becomes(|| backend.samples().history(series).is_empty(), false);
    }
    assert_no_state_errors(&gpupipe);
}

/// The config of a pipeline that sends the allocations that `kubelet` lists.
fn owners_pipeline(kubelet: &Kubelet) -> String {
    format!(
        "[receivers.kubelet]\n{}[pipelines.owners]\nreceivers = ['kubelet']\nexporters = ['out']\n",
        kubelet.receiver()
    )
}

/// Every processor that has state, and a pipeline whose deltas the exporter adds up.
const EVERY_PROCESSOR: &str = "
[receivers.in]
type = 'remote_write'
listen = '127.0.0.1:0'
[receivers.otlp]
http = '127.0.0.1:0'
grpc = '127.0.0.1:0'

[processors.only_exported]
type = 'relabel'
rules = [{ source_labels = ['__name__'], regex = 'exported', action = 'keep' }]
[processors.relabel]
on_collision = 'sum'
rules = [
  { source_labels = ['__name__'], regex = 'exported', action = 'drop' },
  { regex = 'part', action = 'labeldrop' },
]
[processors.delta_to_cumulative]
[processors.gpu_normalize]
[processors.gpu_accounting]
interval = '500ms'
[processors.gpu_diagnose]
[processors.aggregate]
window = '500ms'
grace = '500ms'
rules = [
  { match = 'rolled_total', outputs = ['total'] },
  { match = 'gpu_kernel_active_ratio', by = ['node'], outputs = ['avg', 'p50'] },
  { match = 'latency', outputs = ['histogram'] },
]
[processors.gpu_dialect]
to = 'dcgm'
[processors.budget]
tenant_label = 'tenant'
max_series_per_tenant = 2
fold_reserve = 0.5
max_new_per_hour = 100
shed = ['pod']
fold_interval = '1s'

[pipelines.main]
receivers = ['in', 'otlp']
processors = [
  'relabel', 'delta_to_cumulative', 'gpu_normalize', 'gpu_accounting', 'gpu_diagnose', 'aggregate',
  'gpu_dialect', 'budget',
]
exporters = ['out']

[pipelines.deltas]
receivers = ['otlp']
processors = ['only_exported']
exporters = ['out']
";

/// The last step of the counters in the sample `recovery-v1`.
const LAST_STEP: u32 = 8;

/// The senders, the kubelet and the backend of a gateway that runs [`EVERY_PROCESSOR`].
struct Fleet {
    state: StateDir,
    backend: Backend,
    kubelet: Kubelet,
}

impl Fleet {
    fn new(pod: &str) -> Self {
        let kubelet = Kubelet::start(&[&format!("ml/{pod} GPU-9")]);
        Self { state: StateDir::new(), backend: Backend::start(), kubelet }
    }

    /// The gateway's config, which ends with `pipelines`. It sets all that would otherwise come from
    /// the machine.
    fn config(&self, pipelines: &str) -> String {
        format!(
            "state_dir = {:?}\nreplica = 'gateway'\nmemory_limit = '1GiB'\n{}{}{pipelines}",
            self.state.0.path(),
            self.backend.remote_write(),
            owners_pipeline(&self.kubelet)
        )
    }

    fn run(&self) -> Gpupipe {
        Gpupipe::run(&self.config(EVERY_PROCESSOR))
    }

    /// Waits until the backend has the allocation of `pod`.
    fn wait_for(&self, pod: &str) {
        becomes(|| self.backend.samples().history(&format!("pod={pod}")), "1");
    }
}

/// Sends one scrape of an HA pair and one OTLP export. Each counter has grown by `step` times a
/// constant, and so has the sum of each series of deltas.
fn scrape(gpupipe: &Gpupipe, step: u32) {
    std::thread::sleep(Duration::from_millis(250));
    let now = now_millis();
    let card = "UUID=GPU-0 gpu=0 Hostname=n1 modelName=H100 namespace=ml pod=trainer";
    let xid = match step {
        0..2 => 0,
        2..6 => 79,
        _ => 48,
    };
    let page = [
        (format!("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION {card}"), 9_000_000 + 100_000 * step),
        (format!("DCGM_FI_DEV_GPU_UTIL {card}"), 50),
        (format!("DCGM_FI_DEV_XID_ERRORS {card}"), xid),
        ("rolled_total".into(), 9000 + step),
        ("folded_total tenant=a pod=1".into(), 9000 + step),
        ("folded_total tenant=a pod=2".into(), 9000 + 2 * step),
        ("folded_total tenant=a pod=3".into(), 9000 + 3 * step),
        ("merged_total part=1".into(), step),
        // This counter resets, so the sum differs from the one that a new merge would begin with.
        ("merged_total part=2".into(), if step < 2 { 100 * step } else { 0 }),
    ];
    for (replica, millis) in [("a", now - 20), ("b", now - 10)] {
        let samples = page.iter().map(|(series, value)| {
            Sample::new(&format!("{series} __replica__={replica}"), millis, f64::from(*value))
        });
        assert_eq!(write(&gpupipe.remote_write_url(), &samples.collect::<Vec<_>>()), 204);
    }
    let gain = step.min(1);
    let histogram = format!(
        r#"{{"name": "latency", "histogram": {{"aggregationTemporality": 1, "dataPoints": [
            {{"timeUnixNano": "{now}000000", "count": {}, "sum": {gain}, "explicitBounds": [1],
              "bucketCounts": [{gain}, {gain}]}}]}}}}"#,
        2 * gain
    );
    let deltas = ["processed", "exported"].map(|name| delta(name, now, gain.into()));
    send_metric(&gpupipe.otlp_http_url(), &format!("{},{histogram}", deltas.join(",")));
}

/// Writes the snapshot of a clean stop to `folder`, with a log that has every kind of event that can
/// follow a snapshot. This takes over a minute, since it waits for a sweep.
fn write_sample(folder: &Path) {
    let fleet = Fleet::new("first");
    let advance = |gpupipe: &Gpupipe, steps: Range<u32>| {
        for step in steps {
            scrape(gpupipe, step);
        }
    };
    let gpupipe = fleet.run();
    fleet.wait_for("first");
    advance(&gpupipe, 0..5);
    stop(gpupipe, "TERM");

    fleet.state.block_snapshots();
    let gpupipe = fleet.run();
    advance(&gpupipe, 5..7);
    stop(gpupipe, "TERM");

    fleet.kubelet.list(&["ml/second GPU-9"]);
    let gpupipe = fleet.run();
    fleet.wait_for("second");
    advance(&gpupipe, 7..LAST_STEP);
    // A stopped process logs no ticks, which keeps the sample small.
    gpupipe.process.signal("STOP");
    std::thread::sleep(gpupipe_model::time::SWEEP_INTERVAL);
    gpupipe.process.signal("CONT");
    advance(&gpupipe, LAST_STEP..LAST_STEP + 1);
    stop(gpupipe, "KILL");
    copy_files(&fleet.state.path("recovery"), folder);
}

/// With `GPUPIPE_BLESS` set, this first writes the sample if its folder is missing. A sample that
/// has been released must never be written again.
#[test]
fn a_snapshot_and_a_log_of_version_1_open_whole() {
    let sample = in_repository("tests/samples/recovery-v1");
    if std::env::var_os("GPUPIPE_BLESS").is_some() && !sample.exists() {
        write_sample(&sample);
    }
    let fleet = Fleet::new("third");
    copy_files(&sample, &fleet.state.path("recovery"));
    let gpupipe = fleet.run();
    assert_no_state_errors(&gpupipe);
    gpupipe.process.logged("recovered from a crash");
    becomes(|| fleet.backend.samples().history("pod=second").ends_with("stale"), true);

    scrape(&gpupipe, LAST_STEP + 1);
    scrape(&gpupipe, LAST_STEP + 2);
    // Removing the processors ends their wait for the scrapes of the time in between.
    assert!(gpupipe.reload(&fleet.config("")));
    assert_reached(
        &fleet.backend,
        [
            ("gpu_usage_energy_joules_total", 1000.0),
            ("rolled:sum_total", 10.0),
            ("latency:histogram_count", 20.0),
            ("folded_total otel_metric_overflow=true", 50.0),
            ("merged_total", 110.0),
            ("processed_total", 10.0),
            ("exported_total", 10.0),
            ("DCGM_EXP_XID_ERRORS_TOTAL xid=79", 1.0),
        ],
    );
    // The verdict goes on or ends, depending on the sample's age. No new XID could have raised it.
    becomes(
        || fleet.backend.samples().history("gpu_verdict verdict=critical_xid").is_empty(),
        false,
    );
    assert_no_state_errors(&gpupipe);
}
