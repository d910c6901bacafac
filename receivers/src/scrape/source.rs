//! The interface that each discovery mechanism (files, DNS) implements.

use std::sync::Arc;
use std::time::Duration;

use super::group::Group;

/// The target groups that one file or one DNS name lists.
#[derive(Clone)]
pub(super) struct TargetList {
    /// The file's path or the DNS name, for messages.
    pub source: Arc<str>,
    pub groups: Arc<[Group]>,
}

/// A discovery mechanism, which is polled for targets.
pub(super) trait Source: Send + 'static {
    /// The value of the `mechanism` label. With `_sd` appended, it is also the config key.
    const MECHANISM: &str;
    /// The longest time between two polls of the source. If the scrape interval is shorter, the
    /// source is polled at that interval.
    const MAX_REFRESH_INTERVAL: Duration;

    /// Polls the source, and returns all of its lists if any has changed. A file or name that
    /// cannot be read keeps its previous targets, and adds a message to `errors`.
    fn refresh(
        &mut self,
        errors: &mut Vec<String>,
    ) -> impl Future<Output = Option<Vec<TargetList>>> + Send;
}
