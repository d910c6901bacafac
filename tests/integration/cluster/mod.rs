//! Tests of the Helm chart and the `kubernetes` receiver.

mod chart;
mod scale;
