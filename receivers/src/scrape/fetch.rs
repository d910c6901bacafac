//! Gets a page.

use std::time::Duration;

use bytes::Bytes;
use gpupipe_net::http::{Access, Allow, Client, Url, header};
use gpupipe_pipeline::component::StartError;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::text::Format;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, HeaderValue};

use crate::ingest::content_encoding;

const FORMATS: &str =
    "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.4,*/*;q=0.1";
const MAX_REDIRECTS: usize = 5;

/// Gets a page once, as a scrape of `url` would.
pub async fn fetch_once(url: &Url, timeout: Duration) -> Result<(Bytes, Format), String> {
    let fetcher = Fetcher::new([url], &Access::default(), timeout).map_err(|error| error.0)?;
    fetcher.fetch(&with_path(url), &mut |_| true).await
}

pub(super) fn with_path(url: &Url) -> Url {
    match url.path() {
        "/" => url.with_path("/metrics"),
        _ => url.clone(),
    }
}

pub(super) struct Fetcher {
    client: Client,
    fixed: HeaderMap,
}

impl Fetcher {
    pub(super) fn new<'a>(
        urls: impl IntoIterator<Item = &'a Url>,
        access: &Access,
        timeout: Duration,
    ) -> Result<Self, StartError> {
        let mut fixed = HeaderMap::new();
        fixed.insert(ACCEPT, HeaderValue::from_static(FORMATS));
        fixed.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        if let Ok(seconds) = timeout.as_secs_f64().to_string().try_into() {
            fixed.insert("x-prometheus-scrape-timeout-seconds", seconds);
        }
        Ok(Self { client: Client::new(urls, access, timeout, false)?, fixed })
    }

    /// `allow` is asked before each piece of the page is kept, as it comes and as it is decompressed.
    pub(super) async fn fetch(
        &self,
        url: &Url,
        allow: &mut Allow<'_>,
    ) -> Result<(Bytes, Format), String> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let answer = self.client.get(&url, &self.fixed, allow).await;
            let answer = answer.map_err(|error| error.to_string())?;
            if answer.status.is_redirection() {
                let next = url.on_same_server(header(&answer.headers, LOCATION));
                url = next.ok_or("it redirects to another server; scrape that one instead")?;
                continue;
            } else if !answer.status.is_success() {
                return Err(answer.summary());
            }
            let compression = content_encoding(&answer.headers, Compression::None);
            let compression = compression.ok_or("its Content-Encoding is not gzip")?;
            let body = compression.decompress_if(answer.body, allow).map_err(|e| e.to_string())?;
            let format = Format::of(header(&answer.headers, CONTENT_TYPE), &body);
            return Ok((body, format));
        }
        Err("it redirects too often".into())
    }
}
