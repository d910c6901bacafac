//! Samples in one plain form, whichever protocol brought them.

use std::collections::BTreeMap;

/// The NaN that Prometheus uses as a stale marker.
pub(crate) const STALE: f64 = f64::from_bits(0x7ff0_0000_0000_0002);

/// The labels of a series, including the metric name as `__name__`.
pub(crate) type Labels = BTreeMap<String, String>;

/// Parses labels written as `name key=value …`.
pub(crate) fn labels(text: &str) -> Labels {
    let pair = |word: &str| {
        let (key, value) = word.split_once('=').unwrap_or(("__name__", word));
        (key.to_owned(), value.to_owned())
    };
    text.split_whitespace().map(pair).collect()
}

#[derive(Clone, Debug)]
pub(crate) struct Sample {
    pub labels: Labels,
    pub millis: i64,
    pub value: f64,
}

impl Sample {
    pub(crate) fn new(series: &str, millis: i64, value: f64) -> Self {
        Self { labels: labels(series), millis, value }
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.value.to_bits() == STALE.to_bits()
    }
}

impl PartialEq for Sample {
    fn eq(&self, other: &Self) -> bool {
        (&self.labels, self.millis, self.value.to_bits())
            == (&other.labels, other.millis, other.value.to_bits())
    }
}

/// Samples, in the order in which they arrived.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Samples(pub Vec<Sample>);

impl Samples {
    /// The samples that have every label of `selector`, which is written as `name key=value …`.
    pub(crate) fn select(&self, selector: &str) -> impl Iterator<Item = &Sample> + use<'_> {
        let wanted = labels(selector);
        self.0.iter().filter(move |s| wanted.iter().all(|(key, v)| s.labels.get(key) == Some(v)))
    }

    pub(crate) fn sum(&self, selector: &str) -> f64 {
        self.select(selector).map(|sample| sample.value).sum()
    }

    /// The values of the matching samples as text, without consecutive repeats: `1 2 stale`.
    pub(crate) fn history(&self, selector: &str) -> String {
        let text = |s: &Sample| if s.is_stale() { "stale".into() } else { s.value.to_string() };
        let mut values: Vec<String> = self.select(selector).map(text).collect();
        values.dedup();
        values.join(" ")
    }

    /// One line for each live series that matches, sorted. A line has the values of the labels
    /// named in `keys`, and then the series' last value.
    pub(crate) fn lines(&self, selector: &str, keys: &str) -> Vec<String> {
        let line = |(labels, value): (Labels, f64)| {
            let words = keys.split_whitespace().filter_map(|key| labels.get(key).cloned());
            words.chain([value.to_string()]).collect::<Vec<_>>().join(" ")
        };
        let mut lines: Vec<_> = self.current(selector).into_iter().map(line).collect();
        lines.sort();
        lines
    }

    /// The last value of each matching series that has not ended with a stale marker.
    pub(crate) fn current(&self, selector: &str) -> BTreeMap<Labels, f64> {
        let last: BTreeMap<_, _> = self.select(selector).map(|s| (&s.labels, s)).collect();
        let live = last.into_values().filter(|sample| !sample.is_stale());
        live.map(|sample| (sample.labels.clone(), sample.value)).collect()
    }
}

/// How much a counter grew between two samples, where a fall is a reset. Tests use this as an oracle,
/// so it is deliberately independent of gpupipe's implementation.
pub(crate) fn counter_increase(before: f64, after: f64) -> f64 {
    if after < before { after } else { after - before }
}

/// Parses a Prometheus text page that gpupipe wrote. Quotes in label values are not supported.
pub(crate) fn parse_page(page: &str) -> Samples {
    let sample = |line: &str| {
        let (series, value) = line.rsplit_once(' ').unwrap();
        let (name, pairs) = series.split_once('{').unwrap_or((series, ""));
        let mut labels = labels(name);
        for pair in pairs.trim_end_matches("\"}").split_terminator("\",") {
            let (key, value) = pair.split_once("=\"").unwrap();
            labels.insert(key.into(), value.into());
        }
        Sample { labels, millis: 0, value: value.parse().unwrap() }
    };
    Samples(page.lines().filter(|line| !line.starts_with('#')).map(sample).collect())
}
