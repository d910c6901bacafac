//! The `gpu_normalize` processor, which turns the metrics of dcgm-exporter and of AMD's exporter
//! into the portable schema.
//!
//! Terms:
//! - A *page* is all that one exporter serves, and a *line* is one series on a page.
//! - A card's *scrape* is all of that card's lines that have the same timestamp.
//! - A *holder* is a pod or a job that has a card, or a partition of a card.
//! - A *late* scrape is older than its card's newest. A *straggler* is a line that arrives after the
//!   rest of its scrape has been closed.
//! - An *output* is a portable series of a card. Exporters repeat a card's readings for each holder
//!   and each MIG instance, so many lines can feed one output.
//!
//! Invariants:
//! - An output has at most one point for each timestamp, however many lines feed it.
//! - Outputs have no holder labels, so a change of holder neither ends nor begins an output.
//! - A late or repeated scrape changes none of a card's holders, and counts no XID twice.
//! - A sender may order a page's lines as it likes, and split them over requests.
//!
//! A page that gpupipe has scraped is converted at once. So is a pushed page that has the same
//! lines as the page before. Only after a change does a card wait for the rest of its scrape.
//!
//! Start reading at [`processor`], which follows a batch and a tick through the other files.

mod allocations;
mod backlog;
mod card;
mod card_line;
mod card_status;
mod clock;
mod closing;
mod config;
mod derived;
mod history;
mod holder;
mod ingest;
mod jumps;
mod labels;
mod late;
mod late_scrape;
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
mod prune;
mod reading;
mod reload;
mod route;
mod scrape;
mod state;
#[cfg(test)]
mod tests;
mod xids;

pub use config::Config;
pub use reading::Reading;
