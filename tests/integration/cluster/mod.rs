//! The Helm chart and the `kubernetes` receiver.

mod chart;
mod scale;
