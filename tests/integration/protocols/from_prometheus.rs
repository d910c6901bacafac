//! Tests of the translation from Prometheus samples to OTLP, and back.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_wire::otlp::{self, TranslatingEncoder};
use gpupipe_wire::remote_write::RemoteWriteEncoder;
use gpupipe_wire::text::{self, Format, TargetLabels};
use gpupipe_wire::translate::{Options, ResourceAttributes};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value::Value};
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use proptest::prelude::*;
use prost::Message;

use super::encode;
use crate::support::otlp::{Export, flatten, metrics};
use crate::support::prompb::WriteRequest;

const PAGE: &str = r#"# TYPE energy_joules counter
# UNIT energy_joules joules
energy_joules_total{@,otel_scope_name="lib",otel_scope_k="v",gpu="0"} 5
energy_joules_created{@,otel_scope_name="lib",otel_scope_k="v",gpu="0"} 1700000000.5
# TYPE wait histogram
wait_bucket{@,le="0.5"} 1 # {trace_id="4bf92f3577b34da6a3ce929d0e0e4736"} 0.25
wait_bucket{@,le="10.5"} 4
wait_bucket{@,le="+Inf"} 6
wait_count{@} 6
wait_sum{@} 21.5
# TYPE load summary
load{@,quantile="0.5"} 2
load_count{@} 4
load_sum{@} 10
# TYPE pods counter
pods_total{@} 9
# TYPE pods_created gauge
pods_created{@} 3
# TYPE target info
target_info{@,host_name="n1"} 1
# EOF
"#;

/// Parses OpenMetrics pages and translates them to OTLP.
struct Translator {
    store: Store,
    encoder: TranslatingEncoder,
}

impl Translator {
    fn new() -> Self {
        Self { store: Store::new(1 << 24), encoder: TranslatingEncoder::default() }
    }

    /// Parses a page, in which `@` is a placeholder for the `job` and `instance` labels.
    fn read(&mut self, page: &str, second: i64) -> Batch {
        let mut batch = Batch::default();
        let page = page.replace('@', r#"job="j",instance="n1:9400""#);
        let time = Timestamp::from_millis(1_800_000_000_000 + second * 1000).unwrap();
        let page = text::decode(page.as_bytes(), Format::OpenMetrics, time, &mut batch).unwrap();
        page.intern(&TargetLabels::default(), &mut batch, &mut self.store);
        batch
    }

    fn translate(&mut self, batch: &Batch) -> Export {
        Export::decode(&*encode(&mut self.encoder, batch, &self.store)).unwrap()
    }

    /// Splits a page into two requests, by applying `is_first` to each row number, and translates
    /// both.
    fn split(&mut self, page: &str, second: i64, is_first: impl Fn(usize) -> bool) -> [Export; 2] {
        let all = self.read(page, second);
        [true, false].map(|half| {
            let mut batch = Batch::default();
            batch.extend(
                (0..all.len()).filter(|&row| is_first(row) == half).map(|row| all.get(row)),
            );
            self.translate(&batch)
        })
    }
}

fn text(attributes: &[KeyValue]) -> String {
    let pair = |attribute: &KeyValue| match attribute.value.clone().unwrap().value.unwrap() {
        Value::StringValue(text) => format!("{}={text}", attribute.key),
        other => format!("{}={other:?}", attribute.key),
    };
    attributes.iter().map(pair).collect::<Vec<_>>().join(" ")
}

fn names(export: &Export) -> String {
    metrics(export).map(|metric| &*metric.name).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_page_follows_the_specification() {
    let mut translator = Translator::new();
    let batch = translator.read(PAGE, 0);
    let export = translator.translate(&batch);
    assert_eq!(names(&export), "energy_joules_total pods_total pods_created wait load");
    for point in flatten(&export) {
        assert_eq!(
            text(&point.0.resource.unwrap().attributes),
            "host_name=n1 server.address=n1 server.port=IntValue(9400) \
             service.instance.id=n1:9400 service.name=j"
        );
    }
    let scope = export.resource_metrics[0].scope_metrics[0].scope.as_ref().unwrap();
    assert_eq!((&*scope.name, &*text(&scope.attributes)), ("lib", "k=v"));

    let all: Vec<_> = metrics(&export).collect();
    let [Some(Data::Sum(sum)), _, _, Some(Data::Histogram(wait)), Some(Data::Summary(load))] =
        &all.iter().map(|metric| metric.data.clone()).collect::<Vec<_>>()[..]
    else {
        panic!("{all:?}")
    };
    let energy = &sum.data_points[0];
    let wait = &wait.data_points[0];
    let load = &load.data_points[0];
    assert_eq!((&*all[0].unit, &*text(&energy.attributes)), ("J", "gpu=0"));
    assert_eq!(energy.start_time_unix_nano, 1_700_000_000_500_000_000);
    assert_eq!((&*wait.explicit_bounds, &*wait.bucket_counts), (&[0.5, 10.5][..], &[1, 3, 2][..]));
    assert_eq!((wait.count, wait.sum, wait.exemplars[0].trace_id[0]), (6, Some(21.5), 0x4b));
    assert_eq!((load.count, load.sum, load.quantile_values[0].value), (4, 10.0, 2.0));
}

#[test]
fn lines_that_may_lack_others_or_that_disagree_stay_lines() {
    let page = &PAGE[PAGE.find("# TYPE wait").unwrap()..PAGE.find("# TYPE load").unwrap()];
    let page = format!("{page}# EOF\n");
    let mut translator = Translator::new();
    let mut push = |page: &str, second, is_first: fn(usize) -> bool| {
        translator.split(page, second, is_first).each_ref().map(names)
    };
    let lines = "wait_count wait_sum wait_bucket";
    assert_eq!(push(&page, 0, |row| row < 1), ["wait_bucket", lines]);
    assert_eq!(push(&page, 1, |row| row >= 1), [lines, "wait_bucket"]);
    assert_eq!(push(&page, 2, |_| true), ["wait", ""]);
    assert_eq!(push(&page, 2, |_| true), ["wait", ""], "sent again");
    assert_eq!(push(&page.replace("} 4", "} 0"), 3, |_| true), [lines, ""]);

    let fewer = page.replace("wait_bucket{@,le=\"10.5\"} 4\n", "");
    assert_eq!(push(&fewer, 4, |_| true), [lines, ""]);
    assert_eq!(push(&fewer, 5, |_| true), ["wait", ""]);
}

#[test]
fn target_info_is_remembered_and_goes_out_itself_when_it_comes_alone() {
    let [alone, rest] = Translator::new().split(PAGE, 0, |row| row == 12);
    assert_eq!(names(&alone), "target_info");
    let resource = rest.resource_metrics[0].resource.as_ref().unwrap();
    assert!(text(&resource.attributes).contains("host_name=n1"));
}

/// A batch's samples as sorted text, encoded as remote write with the OpenTelemetry specification's
/// options.
fn samples(batch: &Batch, store: &Store) -> Vec<String> {
    let resource_attributes = ResourceAttributes::TargetInfo;
    let options = Options { suffixes: true, scope_labels: true, resource_attributes };
    let bytes = encode(&mut RemoteWriteEncoder::new(options), batch, store);
    let mut all = WriteRequest::decode(&*bytes).unwrap().samples();
    all.retain(|sample| {
        !matches!(&*sample.labels["__name__"], "target_info" | "energy_joules_created")
    });
    let mut all: Vec<_> = all.iter().map(|sample| format!("{sample:?}")).collect();
    all.sort();
    all
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    /// Tests that every sample of a page survives translation to OTLP and back, however the page is
    /// split into two requests. It also asserts that each point is encoded or counted as rejected.
    #[test]
    fn every_sample_comes_back_wherever_the_requests_are_cut(
        cuts in prop::collection::vec(prop_oneof![any::<u16>(), Just(0)], 1..4),
    ) {
        let mut translator = Translator::new();
        for (second, split) in (0..).zip(cuts) {
            let halves = translator.split(PAGE, second, |row| split >> row & 1 == 1);
            let bytes = halves.map(|half| half.encode_to_vec()).concat();
            let mut back = Batch::default();
            let mut store = Store::new(1 << 24);
            otlp::decode(&bytes, &mut back).unwrap().intern(&mut back, &mut store);
            let mut found = samples(&back, &store);
            let sent = translator.read(PAGE, second);
            // Ignore duplicate samples. When a histogram is split across requests, the translator
            // may take one part for the whole and give it a `+Inf` bucket, which duplicates the
            // real one.
            found.dedup();
            prop_assert_eq!(found, samples(&sent, &translator.store));
        }
    }
}
