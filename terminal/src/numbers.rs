//! Formats numbers so that they can be read at a glance.

/// Formats a whole number with commas between thousands, as in `4,250`.
pub fn grouped(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// Formats a count with its noun, as in `1 page`, `2 pages` and `3 series`.
pub fn counted(number: u64, noun: &str) -> String {
    let plural = if number == 1 || noun.ends_with("series") { "" } else { "s" };
    format!("{} {noun}{plural}", grouped(number))
}

/// Rounds a value to about four digits, but keeps all digits before the decimal point. Values below
/// 0.001 or from 1e15 up get an exponent.
pub fn rounded(value: f64) -> String {
    let magnitude = value.abs();
    if magnitude != 0.0 && !(1e-3..1e15).contains(&magnitude) {
        return format!("{value:.3e}");
    }
    if magnitude >= 999.95 {
        let sign = if value < 0.0 { "-" } else { "" };
        return format!("{sign}{}", grouped(magnitude.round() as u64));
    }
    let decimals = match magnitude {
        100.0.. => 1,
        10.0.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').into()
}

/// Formats a value with the symbol of its unit, as in `1.5 MiB`. `unit` is a unit of the GPU
/// catalogue, such as `bytes`; any other unit gives just the number.
pub fn quantity(value: f64, unit: &str) -> String {
    let scaled = |step: f64, symbols: &[&str]| {
        let power = (value.abs().max(1.0).log(step) as usize).min(symbols.len() - 1);
        format!("{} {}", rounded(value / step.powi(power as i32)), symbols[power])
    };
    match unit {
        "watts" => format!("{} W", rounded(value)),
        "seconds" => format!("{} s", rounded(value)),
        "joules" => scaled(1e3, &["J", "kJ", "MJ", "GJ", "TJ"]),
        "bytes" => scaled(1024.0, &["B", "KiB", "MiB", "GiB", "TiB"]),
        "bytes_per_second" => scaled(1e3, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]),
        _ => rounded(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_short() {
        for (value, unit, text) in [
            (4250.0, "watts", "4,250 W"),
            (112.252, "watts", "112.3 W"),
            (12.252, "", "12.25"),
            (1.2252, "", "1.225"),
            (100.0, "", "100"),
            (0.0, "bytes", "0 B"),
            (1.5 * 1024.0 * 1024.0, "bytes", "1.5 MiB"),
            (-2.5e6, "joules", "-2.5 MJ"),
            (1e300, "", "1.000e300"),
        ] {
            assert_eq!(quantity(value, unit), text);
        }
    }
}
