//! The `gpu_diagnose` processor, which says what each GPU is doing and what is wrong with it, as
//! `gpu_verdict` series. It measures time by the samples' timestamps.
//!
//! A verdict has a series only while it holds, so a healthy, busy GPU adds one series.

#[cfg(test)]
mod agreement_tests;
mod config;
mod device;
mod input;
mod processor;
#[cfg(test)]
mod recovery_tests;
mod shown;
#[cfg(test)]
mod source_tests;
mod subject;
#[cfg(test)]
mod tests;
mod verdict;
mod window;

pub use config::Config;
