//! Checks that sharding keeps each card's series together, for the processors that need whole
//! cards.

use gpupipe_gpu::holder::{OWNER_LABELS, SHARING_LABEL};
use gpupipe_model::NAME_LABEL;
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::shard::Shard;

/// Returns an error if the shard key has a label that is known to differ among one card's series.
/// `holder_labels` are further such labels, from the processor's config.
pub(crate) fn require_whole<'a>(
    shard: &Shard,
    holder_labels: impl IntoIterator<Item = &'a String>,
) -> Result<(), ConfigError> {
    let mut labels = vec![NAME_LABEL, SHARING_LABEL, "gpu_instance", "mig_profile"];
    labels.extend(OWNER_LABELS.into_iter().chain(holder_labels.into_iter().map(String::as_str)));
    let Some(label) = shard.key.iter().find(|label| labels.contains(&label.as_str())) else {
        return Ok(());
    };
    let cause =
        format!("the input is sharded by `{label}`, so no shard has all of a card's series");
    let fix = "shard by `node` or `gpu_uuid`, or run this processor before the input is split";
    Err(ConfigError::new("type", cause, fix))
}
