//! Remote write 2.0, metadata, exemplars, native histograms, and translation both ways.
