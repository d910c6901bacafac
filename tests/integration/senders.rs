//! Tests the receivers with real senders: Prometheus, the Collector and the OpenTelemetry SDK.

use opentelemetry::KeyValue;
use opentelemetry::metrics::MeterProvider;
use opentelemetry_otlp::{
    Compression, MetricExporter, Protocol, WithExportConfig, WithTonicConfig,
};
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;

use crate::support::backend::{Backend, OTLP_IN, REMOTE_WRITE_IN, TEXT, relay};
use crate::support::otlp::{JSON, every_type_json, flatten, metrics, numbers};
use crate::support::peers::{Collector, Prometheus};
use crate::support::process::Gpupipe;
use crate::support::{becomes, post};

#[test]
fn prometheus_sends_samples_stale_markers_and_metadata() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&relay(REMOTE_WRITE_IN, &backend.otlp()));
    let energy =
        "# HELP energy_total Energy.\n# TYPE energy_total counter\nenergy_total{gpu=\"0\"} 12.5\n";
    backend.serve("/metrics", TEXT, format!("{energy}brief 1\n"));
    let config = format!(
        "scrape_configs: [{{job_name: gpu, scrape_interval: 200ms, static_configs: [{{targets: ['{}']}}]}}]\n\
         remote_write: [{{url: '{}', queue_config: {{batch_send_deadline: 100ms}}, metadata_config: {{send_interval: 200ms}}}}]",
        &backend.url["http://".len()..],
        gpupipe.remote_write_url()
    );
    let Some(_prometheus) = Prometheus::start(&config) else { return };

    let history = |series| numbers(&backend.export()).history(series);
    becomes(|| history("brief job=gpu"), "1");
    backend.serve("/metrics", TEXT, energy);
    becomes(|| history("brief job=gpu"), "1 stale");
    assert_eq!(history("energy_total job=gpu gpu=0"), "12.5");
    let is_described = || {
        metrics(&backend.export()).any(|metric| {
            metric.description == "Energy."
                && matches!(&metric.data, Some(Data::Sum(sum)) if sum.is_monotonic)
        })
    };
    becomes(is_described, true);
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total"), 0.0);
}

#[test]
fn the_collector_sends_every_type_over_every_transport() {
    let (backend, direct) = (Backend::start(), Backend::start());
    let gpupipe = Gpupipe::run(&relay(OTLP_IN, &backend.otlp()));
    let feed = |collector: &Collector| {
        let url = format!("{}/v1/metrics", collector.http);
        assert_eq!(post(&url, &JSON, every_type_json(1).as_bytes()).0, 200);
    };
    let Some(collector) = Collector::forwarding_to(&direct.url) else { return };
    feed(&collector);
    assert_eq!(flatten(&direct.export()).len(), 5);

    let grpc = format!("endpoint: '{}', tls: {{insecure: true}}", gpupipe.otlp_grpc_url());
    let http = format!("metrics_endpoint: '{}'", gpupipe.otlp_http_url());
    for (kind, settings) in [
        ("otlp_grpc", format!("{grpc}, compression: gzip")),
        ("otlp_grpc", format!("{grpc}, compression: none")),
        ("otlp_http", format!("{http}, compression: gzip")),
        ("otlp_http", format!("{http}, compression: gzip, encoding: json")),
        ("otlp_http", format!("{http}, compression: none, encoding: json")),
    ] {
        backend.clear();
        feed(&Collector::start(kind, &settings).unwrap());
        becomes(|| flatten(&backend.export()), flatten(&direct.export()));
    }
}

#[test]
fn the_sdk_sends_over_every_transport() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&relay(OTLP_IN, &backend.remote_write()));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let grpc = runtime.block_on(async {
        let builder = MetricExporter::builder().with_tonic().with_compression(Compression::Gzip);
        builder.with_endpoint(gpupipe.otlp_grpc_url()).build()
    });
    let http = |protocol| {
        let builder = MetricExporter::builder().with_http().with_protocol(protocol);
        builder.with_endpoint(gpupipe.otlp_http_url()).build()
    };

    for (job, exporter) in [
        ("grpc", grpc),
        ("protobuf", http(Protocol::HttpBinary)),
        ("json", http(Protocol::HttpJson)),
    ] {
        let provider = SdkMeterProvider::builder()
            .with_resource(Resource::builder_empty().with_service_name(job).build())
            .with_periodic_exporter(exporter.unwrap())
            .build();
        let meter = provider.meter("test");
        let gpu = [KeyValue::new("hw.id", 3)];
        meter.f64_gauge("hw.power").with_unit("W").build().record(409.5, &gpu);
        meter.u64_counter("hw.energy").with_unit("J").build().add(7, &gpu);
        meter.i64_up_down_counter("jobs").build().add(-2, &gpu);
        let steps =
            meter.f64_histogram("step").with_unit("s").with_boundaries(vec![1.0, 2.5]).build();
        for seconds in [0.5, 2.0, 9.0] {
            steps.record(seconds, &gpu);
        }
        provider.shutdown().unwrap();

        for (series, value) in [
            ("hw_power_watts", "409.5"),
            ("hw_energy_joules_total", "7"),
            ("jobs", "-2"),
            ("step_seconds_bucket le=1", "1"),
            ("step_seconds_bucket le=2.5", "2"),
            ("step_seconds_bucket le=+Inf", "3"),
            ("step_seconds_sum", "11.5"),
            ("step_seconds_count", "3"),
        ] {
            becomes(|| backend.samples().history(&format!("{series} job={job} hw_id=3")), value);
        }
    }
}
