//! Gets a page.

use std::time::Duration;

use bytes::Bytes;
use gpupipe_pipeline::component::StartError;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::http::{Access, Client, Url, header};
use gpupipe_wire::text::Format;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, HeaderValue, Method};
use parking_lot::Mutex;

use crate::ingest::content_encoding;

const FORMATS: &str =
    "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.4,*/*;q=0.1";
const MAX_REDIRECTS: usize = 5;

/// Gets a page once, as a scrape of `url` would.
pub async fn fetch_once(url: &Url, timeout: Duration) -> Result<(Bytes, Format), String> {
    Fetcher::new(Access::default(), timeout).fetch(&with_path(url)).await
}

pub(super) fn with_path(url: &Url) -> Url {
    match url.path() {
        "/" => url.with_path("/metrics"),
        _ => url.clone(),
    }
}

pub(super) struct Fetcher {
    access: Access,
    timeout: Duration,
    fixed: HeaderMap,
    /// For `http` and for `https`, which needs root certificates that a machine may not have.
    clients: Mutex<[Option<Client>; 2]>,
}

impl Fetcher {
    pub(super) fn new(access: Access, timeout: Duration) -> Self {
        let mut fixed = HeaderMap::new();
        fixed.insert(ACCEPT, HeaderValue::from_static(FORMATS));
        fixed.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        if let Ok(seconds) = timeout.as_secs_f64().to_string().try_into() {
            fixed.insert("x-prometheus-scrape-timeout-seconds", seconds);
        }
        Self { access, timeout, fixed, clients: Mutex::default() }
    }

    pub(super) fn client(&self, url: &Url) -> Result<Client, StartError> {
        Ok(match &mut self.clients.lock()[usize::from(url.is_secure())] {
            Some(client) => client.clone(),
            none => none.insert(Client::new([url], &self.access, self.timeout, false)?).clone(),
        })
    }

    pub(super) async fn fetch(&self, url: &Url) -> Result<(Bytes, Format), String> {
        let (client, mut url) = (self.client(url).map_err(|error| error.0)?, url.clone());
        for _ in 0..=MAX_REDIRECTS {
            let answer = client.send(Method::GET, &url, &self.fixed, Bytes::new()).await;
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
            let body = compression.decompress(answer.body).map_err(|error| error.to_string())?;
            let format = Format::of(header(&answer.headers, CONTENT_TYPE), &body);
            return Ok((body, format));
        }
        Err("it redirects too often".into())
    }
}
