//! Translates metric names, label names and units between OTLP and Prometheus.

use gpupipe_model::{Kind, Metric};

/// Each UCUM unit, and Prometheus's word for it. Where two units share a word, the first is used to
/// translate back.
const UNITS: [(&str, &str); 26] = [
    ("d", "days"),
    ("h", "hours"),
    ("min", "minutes"),
    ("s", "seconds"),
    ("ms", "milliseconds"),
    ("us", "microseconds"),
    ("ns", "nanoseconds"),
    ("By", "bytes"),
    ("KiBy", "kibibytes"),
    ("MiBy", "mebibytes"),
    ("GiBy", "gibibytes"),
    ("TiBy", "tebibytes"),
    ("kBy", "kilobytes"),
    ("KBy", "kilobytes"),
    ("MBy", "megabytes"),
    ("GBy", "gigabytes"),
    ("TBy", "terabytes"),
    ("m", "meters"),
    ("V", "volts"),
    ("A", "amperes"),
    ("J", "joules"),
    ("W", "watts"),
    ("g", "grams"),
    ("Cel", "celsius"),
    ("Hz", "hertz"),
    ("%", "percent"),
];

/// Each UCUM unit that can follow a `/`, and Prometheus's word for it.
const PER_UNITS: [(&str, &str); 8] = [
    ("s", "second"),
    ("m", "minute"),
    ("min", "minute"),
    ("h", "hour"),
    ("d", "day"),
    ("w", "week"),
    ("mo", "month"),
    ("y", "year"),
];

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != ':').filter(|word| !word.is_empty())
}

/// The words that `unit` adds to a name. An annotation in braces adds none.
fn unit_words<'a>(unit: &'a str, table: &[(&str, &'static str)]) -> Vec<&'a str> {
    let unit = unit.split('{').next().unwrap_or_default().trim();
    match table.iter().find(|(ucum, _)| *ucum == unit) {
        Some(&(_, word)) => vec![word],
        None if unit == "1" => Vec::new(),
        None => words(unit).collect(),
    }
}

/// Translates a Prometheus unit to UCUM, such as `bytes_per_second` to `By/s`.
pub(crate) fn ucum(unit: &str) -> String {
    let back = |word: &str, table: &[(&str, &str)]| {
        table.iter().find(|(_, known)| *known == word).map_or(word, |(ucum, _)| ucum).to_owned()
    };
    match unit.split_once("_per_") {
        Some((main, per)) => format!("{}/{}", back(main, &UNITS), back(per, &PER_UNITS)),
        None if let Some(per) = unit.strip_prefix("per_") => format!("1/{}", back(per, &PER_UNITS)),
        None if unit == "ratio" => "1".into(),
        None => back(unit, &UNITS),
    }
}

/// The words for the two sides of a unit. `By/s` gives `["bytes"]` and `["per", "second"]`.
fn unit_parts(unit: &str) -> [Vec<&str>; 2] {
    let (main, per) = unit.split_once('/').unwrap_or((unit, ""));
    let mut per = unit_words(per, &PER_UNITS);
    if !per.is_empty() {
        per.insert(0, "per");
    }
    [unit_words(main, &UNITS), per]
}

/// The unit of `metric`, in the form of Prometheus's metadata.
pub(crate) fn unit_word(metric: &Metric) -> String {
    match metric.kind {
        Kind::Prometheus(_) => metric.unit.clone(),
        Kind::Gauge if metric.unit == "1" => "ratio".into(),
        _ => unit_parts(&metric.unit).concat().join("_"),
    }
}

/// The Prometheus name of `metric`, with its unit, and `_total` or `_ratio` where those apply.
pub(super) fn with_suffixes(metric: &Metric) -> String {
    let mut name: Vec<&str> = words(&metric.name).collect();
    for unit in unit_parts(&metric.unit) {
        if !unit.is_empty() && !name.windows(unit.len()).any(|words| words == unit) {
            name.extend(unit);
        }
    }
    let last = match metric.kind {
        Kind::Sum { monotonic: true, .. } => Some("total"),
        Kind::Gauge if metric.unit == "1" => Some("ratio"),
        _ => None,
    };
    if let Some(last) = last {
        name.retain(|&word| word != last);
        name.push(last);
    }
    metric_name(&name.join("_"))
}

/// Replaces each run of invalid characters in `name` with one underscore. A name that starts with a
/// digit gets the prefix `before_digit`.
fn escape(name: &str, also_valid: char, before_digit: &str) -> String {
    let valid = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == also_valid;
    let mut out = String::with_capacity(name.len());
    if name.starts_with(|c: char| c.is_ascii_digit()) {
        out.push_str(before_digit);
    }
    if name.chars().all(valid) {
        return out + name;
    }
    for c in name.chars().map(|c| if valid(c) { c } else { '_' }) {
        if c != '_' || !out.ends_with('_') {
            out.push(c);
        }
    }
    out
}

/// Escapes `name` to a metric name that every Prometheus version accepts.
pub fn metric_name(name: &str) -> String {
    escape(name, ':', "_")
}

/// Escapes `name` to a label name that every Prometheus version accepts.
pub fn label_name(name: &str) -> String {
    escape(name, '_', "key_")
}

#[cfg(test)]
mod tests {
    use gpupipe_model::Temporality;

    use super::*;

    #[test]
    fn names_get_their_unit_and_type() {
        let counter = Kind::Sum { temporality: Temporality::CUMULATIVE, monotonic: true };
        for (name, unit, kind, expected) in [
            ("hw.power", "W", Kind::Gauge, "hw_power_watts"),
            ("hw.energy", "J", counter, "hw_energy_joules_total"),
            ("total.bytes..sent", "By", counter, "bytes_sent_total"),
            ("hw.gpu.utilization", "1", Kind::Gauge, "hw_gpu_utilization_ratio"),
            ("hw.errors", "{error}", counter, "hw_errors_total"),
            ("link", "By/s", Kind::Gauge, "link_bytes_per_second"),
            ("link_bytes_per_second", "By/s", Kind::Gauge, "link_bytes_per_second"),
            ("tokens", "{token}/s", Kind::Gauge, "tokens_per_second"),
            ("2x.clock", "MHz", Kind::Gauge, "_2x_clock_MHz"),
        ] {
            let metric = Metric { name: name.into(), unit: unit.into(), kind, ..Metric::default() };
            assert_eq!(with_suffixes(&metric), expected);
        }
    }

    #[test]
    fn label_names_are_escaped() {
        for (name, expected) in
            [("k8s.pod.-name", "k8s_pod_name"), ("1a", "key_1a"), ("__x", "__x")]
        {
            assert_eq!(label_name(name), expected);
        }
    }

    #[test]
    fn units_map_back() {
        assert_eq!(["watts", "ratio", "bytes_per_second", "x"].map(ucum), ["W", "1", "By/s", "x"]);
        for unit in ["W", "1", "By/s", "1/s", "MHz", ""] {
            assert_eq!(ucum(&unit_word(&Metric { unit: unit.into(), ..Metric::default() })), unit);
        }
    }
}
