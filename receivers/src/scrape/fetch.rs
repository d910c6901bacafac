//! Fetches a target's metrics page over HTTP.

use std::time::{Duration, Instant};

use bytes::Bytes;
use gpupipe_net::http::{Allow, Client, ClientSettings, Url, header};
use gpupipe_pipeline::component::StartError;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::text::Format;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, HeaderValue};
use tracing::Span;

use crate::ingest::content_encoding;

/// The `Accept` header of a scrape, which prefers OpenMetrics to the Prometheus text format.
const FORMATS: &str =
    "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.4,*/*;q=0.1";
const MAX_REDIRECTS: usize = 5;

/// Fetches a metrics page once, as a scrape of `url` would. Returns the page and its format.
pub async fn fetch_once(url: &Url, timeout: Duration) -> Result<(Bytes, Format), String> {
    let fetcher = Fetcher::new([url], &ClientSettings::default(), timeout, Span::current());
    let fetcher = fetcher.map_err(|error| error.0)?;
    fetcher.fetch(&with_default_path(url), &mut |_| true).await
}

/// Returns `url`, with the path `/metrics` if it has no path.
pub(super) fn with_default_path(url: &Url) -> Url {
    match url.path() {
        "/" => url.with_path("/metrics"),
        _ => url.clone(),
    }
}

/// The HTTP client that all of a receiver's targets share.
pub(super) struct Fetcher {
    client: Client,
    /// The headers of every scrape, beside the configured ones.
    headers: HeaderMap,
    span: Span,
}

impl Fetcher {
    pub(super) fn new<'a>(
        urls: impl IntoIterator<Item = &'a Url>,
        client_settings: &ClientSettings,
        timeout: Duration,
        span: Span,
    ) -> Result<Self, StartError> {
        let mut headers = HeaderMap::new();
        headers.insert(ACCEPT, HeaderValue::from_static(FORMATS));
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        if let Ok(seconds) = timeout.as_secs_f64().to_string().try_into() {
            headers.insert("x-prometheus-scrape-timeout-seconds", seconds);
        }
        Ok(Self { client: Client::new(urls, client_settings, timeout, false)?, headers, span })
    }

    /// Fetches and decompresses a page, following redirects on the same server. `allow` is asked
    /// for memory before each piece of the page is kept, both as it arrives and as it is
    /// decompressed.
    pub(super) async fn fetch(
        &self,
        url: &Url,
        allow: &mut Allow<'_>,
    ) -> Result<(Bytes, Format), String> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let started = Instant::now();
            let answer = self.client.get(&url, &self.headers, allow).await.map_err(|error| {
                tracing::debug!(
                    parent: &self.span,
                    %url,
                    duration = ?started.elapsed(),
                    %error,
                    "got no response to a scrape"
                );
                error.to_string()
            })?;
            tracing::debug!(
                parent: &self.span,
                %url,
                status = answer.status.as_u16(),
                bytes = answer.body.len(),
                duration = ?started.elapsed(),
                "fetched a page"
            );
            if answer.status.is_redirection() {
                let next = url.on_same_server(header(&answer.headers, LOCATION));
                url = next.ok_or("it redirects to another server; scrape that one instead")?;
                continue;
            }
            if !answer.status.is_success() {
                return Err(answer.summary());
            }
            let compression = content_encoding(&answer.headers, Compression::None);
            let compression = compression.ok_or("its Content-Encoding is not gzip")?;
            let body =
                compression.decompress_if(answer.body, allow).map_err(|error| error.to_string())?;
            let format = Format::of(header(&answer.headers, CONTENT_TYPE), &body);
            return Ok((body, format));
        }
        Err("it redirects too often".into())
    }
}
