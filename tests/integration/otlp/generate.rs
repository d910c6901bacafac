//! Generates valid OTLP requests that use every field. Strings come from small pools, so that
//! series repeat and share parts.

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::*;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::*;
use opentelemetry_proto::tonic::resource::v1::Resource;
use proptest::collection::{btree_map, vec};
use proptest::option::of;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::otlp::Export;

fn text() -> impl Strategy<Value = String> {
    select(&["", "a", "b.c", "é\"\n", "__name__"][..]).prop_map(String::from)
}

/// Any double except a NaN with a payload, which JSON cannot carry.
fn double() -> impl Strategy<Value = f64> {
    prop_oneof![any::<f64>(), select(&[0.0, 1.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY][..])]
}

fn value() -> BoxedStrategy<Option<AnyValue>> {
    let leaf = prop_oneof![
        Just(None),
        text().prop_map(Value::StringValue).prop_map(Some),
        any::<bool>().prop_map(Value::BoolValue).prop_map(Some),
        any::<i64>().prop_map(Value::IntValue).prop_map(Some),
        double().prop_map(Value::DoubleValue).prop_map(Some),
        vec(any::<u8>(), 0..4).prop_map(Value::BytesValue).prop_map(Some),
    ];
    let nested = leaf.prop_map(|value| AnyValue { value }).prop_recursive(2, 6, 2, |inner| {
        let pair = (text(), of(inner.clone())).prop_map(key_value);
        prop_oneof![
            vec(inner, 0..3).prop_map(|values| Value::ArrayValue(ArrayValue { values })),
            vec(pair, 0..3).prop_map(|values| Value::KvlistValue(KeyValueList { values })),
        ]
        .prop_map(|value| AnyValue { value: Some(value) })
    });
    proptest::option::weighted(0.9, nested).boxed()
}

fn key_value((key, value): (String, Option<AnyValue>)) -> KeyValue {
    KeyValue { key, value, ..KeyValue::default() }
}

fn attributes() -> BoxedStrategy<Vec<KeyValue>> {
    let pairs = btree_map(text(), value(), 0..3);
    pairs
        .prop_map(|pairs| pairs.into_iter().map(key_value).collect::<Vec<_>>())
        .prop_shuffle()
        .boxed()
}

fn exemplars() -> BoxedStrategy<Vec<Exemplar>> {
    let value = prop_oneof![
        double().prop_map(exemplar::Value::AsDouble),
        any::<i64>().prop_map(exemplar::Value::AsInt)
    ];
    let exemplar = (
        attributes(),
        any::<u64>(),
        of(value),
        any::<Option<[u8; 8]>>(),
        any::<Option<[u8; 16]>>(),
    );
    let exemplar =
        exemplar.prop_map(|(filtered_attributes, time_unix_nano, value, span, trace)| Exemplar {
            filtered_attributes,
            time_unix_nano,
            value,
            span_id: span.map(Vec::from).unwrap_or_default(),
            trace_id: trace.map(Vec::from).unwrap_or_default(),
        });
    vec(exemplar, 0..2).boxed()
}

/// A strategy for points of one type. It generates the fields common to all types, and the caller
/// lists the rest.
macro_rules! points {
    ($point:ident { $($field:ident: $strategy:expr),* $(,)? }) => {{
        let common = (attributes(), prop_oneof![Just(0), any::<u64>()], 1..=u64::MAX, select(&[0, 0, 1, u32::MAX][..]));
        let point = (common, ($($strategy,)*)).prop_map(
            |((attributes, start_time_unix_nano, time_unix_nano, flags), ($($field,)*))| {
                $point { attributes, start_time_unix_nano, time_unix_nano, flags, $($field),* }
            },
        );
        vec(point, 0..3).boxed()
    }};
}

fn data() -> BoxedStrategy<Data> {
    let number = prop_oneof![
        double().prop_map(number_data_point::Value::AsDouble),
        any::<i64>().prop_map(number_data_point::Value::AsInt)
    ];
    let numbers = points!(NumberDataPoint { value: of(number), exemplars: exemplars() });
    let histograms = points!(HistogramDataPoint {
        count: any::<u64>(),
        sum: of(double()),
        min: of(double()),
        max: of(double()),
        bucket_counts: vec(any::<u64>(), 0..20),
        explicit_bounds: vec(double(), 19),
        exemplars: exemplars(),
    });
    let buckets = || {
        let buckets = (any::<i32>(), vec(any::<u64>(), 0..20));
        of(buckets.prop_map(|(offset, bucket_counts)| exponential_histogram_data_point::Buckets {
            offset,
            bucket_counts,
        }))
    };
    let exponentials = points!(ExponentialHistogramDataPoint {
        count: any::<u64>(),
        sum: of(double()),
        min: of(double()),
        max: of(double()),
        scale: any::<i32>(),
        zero_count: any::<u64>(),
        zero_threshold: double(),
        positive: buckets(),
        negative: buckets(),
        exemplars: exemplars(),
    });
    let quantile = (double(), double())
        .prop_map(|(quantile, value)| summary_data_point::ValueAtQuantile { quantile, value });
    let summaries = points!(SummaryDataPoint {
        count: any::<u64>(),
        sum: double(),
        quantile_values: vec(quantile, 0..3)
    });

    prop_oneof![
        numbers.clone().prop_map(|data_points| Data::Gauge(Gauge { data_points })),
        (numbers, 0..4, any::<bool>()).prop_map(
            |(data_points, aggregation_temporality, is_monotonic)| {
                Data::Sum(Sum { data_points, aggregation_temporality, is_monotonic })
            }
        ),
        (histograms, 0..4).prop_map(|(mut data_points, aggregation_temporality)| {
            for point in &mut data_points {
                point.explicit_bounds.truncate(point.bucket_counts.len().saturating_sub(1));
            }
            Data::Histogram(Histogram { data_points, aggregation_temporality })
        }),
        (exponentials, 0..4).prop_map(|(data_points, aggregation_temporality)| {
            Data::ExponentialHistogram(ExponentialHistogram {
                data_points,
                aggregation_temporality,
            })
        }),
        summaries.prop_map(|data_points| Data::Summary(Summary { data_points })),
    ]
    .boxed()
}

pub(crate) fn export() -> BoxedStrategy<Export> {
    let metric = (text(), text(), text(), attributes(), data()).prop_map(
        |(name, description, unit, metadata, data)| Metric {
            name,
            description,
            unit,
            metadata,
            data: Some(data),
        },
    );
    let scope = (text(), text(), attributes(), 0..2u32).prop_map(
        |(name, version, attributes, dropped_attributes_count)| InstrumentationScope {
            name,
            version,
            attributes,
            dropped_attributes_count,
        },
    );
    let scope_metrics = (of(scope), vec(metric, 0..4), text())
        .prop_map(|(scope, metrics, schema_url)| ScopeMetrics { scope, metrics, schema_url });
    let entity = (text(), text(), vec(text(), 0..2), vec(text(), 0..2)).prop_map(
        |(schema_url, r#type, id_keys, description_keys)| EntityRef {
            schema_url,
            r#type,
            id_keys,
            description_keys,
        },
    );
    let resource = (attributes(), 0..2u32, vec(entity, 0..2)).prop_map(
        |(attributes, dropped_attributes_count, entity_refs)| Resource {
            attributes,
            dropped_attributes_count,
            entity_refs,
        },
    );
    let resource_metrics = (of(resource), vec(scope_metrics, 1..3), text()).prop_map(
        |(resource, scope_metrics, schema_url)| ResourceMetrics {
            resource,
            scope_metrics,
            schema_url,
        },
    );
    vec(resource_metrics, 0..4).prop_map(|resource_metrics| Export { resource_metrics }).boxed()
}
