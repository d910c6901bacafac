//! The messages and fields of opentelemetry-proto's metrics request, as tables.

use Type::{Bool, Bytes, Double, Fixed64, Id, Int64, Message, Sfixed64, Sint32, Text, Uint32};

/// The fields of one message.
pub(super) type Schema = [Field];

/// A field's protobuf type, which decides its JSON form.
#[derive(Clone, Copy)]
pub(super) enum Type {
    /// A nested message. Its schema is behind a function, because messages refer to each other in a
    /// cycle.
    Message(fn() -> &'static Schema),
    Text,
    Bytes,
    /// A trace or span id: bytes that JSON writes in hexadecimal.
    Id,
    Bool,
    Temporality,
    Uint32,
    Sint32,
    Uint64,
    Int64,
    Fixed64,
    Sfixed64,
    Double,
}

pub(super) struct Field {
    pub number: u8,
    pub name: &'static str,
    pub kind: Type,
    pub repeated: bool,
}

const fn one(number: u8, name: &'static str, kind: Type) -> Field {
    Field { number, name, kind, repeated: false }
}

const fn many(number: u8, name: &'static str, kind: Type) -> Field {
    Field { number, name, kind, repeated: true }
}

const fn attributes(number: u8, name: &'static str) -> Field {
    many(number, name, Message(|| KEY_VALUE))
}

const fn exemplars(number: u8) -> Field {
    many(number, "exemplars", Message(|| EXEMPLAR))
}

const START: Field = one(2, "startTimeUnixNano", Fixed64);
const TIME: Field = one(3, "timeUnixNano", Fixed64);
const COUNT: Field = one(4, "count", Fixed64);
const SUM: Field = one(5, "sum", Double);
const TEMPORALITY: Field = one(2, "aggregationTemporality", Type::Temporality);
const SCHEMA_URL: Field = one(3, "schemaUrl", Text);

pub(super) static REQUEST: &Schema = &[many(1, "resourceMetrics", Message(|| RESOURCE_METRICS))];

static RESOURCE_METRICS: &Schema = &[
    one(1, "resource", Message(|| RESOURCE)),
    many(2, "scopeMetrics", Message(|| SCOPE_METRICS)),
    SCHEMA_URL,
];

static RESOURCE: &Schema = &[
    attributes(1, "attributes"),
    one(2, "droppedAttributesCount", Uint32),
    many(3, "entityRefs", Message(|| ENTITY_REF)),
];

static ENTITY_REF: &Schema = &[
    one(1, "schemaUrl", Text),
    one(2, "type", Text),
    many(3, "idKeys", Text),
    many(4, "descriptionKeys", Text),
];

static SCOPE_METRICS: &Schema =
    &[one(1, "scope", Message(|| SCOPE)), many(2, "metrics", Message(|| METRIC)), SCHEMA_URL];

static SCOPE: &Schema = &[
    one(1, "name", Text),
    one(2, "version", Text),
    attributes(3, "attributes"),
    one(4, "droppedAttributesCount", Uint32),
];

static METRIC: &Schema = &[
    one(1, "name", Text),
    one(2, "description", Text),
    one(3, "unit", Text),
    one(5, "gauge", Message(|| GAUGE)),
    one(7, "sum", Message(|| SUM_DATA)),
    one(9, "histogram", Message(|| HISTOGRAM)),
    one(10, "exponentialHistogram", Message(|| EXPONENTIAL)),
    one(11, "summary", Message(|| SUMMARY)),
    attributes(12, "metadata"),
];

static GAUGE: &Schema = &[many(1, "dataPoints", Message(|| NUMBER_POINT))];

static SUM_DATA: &Schema =
    &[many(1, "dataPoints", Message(|| NUMBER_POINT)), TEMPORALITY, one(3, "isMonotonic", Bool)];

static HISTOGRAM: &Schema = &[many(1, "dataPoints", Message(|| HISTOGRAM_POINT)), TEMPORALITY];

static EXPONENTIAL: &Schema = &[many(1, "dataPoints", Message(|| EXPONENTIAL_POINT)), TEMPORALITY];

static SUMMARY: &Schema = &[many(1, "dataPoints", Message(|| SUMMARY_POINT))];

static NUMBER_POINT: &Schema = &[
    START,
    TIME,
    one(4, "asDouble", Double),
    exemplars(5),
    one(6, "asInt", Sfixed64),
    attributes(7, "attributes"),
    one(8, "flags", Uint32),
];

static HISTOGRAM_POINT: &Schema = &[
    START,
    TIME,
    COUNT,
    SUM,
    many(6, "bucketCounts", Fixed64),
    many(7, "explicitBounds", Double),
    exemplars(8),
    attributes(9, "attributes"),
    one(10, "flags", Uint32),
    one(11, "min", Double),
    one(12, "max", Double),
];

static EXPONENTIAL_POINT: &Schema = &[
    attributes(1, "attributes"),
    START,
    TIME,
    COUNT,
    SUM,
    one(6, "scale", Sint32),
    one(7, "zeroCount", Fixed64),
    one(8, "positive", Message(|| BUCKETS)),
    one(9, "negative", Message(|| BUCKETS)),
    one(10, "flags", Uint32),
    exemplars(11),
    one(12, "min", Double),
    one(13, "max", Double),
    one(14, "zeroThreshold", Double),
];

static BUCKETS: &Schema = &[one(1, "offset", Sint32), many(2, "bucketCounts", Type::Uint64)];

static SUMMARY_POINT: &Schema = &[
    START,
    TIME,
    COUNT,
    SUM,
    many(6, "quantileValues", Message(|| QUANTILE)),
    attributes(7, "attributes"),
    one(8, "flags", Uint32),
];

static QUANTILE: &Schema = &[one(1, "quantile", Double), one(2, "value", Double)];

static EXEMPLAR: &Schema = &[
    one(2, "timeUnixNano", Fixed64),
    one(3, "asDouble", Double),
    one(4, "spanId", Id),
    one(5, "traceId", Id),
    one(6, "asInt", Sfixed64),
    attributes(7, "filteredAttributes"),
];

static KEY_VALUE: &Schema = &[one(1, "key", Text), one(2, "value", Message(|| ANY_VALUE))];

static ANY_VALUE: &Schema = &[
    one(1, "stringValue", Text),
    one(2, "boolValue", Bool),
    one(3, "intValue", Int64),
    one(4, "doubleValue", Double),
    one(5, "arrayValue", Message(|| ARRAY)),
    one(6, "kvlistValue", Message(|| KEY_VALUE_LIST)),
    one(7, "bytesValue", Bytes),
];

static ARRAY: &Schema = &[many(1, "values", Message(|| ANY_VALUE))];

static KEY_VALUE_LIST: &Schema = &[attributes(1, "values")];
