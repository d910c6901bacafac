//! OTLP's four kinds of data point message, and the field numbers in which they differ.
use gpupipe_model::Kind;

/// The numbers of the fields that all kinds of point have, but number differently.
#[derive(Clone, Copy)]
pub(super) struct FieldNumbers {
    pub attributes: u8,
    pub flags: u8,
    /// The field number of the point's exemplars. It is `None` for a summary, which has none.
    pub exemplars: Option<u8>,
}

/// A kind of data point message.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum PointKind {
    Number,
    Histogram,
    Exponential,
    Summary,
}

impl PointKind {
    /// The kind of point that a metric of this kind has.
    pub(super) fn of(kind: Kind) -> Self {
        match kind {
            Kind::Gauge | Kind::Sum { .. } | Kind::Prometheus(_) => Self::Number,
            Kind::Histogram(_) => Self::Histogram,
            Kind::ExponentialHistogram(_) => Self::Exponential,
            Kind::Summary => Self::Summary,
        }
    }

    #[inline]
    pub(super) fn field_numbers(self) -> FieldNumbers {
        match self {
            Self::Number => FieldNumbers { attributes: 7, flags: 8, exemplars: Some(5) },
            Self::Histogram => FieldNumbers { attributes: 9, flags: 10, exemplars: Some(8) },
            Self::Exponential => FieldNumbers { attributes: 1, flags: 10, exemplars: Some(11) },
            Self::Summary => FieldNumbers { attributes: 7, flags: 8, exemplars: None },
        }
    }
}
