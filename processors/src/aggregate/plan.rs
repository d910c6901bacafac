//! The decision that is made once for each input series, and then applied to all of its samples.

/// What to do with the samples of one input series.
#[derive(Clone, Copy)]
pub(super) enum Plan {
    /// No rule matches the series.
    Unmatched,
    /// A rule matches the series, but none of the rule's outputs applies to its metric type.
    Unsupported,
    /// The series is aggregated, as the member with this index.
    Member(u32),
}

/// A [`Plan`] in four bytes, since one is stored for every series that passes the processor.
#[derive(Clone, Copy)]
pub(super) struct PackedPlan(u32);

impl PackedPlan {
    const UNMATCHED: u32 = u32::MAX;
    const UNSUPPORTED: u32 = u32::MAX - 1;

    pub(super) fn new(plan: Plan) -> Self {
        match plan {
            Plan::Unmatched => Self(Self::UNMATCHED),
            Plan::Unsupported => Self(Self::UNSUPPORTED),
            Plan::Member(index) => Self(index),
        }
    }

    #[inline]
    pub(super) fn unpack(self) -> Plan {
        match self.0 {
            Self::UNMATCHED => Plan::Unmatched,
            Self::UNSUPPORTED => Plan::Unsupported,
            index => Plan::Member(index),
        }
    }

    /// The index of the series' member, if the series is aggregated.
    pub(super) fn member(self) -> Option<usize> {
        match self.unpack() {
            Plan::Member(index) => Some(index as usize),
            Plan::Unmatched | Plan::Unsupported => None,
        }
    }
}
