//! What the budget can do with a point.

/// What became of a point. As an error, it says why a series got no slot or no fold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    /// The point went out unchanged.
    Passed,
    /// The point was combined with other series' points into a fold.
    Folded,
    /// The point was folded although `overflow` is `report`, because a fold made before a reload
    /// still has its series.
    FoldedUnderReport,
    /// The point's series did not fit within `max_series`.
    OverTotalLimit,
    /// The point's series did not fit within its tenant's limit.
    OverTenantLimit,
    /// The point's series did not fit within `max_new_per_hour`.
    OverChurnLimit,
    /// There was no memory for the point's series.
    StoreFull,
    /// The point cannot be added to other points, like a summary's quantile or a counter's NaN.
    Unfoldable,
    /// The point's timestamp is over ten minutes ahead of gpupipe's clock.
    TooFarAhead,
}

impl Outcome {
    pub(super) const ALL: [Self; 9] = [
        Self::Passed,
        Self::Folded,
        Self::FoldedUnderReport,
        Self::OverTotalLimit,
        Self::OverTenantLimit,
        Self::OverChurnLimit,
        Self::StoreFull,
        Self::Unfoldable,
        Self::TooFarAhead,
    ];

    /// Whether a point with this outcome goes out.
    #[inline]
    pub(super) fn goes_out(self, is_report_only: bool) -> bool {
        if is_report_only { self != Self::FoldedUnderReport } else { self == Self::Passed }
    }

    /// The outcome's label value in gpupipe's own metrics. A limit is named by its config key.
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Folded | Self::FoldedUnderReport => "folded",
            Self::OverTotalLimit => "max_series",
            Self::OverTenantLimit => "max_series_per_tenant",
            Self::OverChurnLimit => "max_new_per_hour",
            Self::StoreFull => "store_full",
            Self::Unfoldable => "unfoldable",
            Self::TooFarAhead => "too_far_ahead",
        }
    }
}
