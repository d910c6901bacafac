//! The options of the remote write encoder.
/// What the encoder writes besides float samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    /// Write what only 2.0 carries: start times, custom bucket bounds, and metadata in each series.
    pub for_v2: bool,
    /// Write each family's type, help and unit.
    pub metadata: bool,
    /// Write exemplars.
    pub exemplars: bool,
    /// Write exponential histograms as native histograms. Otherwise they are rejected.
    pub native_histograms: bool,
}
