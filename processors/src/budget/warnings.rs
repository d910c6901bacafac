//! The warnings that the budget logs when series do not fit.

use gpupipe_model::store::SeriesView;
use gpupipe_pipeline::throttle::Throttle;
use tracing::Span;

use super::config::{Config, Overflow};
use super::outcome::Outcome;
use crate::series_text::format_series;

/// The log target of the overflow warnings. Offline commands such as `preview` silence this target,
/// since their reports already show what is over the budget.
const TARGET: &str = "gpupipe::budget_overflow";

/// Logs overflow warnings. Each kind of warning has a throttle, so that no kind hides another.
pub(super) struct Warnings {
    /// The span that names the processor in the log.
    span: Span,
    limit_reached: Throttle,
    health_reserve_full: Throttle,
    totals_incomplete: Throttle,
    points_skipped: Throttle,
}

impl Warnings {
    pub(super) fn new(span: Span) -> Self {
        Self {
            span,
            limit_reached: Throttle::default(),
            health_reserve_full: Throttle::default(),
            totals_incomplete: Throttle::default(),
            points_skipped: Throttle::default(),
        }
    }

    /// Warns that folds have given up some of their points.
    pub(super) fn points_skipped(&self) {
        if self.points_skipped.allows() {
            tracing::warn!(
                parent: &self.span,
                "the memory for a backlog is full, so folded series get fewer points for it. Their \
                 totals stay right. Raise `memory_limit` or `fold_interval`"
            );
        }
    }

    /// Warns that a series got no slot. `reason` is the limit that kept the series out, or
    /// [`Outcome::Folded`] if there was room but the series belongs in a fold.
    pub(super) fn no_slot(&self, reason: Outcome, series: &SeriesView<'_>, config: &Config) {
        if config.is_protected_health_signal(series) && self.health_reserve_full.allows() {
            tracing::warn!(
                target: TARGET,
                parent: &self.span,
                "there is no room for health signals such as {}. Raise `health_reserve`",
                format_series(series)
            );
        }
        if reason == Outcome::Folded || !self.limit_reached.allows() {
            return;
        }
        let limit = match reason {
            Outcome::StoreFull => "memory_limit",
            _ => reason.label(),
        };
        let of_tenant = match config.tenant_of(series) {
            "" => String::new(),
            tenant => format!(" of {tenant:?}"),
        };
        let action = match config.overflow {
            Overflow::Fold => "are folded",
            Overflow::Drop => "are dropped",
            Overflow::Report => "would be folded",
        };
        tracing::warn!(
            target: TARGET,
            parent: &self.span,
            "`{limit}` is reached, so new series{of_tenant} {action}, such as {:?}",
            series.metric.name
        );
    }

    /// Warns that a series with no slot could not be folded either, if a setting would cure that.
    pub(super) fn no_fold(&self, reason: Outcome, series: &SeriesView<'_>, config: &Config) {
        let (resource, setting) = match reason {
            Outcome::OverTotalLimit | Outcome::OverTenantLimit => ("reserve", "fold_reserve"),
            Outcome::StoreFull => ("memory", "memory_limit"),
            _ => return,
        };
        if config.overflow == Overflow::Fold && self.totals_incomplete.allows() {
            tracing::warn!(
                target: TARGET,
                parent: &self.span,
                "the {resource} for folded series is full, so totals lack series such as {}. \
                 Raise `{setting}`",
                format_series(series)
            );
        }
    }
}
