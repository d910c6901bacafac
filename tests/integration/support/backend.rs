//! A small HTTP server that serves pages to scrape, and takes remote write and OTLP.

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

#[derive(Clone)]
pub(crate) struct Received {
    pub headers: HashMap<String, String>,
    /// Decompressed.
    pub body: Vec<u8>,
}

type Page = (Vec<Header>, Vec<u8>);

type Judge = Box<dyn FnMut(&Received) -> u16 + Send>;

#[derive(Default)]
struct State {
    pages: Mutex<HashMap<String, Page>>,
    accepted: Mutex<Vec<Received>>,
    /// The status with which pushes are refused, or 0.
    refusal: AtomicU16,
    /// Decides in place of that.
    judge: Mutex<Option<Judge>>,
}

pub(crate) struct Backend {
    pub url: String,
    server: Arc<Server>,
    state: Arc<State>,
}

impl State {
    fn answer(&self, request: &mut tiny_http::Request) -> (u16, Page) {
        let page = self.pages.lock().get(request.url()).cloned();
        if page.is_some() || *request.method() == Method::Get {
            return page.map_or((404, Page::default()), |page| (200, page));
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
        match self.judge.lock().as_mut().map_or(self.refusal.load(SeqCst), |judge| judge(&received))
        {
            0 => self.accepted.lock().push(received),
            429 => {
                return (429, (vec![Header::from_bytes("retry-after", "1").unwrap()], Vec::new()));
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
        let (server, state) = (Arc::new(Server::http(address).unwrap()), Arc::<State>::default());
        let backend = Self {
            url: format!("http://{}", server.server_addr()),
            server: server.clone(),
            state: state.clone(),
        };
        std::thread::spawn(move || {
            for mut request in server.incoming_requests() {
                let (status, (headers, body)) = state.answer(&mut request);
                let response = Response::from_data(body).with_status_code(status);
                request.respond(headers.into_iter().fold(response, Response::with_header)).ok();
            }
        });
        backend
    }

    pub(crate) fn serve(&self, path: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) {
        let headers = headers.iter().map(|&(key, value)| Header::from_bytes(key, value).unwrap());
        self.state.pages.lock().insert(path.into(), (headers.collect(), body.as_ref().into()));
    }

    pub(crate) fn withdraw(&self, path: &str) {
        self.state.pages.lock().remove(path);
    }

    pub(crate) fn refuse_with(&self, status: Option<u16>) {
        self.state.refusal.store(status.unwrap_or(0), SeqCst);
    }

    /// `judge` gives the status with which to refuse a push, or 0.
    pub(crate) fn judge(&self, judge: impl FnMut(&Received) -> u16 + Send + 'static) {
        *self.state.judge.lock() = Some(Box::new(judge));
    }

    pub(crate) fn requests(&self) -> Vec<Received> {
        self.state.accepted.lock().clone()
    }

    pub(crate) fn clear(&self) {
        self.state.accepted.lock().clear();
    }

    /// Every body as one message, which is what joining protobuf messages gives.
    fn merged<M: Message + Default>(&self) -> M {
        let bodies: Vec<_> = self.requests().into_iter().flat_map(|request| request.body).collect();
        M::decode(&*bodies).unwrap()
    }

    /// What came by remote write.
    pub(crate) fn samples(&self) -> Samples {
        let request: WriteRequest = self.merged();
        request.assert_valid();
        Samples(request.samples())
    }

    /// What came by OTLP.
    pub(crate) fn export(&self) -> Export {
        self.merged()
    }

    /// The config of an exporter `out` that sends remote write here.
    pub(crate) fn remote_write(&self) -> String {
        format!("[exporters.out]\ntype = 'remote_write'\nurl = '{}/write'\n", self.url)
    }

    /// The config of an exporter `out` that sends OTLP here.
    pub(crate) fn otlp(&self) -> String {
        format!("[exporters.out]\ntype = 'otlp'\nprotocol = 'http'\nendpoint = '{}'\n", self.url)
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

/// A config that joins the receiver `in`, which has these keys, to the exporter `out`.
pub(crate) fn relay(receiver: &str, exporter: &str) -> String {
    format!(
        "[receivers.in]\n{receiver}\n{exporter}\n[pipelines.main]\nreceivers = ['in']\nexporters = ['out']\n"
    )
}

pub(crate) const REMOTE_WRITE_IN: &str = "type = 'remote_write'\nlisten = '127.0.0.1:0'";
pub(crate) const OTLP_IN: &str = "type = 'otlp'\nhttp = '127.0.0.1:0'\ngrpc = '127.0.0.1:0'";
