//! The `gpu_normalize` processor, which turns the metrics of dcgm-exporter and of AMD's exporter
//! into the portable schema.
//!
//! Terms:
//! - A *page* is all that one exporter serves, and a *line* is one series on a page.
//! - A card's *scrape* is all of that card's lines that have the same timestamp.
//! - A *holder* is a pod or a job that has a card, or a partition of a card.
//! - An *output* is a portable series of a card. Exporters repeat a card's readings for each holder
//!   and each MIG instance, so many lines can feed one output.
//!
//! Invariants:
//! - An output has at most one point for each timestamp, however many lines feed it.
//! - Outputs have no holder labels, so a change of holder neither ends nor begins an output.
//! - A sender may order a page's lines as it likes, and split them over requests.
//!
//! A page that gpupipe has scraped is converted at once. So is a pushed page that has the same
//! lines as the page before. Only after a change does a card wait for the rest of its scrape.
//!
//! Start reading at [`processor`], which follows a batch and a tick through the other files.

mod allocations;
mod backlog;
mod card;
mod card_status;
mod config;
mod derived;
mod holder;
mod ingest;
mod labels;
mod line;
mod mapping;
mod output;
mod owner;
mod page;
mod place;
mod plan;
mod pod_labels;
mod portable;
mod presence;
mod processor;
mod reading;
mod route;
mod scrape;
mod state;
#[cfg(test)]
mod tests;
mod xids;

pub use config::Config;
pub use reading::Reading;
