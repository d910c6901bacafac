//! Tests of `gpu_normalize`, which feed it exporters' pages and check what a backend would store.

mod holders;
mod readings;
mod scraper;
mod split_requests;
