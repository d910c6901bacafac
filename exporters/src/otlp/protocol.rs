//! The URL and the request headers of OTLP over gRPC and over HTTP.

use gpupipe_net::http::{Url, grpc};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp;
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The transport of OTLP.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
#[allow(missing_docs, reason = "doc comments would change the config's schema")]
pub enum Protocol {
    #[default]
    Grpc,
    Http,
}

impl Protocol {
    /// The URL of the export call at `endpoint`. `key` is the endpoint's config key, for errors.
    pub fn url(self, key: &'static str, endpoint: &Url) -> Result<Url, ConfigError> {
        let base = endpoint.path().trim_end_matches('/');
        match self {
            Self::Grpc if !base.is_empty() => {
                let fix = "remove the path, or set protocol = \"http\"";
                Err(ConfigError::new(key, "a gRPC endpoint has no path", fix))
            }
            Self::Grpc => Ok(endpoint.with_path(otlp::GRPC_PATH)),
            Self::Http => {
                let base = base.strip_suffix(otlp::HTTP_PATH).unwrap_or(base);
                Ok(endpoint.with_path(&format!("{base}{}", otlp::HTTP_PATH)))
            }
        }
    }

    /// The headers that every export request has.
    pub fn headers(self, compression: Compression) -> HeaderMap {
        let mut fixed = HeaderMap::new();
        let (content_type, encoding_header) = match self {
            Self::Grpc => {
                fixed.insert(TE, HeaderValue::from_static("trailers"));
                (grpc::CONTENT_TYPE, grpc::ENCODING)
            }
            Self::Http => ("application/x-protobuf", "content-encoding"),
        };
        fixed.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        if compression != Compression::None {
            fixed.insert(encoding_header, HeaderValue::from_static(compression.name()));
        }
        fixed
    }
}
