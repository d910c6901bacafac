//! The counts in the headers of a remote write 2.0 response.
use std::str::FromStr;

const SAMPLES_HEADER: &str = "x-prometheus-remote-write-samples-written";
const HISTOGRAMS_HEADER: &str = "x-prometheus-remote-write-histograms-written";
const EXEMPLARS_HEADER: &str = "x-prometheus-remote-write-exemplars-written";

/// How much a request holds, or how much of it the receiver has written.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    /// The number of float samples.
    pub samples: u64,
    /// The number of native histograms.
    pub histograms: u64,
    /// The number of exemplars.
    pub exemplars: u64,
}

impl Counts {
    /// Reads what a 2.0 response says was written, from its headers' lower-case names and values.
    ///
    /// A count whose header is missing or not a number is 0. Returns `None` if all three are so.
    pub fn from_headers(
        headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)> + Copy,
    ) -> Option<Self> {
        let count = |wanted: &str| {
            let (_, value) = headers.into_iter().find(|(name, _)| name.as_ref() == wanted)?;
            str::from_utf8(value.as_ref()).ok()?.parse::<u64>().ok()
        };
        let counts = [SAMPLES_HEADER, HISTOGRAMS_HEADER, EXEMPLARS_HEADER].map(count);
        if counts == [None; 3] {
            return None;
        }
        let [samples, histograms, exemplars] = counts.map(Option::unwrap_or_default);
        Some(Self { samples, histograms, exemplars })
    }

    /// Adds the counts to the headers of a 2.0 response.
    ///
    /// The map is generic so that this crate needs no HTTP library. The `FromIterator` bound lets
    /// the compiler infer the name type of an `http::HeaderMap`, which has two `Extend` impls.
    pub fn write_headers<Map, Name, Value>(self, headers: &mut Map)
    where
        Map: Extend<(Name, Value)> + FromIterator<(Name, Value)>,
        Name: FromStr,
        Value: From<u64>,
    {
        for (name, count) in [
            (SAMPLES_HEADER, self.samples),
            (HISTOGRAMS_HEADER, self.histograms),
            (EXEMPLARS_HEADER, self.exemplars),
        ] {
            if let Ok(name) = name.parse() {
                headers.extend([(name, count.into())]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_count_is_zero_unless_all_are_missing() {
        let headers = [("server", "7"), (SAMPLES_HEADER, "3"), (EXEMPLARS_HEADER, "many")];
        assert_eq!(Counts::from_headers(headers), Some(Counts { samples: 3, ..Counts::default() }));
        assert_eq!(Counts::from_headers([("server", "7"), (SAMPLES_HEADER, "")]), None);
    }
}
