//! The `version` key of the remote-write exporter.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[schemars(inline)]
pub(crate) enum Version {
    #[default]
    #[serde(rename = "1.0")]
    One,
    #[serde(rename = "2.0")]
    Two,
}
