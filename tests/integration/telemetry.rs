//! Tests gpupipe's internal metrics, sent by the `telemetry` receiver and by `[service.telemetry]`.

use std::collections::{BTreeMap, BTreeSet};

use opentelemetry_proto::tonic::metrics::v1::metric::Data;

use crate::support::backend::{Backend, OTLP_IN, REMOTE_WRITE_IN, relay};
use crate::support::otlp::{metrics, numbers};
use crate::support::peers::{Collector, Prometheus};
use crate::support::process::Gpupipe;
use crate::support::prompb::write;
use crate::support::sample::{STALE, Sample, parse_page};
use crate::support::{assert_contains, becomes, eventually, get, now_millis};

const RECEIVER: &str = "type = 'telemetry'\ninterval = '100ms'";
const DISCARD: &str = "[exporters.out]\ntype = 'file'\n";

/// A `[service.telemetry]` section, which pushes straight to `endpoint` without a pipeline.
fn direct(protocol: &str, endpoint: &str, more: &str) -> String {
    format!(
        "[service.telemetry]\nprotocol = '{protocol}'\nendpoint = '{endpoint}'\ninterval = '100ms'\n{more}\n"
    )
}

/// The names of the metrics on the admin server's `/metrics` page.
fn admin_names(gpupipe: &Gpupipe) -> BTreeSet<String> {
    let page = parse_page(&get(&format!("{}/metrics", gpupipe.admin)).1);
    page.0.iter().map(|sample| sample.labels["__name__"].clone()).collect()
}

/// Asserts that every metric of the admin page reaches `backend`, and that each counter arrives as
/// a cumulative monotonic sum with a constant start time.
fn assert_typed(gpupipe: &Gpupipe, backend: &Backend) {
    let names =
        || metrics(&backend.export()).map(|metric| metric.name.clone()).collect::<BTreeSet<_>>();
    becomes(|| admin_names(gpupipe).difference(&names()).count(), 0);
    let mut starts = BTreeMap::new();
    for metric in metrics(&backend.export()) {
        assert!(!metric.description.is_empty());
        match &metric.data {
            Some(Data::Sum(sum)) if metric.name.ends_with("_total") => {
                assert!(sum.is_monotonic && sum.aggregation_temporality == 2);
                for point in &sum.data_points {
                    let start = *starts.entry(&metric.name).or_insert(point.start_time_unix_nano);
                    assert!(
                        start == point.start_time_unix_nano
                            && (1..=point.time_unix_nano).contains(&start)
                    );
                }
            }
            Some(Data::Gauge(_)) if !metric.name.ends_with("_total") => {}
            _ => panic!("{metric:?}"),
        }
    }
}

#[test]
fn the_receiver_gives_every_metric_with_its_type() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&relay(RECEIVER, &backend.otlp()));
    assert_typed(&gpupipe, &backend);
    gpupipe.assert_drained();
}

#[test]
fn prometheus_keeps_two_processes_on_one_host_apart() {
    let Some(prometheus) = Prometheus::start("") else { return };
    let exporter =
        format!("[exporters.out]\ntype = 'remote_write'\nurl = '{}/api/v1/write'", prometheus.url);
    let both = [(); 2].map(|()| Gpupipe::run(&relay(RECEIVER, &exporter)));
    let increasing = "count by (instance) (rate(gpupipe_points_sent_total{job='gpupipe'}[1m]) > 0)";
    becomes(|| prometheus.values(increasing), [1.0, 1.0]);
    assert_eq!(
        both.each_ref().map(|gpupipe| gpupipe.self_metric("gpupipe_points_dropped_total")),
        [0.0; 2]
    );
}

#[test]
fn internal_metrics_pass_a_full_budget_and_a_removed_series_is_ended() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&format!(
        "[receivers.own]\n{RECEIVER}\nlabels = {{ instance = 'a' }}\n[receivers.in]\n{REMOTE_WRITE_IN}\n\
         [processors.budget]\ntenant_label = 'namespace'\nmax_series = 1\noverflow = 'drop'\n{}\
         [pipelines.main]\nreceivers = ['in', 'own']\nprocessors = ['budget']\nexporters = ['out']",
        backend.remote_write()
    ));
    let send = |series: &str, value| {
        write(&gpupipe.remote_write_url(), &[Sample::new(series, now_millis(), value)])
    };
    send("a namespace=ml", 1.0);
    send("b namespace=ml", 1.0);
    let arrived =
        |selector: &str| backend.samples().current(&format!("{selector} instance=a job=gpupipe"));
    becomes(|| arrived("gpupipe_points_dropped_total component=budget").values().sum::<f64>(), 1.0);
    becomes(|| arrived("tenant=ml").is_empty(), false);
    let names = || {
        arrived("").into_keys().map(|labels| labels["__name__"].clone()).collect::<BTreeSet<_>>()
    };
    becomes(|| names() == admin_names(&gpupipe), true);

    send("a namespace=ml", STALE);
    eventually(|| {
        backend
            .samples()
            .select("tenant=ml")
            .find(|sample| sample.is_stale())
            .map(drop)
            .ok_or("no marker")
    });
}

#[test]
fn the_collector_takes_direct_pushes_over_both_protocols() {
    let backend = Backend::start();
    let Some(collector) = Collector::forwarding_to(&backend.url) else { return };
    for (protocol, endpoint) in [("grpc", &collector.grpc), ("http", &collector.http)] {
        let service = direct(protocol, endpoint, "labels = { instance = 'a', zone = 'z' }");
        let mut gpupipe = Gpupipe::run(&(service + &relay(REMOTE_WRITE_IN, DISCARD)));
        assert_typed(&gpupipe, &backend);
        let resource = format!("{:?}", backend.export().resource_metrics[0].resource);
        assert_contains(&resource, &["service.name", "service.instance.id", "\"a\"", "zone"]);
        assert_eq!(gpupipe.self_metric("gpupipe_telemetry_failures_total"), 0.0);
        gpupipe.process.signal("TERM");
        assert_eq!(gpupipe.process.exit_code(), Some(0));
        backend.clear();
    }
}

#[test]
fn direct_pushes_go_on_while_a_queue_is_full_and_after_an_outage() {
    let (stuck, backend) = (Backend::start(), Backend::start());
    stuck.refuse_with(Some(503));
    backend.refuse_with(Some(401));
    let service = direct("http", &backend.url, "headers = { x-token = 'secret' }");
    let exporter = stuck.remote_write() + "max_queue_size = '64KiB'\n";
    let gpupipe = Gpupipe::run(&(service + &relay(REMOTE_WRITE_IN, &exporter)));
    assert_eq!(gpupipe.process.logged(": HTTP 401 "), "Unauthorized");
    backend.refuse_with(None);

    let url = gpupipe.remote_write_url();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut sample = || Sample::new(&format!("m id={}", rng.u64(..)), now_millis(), rng.f64());
    becomes(
        || write(&url, &std::iter::repeat_with(&mut sample).take(2000).collect::<Vec<_>>()),
        503,
    );
    backend.clear();
    let received = gpupipe.self_metric("gpupipe_points_received_total");
    let pushed = |selector| numbers(&backend.export()).current(selector).into_values().sum::<f64>();
    becomes(|| pushed("gpupipe_points_received_total receiver=in"), received);
    assert!(pushed("gpupipe_telemetry_failures_total") > 0.0 && received > 0.0);
    assert_eq!(backend.requests()[0].headers["x-token"], "secret");
    assert!(!gpupipe.process.log().contains("secret"));
}

#[test]
fn a_series_that_appears_later_is_pushed_too() {
    let backend = Backend::start();
    let gpupipe =
        Gpupipe::run(&(direct("http", &backend.url, "") + &relay(REMOTE_WRITE_IN, DISCARD)));
    let pushed = |selector| numbers(&backend.export()).history(selector);
    becomes(|| pushed("gpupipe_points_received_total"), "0");
    write(&gpupipe.remote_write_url(), &[Sample::new("m", -1, 1.0)]);
    becomes(|| pushed("gpupipe_points_dropped_total reason=bad_timestamp").ends_with('1'), true);
}

/// Tests that TLS and a bearer token work for pushes of gpupipe's own metrics, and for scrapes of
/// discovered targets. The pushes go to a gateway that serves them on a page. Another gpupipe finds
/// that page's address in a file, and scrapes it.
#[test]
fn direct_pushes_and_discovered_targets_use_tls_and_a_token() {
    let pki = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (cert, key) = (pki.cert.pem(), pki.signing_key.serialize_pem());
    let files = [("cert.pem", &*cert), ("key.pem", &*key)];
    let token = "auth = { bearer_token = 't0ken' }";
    let server = format!("tls = {{ cert_file = 'cert.pem', key_file = 'key.pem' }}\n{token}");
    let client = format!("tls = {{ ca_file = 'cert.pem' }}\n{token}");
    let page = format!("[exporters.out]\ntype = 'prometheus'\nlisten = '127.0.0.1:0'\n{server}");
    let gateway = Gpupipe::run_with(&relay(&format!("{OTLP_IN}\n{server}"), &page), &files);
    let _senders = ["grpc", "http"].map(|protocol| {
        let endpoint =
            format!("https://{}", gateway.process.logged(&format!("OTLP/{protocol} on ")));
        let keys = format!("labels = {{ instance = '{protocol}' }}\n{client}");
        Gpupipe::run_with(
            &(direct(protocol, &endpoint, &keys) + &relay(REMOTE_WRITE_IN, DISCARD)),
            &files,
        )
    });

    let backend = Backend::start();
    let address = gateway.process.logged("serving https://").replace("/metrics", "");
    let targets = format!("[{{targets: ['{address}'], labels: {{__scheme__: https}}}}]");
    let receiver = format!(
        "type = 'scrape'\ninterval = '100ms'\ntimeout = '30s'\nfile_sd = ['t.yml']\nhonor_labels = true\n{client}"
    );
    let _scraper = Gpupipe::run_with(
        &relay(&receiver, &backend.remote_write()),
        &[files[0], ("t.yml", &targets)],
    );
    becomes(
        || backend.samples().lines("gpupipe_telemetry_failures_total", "job instance"),
        ["gpupipe grpc 0", "gpupipe http 0"],
    );
}
