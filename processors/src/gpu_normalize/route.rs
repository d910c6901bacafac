//! The decision that `gpu_normalize` caches for each input series: where its points go.

use gpupipe_gpu::cards::Unplaced;
use gpupipe_model::store::SeriesId;

/// Where an exporter's line is kept. The route is valid for as long as the line is at that place.
#[derive(Clone, Copy)]
pub(super) struct LineRoute {
    /// The card's position among the processor's cards.
    pub card: u32,
    /// The line's position among the card's lines.
    pub line: u16,
    /// Why the line's labels do not tell its card from all other cards. `None` if they do.
    pub unplaced: Option<Unplaced>,
}

/// What happens to the points of one input series.
#[derive(Clone, Copy)]
pub(super) enum Route {
    /// The series is not a GPU exporter's, and passes unchanged.
    Pass,
    /// A GPU metric whose labels name no card. Its points pass unchanged, and are counted.
    Unplaced(Unplaced),
    /// A scraper's `up` series for the page with this key. The series passes unchanged, and its
    /// labels show which pod is the exporter's.
    Up(u64),
    /// A `gpu_up` series on the page with this key. The series passes unchanged, and shows that a
    /// gpupipe serves the page.
    Native(u64),
    /// A portable series whose holder labels a scraper has renamed. Its points move to the given
    /// series, which has the original labels again.
    Renamed(SeriesId),
    /// The 0 that AMD's exporter gives for a whole-card metric on each partition but the first.
    /// Its points are dropped.
    PartitionPlaceholder,
    /// An exporter's line, which is converted.
    Line(LineRoute),
}
