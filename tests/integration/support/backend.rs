//! A small HTTP server that serves pages to scrape, and records remote write and OTLP requests.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use parking_lot::Mutex;
use prost::Message;
use tiny_http::{Header, Method, Response, Server};

use super::otlp::Export;
use super::prompb::WriteRequest;
use super::read_all;
use super::sample::Samples;

pub(crate) const TEXT: &[(&str, &str)] = &[("content-type", "text/plain; version=0.0.4")];

/// A push request that the backend received.
#[derive(Clone)]
pub(crate) struct Received {
    pub headers: HashMap<String, String>,
    /// The request body, decompressed.
    pub body: Vec<u8>,
}

/// The headers and body of a response.
#[derive(Clone, Default)]
struct Page {
    headers: Vec<Header>,
    body: Vec<u8>,
}

/// Returns the HTTP status with which to refuse a push, or 0 to accept the push.
type RefusalRule = Box<dyn FnMut(&Received) -> u16 + Send>;

#[derive(Default)]
struct State {
    pages: Mutex<HashMap<String, Page>>,
    accepted: Mutex<Vec<Received>>,
    /// The HTTP status with which every push is refused, or 0 to accept pushes.
    refusal: AtomicU16,
    /// Decides the status of each push separately. Overrides `refusal` when set.
    refusal_rule: Mutex<Option<RefusalRule>>,
}

pub(crate) struct Backend {
    pub url: String,
    server: Arc<Server>,
    state: Arc<State>,
}

impl State {
    fn answer(&self, request: &mut tiny_http::Request) -> (u16, Page) {
        if let Some(page) = self.pages.lock().get(request.url()) {
            return (200, page.clone());
        }
        if *request.method() == Method::Get {
            return (404, Page::default());
        }
        let header = |h: &Header| (h.field.to_string().to_lowercase(), h.value.to_string());
        let headers: HashMap<_, _> = request.headers().iter().map(header).collect();
        let body = read_all(request.as_reader());
        let body = match headers.get("content-encoding").map(String::as_str) {
            Some("snappy") => snap::raw::Decoder::new().decompress_vec(&body).unwrap(),
            Some("gzip") => read_all(flate2::read::GzDecoder::new(&*body)),
            Some("zstd") => zstd::decode_all(&*body).unwrap(),
            _ => body,
        };
        let received = Received { headers, body };
        let refusal = match self.refusal_rule.lock().as_mut() {
            Some(rule) => rule(&received),
            None => self.refusal.load(SeqCst),
        };
        match refusal {
            0 => self.accepted.lock().push(received),
            429 => {
                let headers = vec![Header::from_bytes("retry-after", "1").unwrap()];
                return (429, Page { headers, body: Vec::new() });
            }
            status => return (status, Page::default()),
        }
        (200, Page::default())
    }
}

impl Backend {
    pub(crate) fn start() -> Self {
        Self::start_at("127.0.0.1:0")
    }

    pub(crate) fn start_at(address: &str) -> Self {
        let server = Arc::new(Server::http(address).unwrap());
        let state = Arc::<State>::default();
        let backend = Self {
            url: format!("http://{}", server.server_addr()),
            server: server.clone(),
            state: state.clone(),
        };
        std::thread::spawn(move || {
            for mut request in server.incoming_requests() {
                let (status, Page { headers, body }) = state.answer(&mut request);
                let response = Response::from_data(body).with_status_code(status);
                request.respond(headers.into_iter().fold(response, Response::with_header)).ok();
            }
        });
        backend
    }

    /// Answers every request for `path` with this page, whatever the request's method.
    pub(crate) fn serve(&self, path: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) {
        let headers = headers.iter().map(|&(key, value)| Header::from_bytes(key, value).unwrap());
        let page = Page { headers: headers.collect(), body: body.as_ref().into() };
        self.state.pages.lock().insert(path.into(), page);
    }

    /// Stops serving the page at `path`.
    pub(crate) fn withdraw(&self, path: &str) {
        self.state.pages.lock().remove(path);
    }

    /// Refuses every push with this HTTP status. `None` accepts pushes again.
    pub(crate) fn refuse_with(&self, status: Option<u16>) {
        self.state.refusal.store(status.unwrap_or(0), SeqCst);
    }

    /// Sets a rule that returns, for each push, the HTTP status with which to refuse it, or 0 to
    /// accept it.
    pub(crate) fn refuse_by_rule(&self, rule: impl FnMut(&Received) -> u16 + Send + 'static) {
        *self.state.refusal_rule.lock() = Some(Box::new(rule));
    }

    /// The pushes accepted so far, in order of arrival.
    pub(crate) fn requests(&self) -> Vec<Received> {
        self.state.accepted.lock().clone()
    }

    pub(crate) fn clear(&self) {
        self.state.accepted.lock().clear();
    }

    /// Decodes all accepted bodies as one message. Concatenating protobuf messages merges them.
    fn merged<M: Message + Default>(&self) -> M {
        let bodies: Vec<_> = self.requests().into_iter().flat_map(|request| request.body).collect();
        M::decode(&*bodies).unwrap()
    }

    /// The samples received by remote write.
    pub(crate) fn samples(&self) -> Samples {
        let request: WriteRequest = self.merged();
        request.assert_valid();
        Samples(request.samples())
    }

    /// The metrics received by OTLP, merged into one request.
    pub(crate) fn export(&self) -> Export {
        self.merged()
    }

    /// The config of an exporter `out` that sends remote write to this backend.
    pub(crate) fn remote_write(&self) -> String {
        format!("[exporters.out]\ntype = 'remote_write'\nurl = '{}/write'\n", self.url)
    }

    /// The config of an exporter `out` that sends OTLP to this backend.
    pub(crate) fn otlp(&self) -> String {
        format!("[exporters.out]\ntype = 'otlp'\nprotocol = 'http'\nendpoint = '{}'\n", self.url)
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

/// A config with one pipeline, from a receiver `in` to an exporter `out`. `receiver` is the
/// receiver's keys, and `exporter` is the exporter's whole table.
pub(crate) fn relay(receiver: &str, exporter: &str) -> String {
    format!(
        "[receivers.in]\n{receiver}\n{exporter}\n[pipelines.main]\nreceivers = ['in']\nexporters = ['out']\n"
    )
}

pub(crate) const REMOTE_WRITE_IN: &str = "type = 'remote_write'\nlisten = '127.0.0.1:0'";
pub(crate) const OTLP_IN: &str = "type = 'otlp'\nhttp = '127.0.0.1:0'\ngrpc = '127.0.0.1:0'";
