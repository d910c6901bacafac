//! Wraps a custom component's config, so that the engine's traits can be implemented for it.

use serde::Deserialize;

/// The config table of a custom receiver or processor.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Custom<T>(pub T);

/// A custom component's keys are not known, so its schema allows any keys.
impl<T> schemars::JsonSchema for Custom<T> {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "custom".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "object" })
    }
}
