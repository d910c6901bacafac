//! Describes what the aggregation rules would do to a series, for `gpupipe explain`.

use gpupipe_model::store::SeriesView;

use super::group_spec::GroupSpec;
use super::rule::Rule;
use crate::series_text::format_labelled;

/// Returns a sentence for each rule, and one more if the series would not be passed on.
pub(super) fn explain(series: &SeriesView<'_>, rules: &[Rule], keep_input: bool) -> Vec<String> {
    let mut lines = Vec::new();
    let mut is_aggregated = false;
    for (index, rule) in rules.iter().enumerate() {
        let effect = match GroupSpec::for_series(series, rule, index) {
            None => "does not match".into(),
            Some(specs) if specs.is_empty() => {
                "matches, but none of its outputs applies to this kind of metric".into()
            }
            Some(specs) => {
                is_aggregated = true;
                format!("counts it in {}", output_series(&specs).join(", "))
            }
        };
        lines.push(format!("rule {} ({}) {effect}", index + 1, rule.selector.text()));
    }
    if is_aggregated && !keep_input {
        lines.push("it goes no further, since `keep_input` is false".into());
    }
    lines
}

/// The output series of the groups, each written as in PromQL.
fn output_series(specs: &[GroupSpec]) -> Vec<String> {
    let mut series = Vec::new();
    for spec in specs {
        for name in &spec.names {
            series.push(format_labelled(name, spec.labels.pairs()));
        }
    }
    series
}
