//! Describes what the budget would do to a series, for `gpupipe explain`.

use gpupipe_model::store::SeriesView;

use super::config::{Config, Overflow};
use super::shed::FoldLabels;
use crate::series_text::format_labelled;
use crate::value_type::{MergeMethod, ValueType};

/// Returns sentences that say which limits apply to the series, and what happens past them.
pub(super) fn explain(series: &SeriesView<'_>, config: &Config) -> Vec<String> {
    let mut lines = Vec::new();
    if config.protects(series) {
        let size = config.health_reserve;
        lines.push(format!("it is protected: it draws first on the health reserve of {size}"));
    }
    let tenant = config.tenant_of(series);
    let mut max_new_per_hour = config.max_new_per_hour;
    if let Some(label) = &config.tenant_label
        && tenant.is_empty()
    {
        lines.push(format!("it has no `{label}`, and so no tenant"));
        max_new_per_hour = None;
    }

    let mut limits = Vec::new();
    if let Some(limit) = config.limit_of(tenant) {
        limits.push(describe_limit(limit, &format!("live series of {tenant:?}"), config));
    }
    if let Some(limit) = config.max_series {
        limits.push(describe_limit(limit, "live series in all", config));
    }
    if let Some(limit) = max_new_per_hour {
        limits.push(describe_limit(limit, "new series an hour", config));
    }
    if limits.is_empty() {
        lines.push("no limit applies to it".into());
    } else {
        lines.extend(limits);
        lines.extend(describe_overflow(series, config));
    }
    if config.is_report_only() {
        lines.push("but `overflow` is \"report\", so that is only counted".into());
    }
    lines
}

fn describe_limit(limit: u64, what: &str, config: &Config) -> String {
    let reserved = match config.fold_reserve_of(limit) {
        0 => String::new(),
        reserve => format!(", with {reserve} of them kept for folded ones"),
    };
    format!("it counts against {limit} {what}{reserved}")
}

/// Says whether a series with no slot is dropped, or else which fold it joins at each level.
fn describe_overflow(series: &SeriesView<'_>, config: &Config) -> Vec<String> {
    let live_limits = [config.limit_of(config.tenant_of(series)), config.max_series];
    let has_reserve = live_limits.iter().flatten().all(|&limit| config.fold_reserve_of(limit) > 0);
    let configured_method = config.configured_method(series);
    let metric_type = match configured_method {
        Some(_) => ValueType::Gauge,
        None => ValueType::of_series(series),
    };
    if config.overflow == Overflow::Drop || metric_type == ValueType::Quantile || !has_reserve {
        return vec!["with no slot, it is dropped".into()];
    }

    let name = &series.metric.name;
    let method = if metric_type.sums_increases() {
        "its rises"
    } else {
        configured_method.unwrap_or_else(|| MergeMethod::of(name)).word()
    };
    let mut folds: Vec<_> = (0..=config.last_level())
        .map(|level| format_labelled(name, FoldLabels::at_level(series, level, config).pairs()))
        .collect();
    folds.dedup();
    let mut lines = vec![format!("with no slot, it is folded by {method} into {}", folds[0])];
    for fold in &folds[1..] {
        lines.push(format!("with no room for that, into {fold}"));
    }
    lines
}
