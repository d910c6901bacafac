//! Tests of `gpu_normalize`, which feed it exporters' pages and check what a backend would store.

mod bad_days;
mod holders;
mod readings;
mod scraper;
mod split_requests;
