//! Says what each GPU is doing and what is wrong with it, as `gpu_verdict`, by the samples' time.
//!
//! A verdict has a series only while it holds, so a healthy, busy GPU costs one.

mod config;
mod device;
mod processor;
mod subject;
#[cfg(test)]
mod tests;
mod verdict;
mod window;

pub use config::Config;
