//! What the budget would do to a series, in words.

use gpupipe_model::store::SeriesView;

use super::Config;
use super::config::Overflow;
use crate::nature::{Method, Nature};
use crate::spelling::spell;

impl Config {
    pub(super) fn explain(&self, series: &SeriesView<'_>) -> Vec<String> {
        let mut lines = Vec::new();
        if self.protects(series) {
            let size = self.health_reserve;
            lines.push(format!("it is protected: it draws first on the health reserve of {size}"));
        }
        let tenant = self.tenant_of(series);
        let is_exempt = tenant.is_empty() && self.tenant_label.is_some();
        if let Some(label) = self.tenant_label.as_ref().filter(|_| is_exempt) {
            lines.push(format!("it has no `{label}`, and so no tenant"));
        }
        let limits = [
            (self.limit_of(tenant), format!("live series of {tenant:?}")),
            (self.max_series, "live series in all".into()),
            (self.max_new_per_hour.filter(|_| !is_exempt), "new series an hour".into()),
        ];
        let count = lines.len();
        let has_reserve =
            limits[..2].iter().all(|(limit, _)| limit.is_none_or(|own| self.reserve_of(own) > 0));
        lines.extend(limits.into_iter().filter_map(|(limit, what)| {
            let kept = match self.reserve_of(limit?) {
                0 => String::new(),
                reserve => format!(", with {reserve} of them kept for folded ones"),
            };
            Some(format!("it counts against {} {what}{kept}", limit?))
        }));
        let chosen = self.chosen_method(series);
        let nature = chosen.map_or_else(|| Nature::of_series(series), |_| Nature::Gauge);
        if lines.len() == count {
            lines.push("no limit applies to it".into());
        } else if self.overflow == Overflow::Drop || nature == Nature::Quantile || !has_reserve {
            lines.push("with no slot, it is dropped".into());
        } else {
            let how = match chosen.unwrap_or_else(|| Method::of(&series.metric.name)) {
                _ if nature.rises() => "by its rises".into(),
                method => format!("by {}", method.word()),
            };
            let level =
                |level| spell(&series.metric.name, self.remains(series, Some(level)).pairs());
            let mut levels: Vec<_> = (0..=self.last_level()).map(level).collect();
            levels.dedup();
            lines.push(format!("with no slot, it is folded {how} into {}", levels.remove(0)));
            lines.extend(levels.iter().map(|level| format!("with no room for that, into {level}")));
        }
        if self.overflow == Overflow::Report {
            lines.push("but `overflow` is \"report\", so that is only counted".into());
        }
        lines
    }
}
