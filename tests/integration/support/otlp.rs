//! Sends OTLP requests and compares them point by point, using `opentelemetry-proto`'s types.

use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
pub(crate) use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsServiceRequest as Export, ExportMetricsServiceResponse as ExportResponse,
};
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{
    Metric, ResourceMetrics, ScopeMetrics, number_data_point,
};
use prost::Message;

use super::sample::{STALE, Sample, Samples, labels};

pub(crate) const PROTOBUF: [(&str, &str); 1] = [("content-type", "application/x-protobuf")];
pub(crate) const JSON: [(&str, &str); 1] = [("content-type", "application/json")];

/// One cumulative metric of each type, in OTLP/JSON. `@now@` is a placeholder for the timestamp.
const EVERY_TYPE: &str = include_str!("every_type.json");

pub(crate) fn every_type_json(millis: i64) -> String {
    EVERY_TYPE.replace("@now@", &format!("{millis}000000"))
}

pub(crate) fn send_http(url: &str, export: &Export) -> ExportResponse {
    let (status, body) = super::post(url, &PROTOBUF, &export.encode_to_vec());
    assert_eq!(status, 200, "{}", body.escape_ascii());
    ExportResponse::decode(&*body).unwrap()
}

pub(crate) fn send_grpc(url: &str, export: &Export) -> Result<ExportResponse, tonic::Status> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let mut client = MetricsServiceClient::connect(url.to_owned()).await.unwrap();
        client.export(export.clone()).await.map(tonic::Response::into_inner)
    })
}

/// One point with its resource, scope and metric. Equality compares the encoded bytes, so that a
/// NaN equals itself.
#[derive(Debug)]
pub(crate) struct FlatPoint(pub ResourceMetrics);

impl PartialEq for FlatPoint {
    fn eq(&self, other: &Self) -> bool {
        self.0.encode_to_vec() == other.0.encode_to_vec()
    }
}

fn sort(attributes: &mut [KeyValue]) {
    attributes.sort_by(|a, b| a.key.cmp(&b.key));
}

/// Splits a metric into one metric for each point, with sorted attributes.
fn split(mut metric: Metric) -> Vec<Metric> {
    sort(&mut metric.metadata);
    macro_rules! split {
        ($($variant:ident)*) => {
            match metric.data.take() {
                $(Some(Data::$variant(mut data)) => {
                    let points = std::mem::take(&mut data.data_points).into_iter();
                    points.map(|mut point| {
                        sort(&mut point.attributes);
                        let mut data = data.clone();
                        data.data_points.push(point);
                        Metric { data: Some(Data::$variant(data)), ..metric.clone() }
                    })
                    .collect()
                })*
                None => Vec::new(),
            }
        };
    }
    split!(Gauge Sum Histogram ExponentialHistogram Summary)
}

/// Lists every point of a request in a fixed order, for comparison. OTLP gives no meaning to the
/// grouping of points, nor to the order of a series' attributes.
pub(crate) fn flatten(export: &Export) -> Vec<FlatPoint> {
    let mut points = Vec::new();
    for mut resource in export.resource_metrics.clone() {
        if let Some(resource) = &mut resource.resource {
            sort(&mut resource.attributes);
        }
        for mut scope in std::mem::take(&mut resource.scope_metrics) {
            if let Some(scope) = &mut scope.scope {
                sort(&mut scope.attributes);
            }
            for metric in std::mem::take(&mut scope.metrics).into_iter().flat_map(split) {
                let scope_metrics = vec![ScopeMetrics { metrics: vec![metric], ..scope.clone() }];
                points.push(FlatPoint(ResourceMetrics { scope_metrics, ..resource.clone() }));
            }
        }
    }
    points.sort_by_cached_key(|point| point.0.encode_to_vec());
    points
}

pub(crate) fn metrics(export: &Export) -> impl Iterator<Item = &Metric> {
    let scopes = export.resource_metrics.iter().flat_map(|resource| &resource.scope_metrics);
    scopes.flat_map(|scope| &scope.metrics)
}

/// Converts a request's gauges and sums to samples. Point attributes that are strings become
/// labels.
pub(crate) fn numbers(export: &Export) -> Samples {
    let mut samples = Vec::new();
    for metric in metrics(export) {
        let points = match &metric.data {
            Some(Data::Gauge(gauge)) => &gauge.data_points,
            Some(Data::Sum(sum)) => &sum.data_points,
            _ => continue,
        };
        for point in points {
            let mut labels = labels(&metric.name);
            for KeyValue { key, value, .. } in &point.attributes {
                if let Some(AnyValue { value: Some(any_value::Value::StringValue(text)) }) = value {
                    labels.insert(key.clone(), text.clone());
                }
            }
            let value = match point.value {
                _ if point.flags & 1 == 1 => STALE,
                Some(number_data_point::Value::AsDouble(value)) => value,
                Some(number_data_point::Value::AsInt(value)) => value as f64,
                None => panic!("{point:?} has no value"),
            };
            let millis = (point.time_unix_nano / 1_000_000) as i64;
            samples.push(Sample { labels, millis, value });
        }
    }
    Samples(samples)
}
