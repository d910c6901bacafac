//! How much of a card a hardware partition is.

/// The number of compute slices of a card model. This is the model's maximum number of MIG
/// instances in NVIDIA's guide.
fn card_slices(model: &str) -> f64 {
    let words: Vec<_> = model.split([' ', '-']).collect();
    match words.iter().position(|&word| word == "PRO").and_then(|at| words.get(at + 1)) {
        Some(number) if number.starts_with("6000") => 4.0,
        Some(&("5000" | "4500")) => 2.0,
        _ if words.iter().any(|word| matches!(*word, "A30" | "A30X")) => 4.0,
        _ => 7.0,
    }
}

/// The number of partitions that an AMD card has in `cpx` mode, if its model's name tells.
fn cpx_partitions(model: &str) -> Option<u32> {
    let known = [("MI300A", 6), ("MI308", 4), ("MI300X", 8), ("MI325", 8), ("MI35", 8)];
    known.iter().find(|(name, _)| model.contains(name)).map(|&(_, count)| count)
}

/// The [`share`] of its card that a partition has, given the `ids` of the partitions seen on that
/// card. The ids are needed in AMD's `cpx` mode, where the number of partitions differs by model,
/// and an exporter often gives the model only as a part number.
pub fn share_among<'a>(
    model: &str,
    profile: &str,
    ids: impl IntoIterator<Item = &'a str>,
) -> Option<f64> {
    if profile != "cpx" {
        return share(model, profile);
    }
    let seen = ids.into_iter().filter_map(|id| id.parse::<u8>().ok()).max();
    let seen = seen.map(|highest| u32::from(highest) + 1);
    let count = seen.max(cpx_partitions(model))?;
    Some(1.0 / f64::from(count))
}

/// The share of its card's compute that a profile has: NVIDIA's `3g.40gb` or `1c.3g.40gb`, or one
/// of AMD's modes, such as `cpx`.
pub fn share(model: &str, profile: &str) -> Option<f64> {
    let parts = match profile {
        "dpx" => 2.0,
        "tpx" => 3.0,
        "qpx" => 4.0,
        "cpx" => cpx_partitions(model).unwrap_or(8).into(),
        _ => {
            let slices: u8 = profile.split('.').next()?.strip_suffix(['g', 'c'])?.parse().ok()?;
            if slices == 0 {
                return None;
            }
            return Some((f64::from(slices) / card_slices(model)).min(1.0));
        }
    };
    Some(1.0 / parts)
}

/// Whether a partition with this `profile` is an NVIDIA MIG instance, whose kernel activity means
/// nothing. A partition with no profile is taken to be one.
pub fn is_mig(profile: &str) -> bool {
    profile.chars().next().is_none_or(|first| first.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_partition_counts_by_its_compute_slices() {
        for (model, profile, share) in [
            ("NVIDIA A100-SXM4-40GB", "1g.5gb", Some(1.0 / 7.0)),
            ("NVIDIA H100 80GB HBM3", "1g.20gb+me", Some(1.0 / 7.0)),
            ("NVIDIA H100 80GB HBM3", "2c.3g.40gb", Some(2.0 / 7.0)),
            ("", "7g.80gb", Some(1.0)),
            ("NVIDIA A30", "2g.12gb", Some(0.5)),
            ("NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", "1g.24gb", Some(0.25)),
            ("NVIDIA RTX PRO 5000 Blackwell", "1g.24gb", Some(0.5)),
            ("AMD Instinct MI300X", "cpx", Some(0.125)),
            ("H100", "", None),
            ("H100", "0g.1gb", None),
        ] {
            assert_eq!(super::share(model, profile), share, "{model} {profile}");
        }
    }
}
