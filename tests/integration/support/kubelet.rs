//! A fake of the kubelet's pod resources socket, for faults that a real kubelet cannot be made to
//! show.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpupipe_net::http::grpc;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::runtime::Runtime;

/// How the fake kubelet answers a `List` call.
#[derive(Clone)]
pub(crate) enum Reply {
    Bytes(Vec<u8>),
    RateLimited,
    Never,
}

/// Encodes a length-delimited protobuf field.
fn field(number: u32, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(number, &body.to_vec(), &mut bytes);
    bytes
}

/// A reply that lists these pods. Each pod is written as `namespace/name`, followed by the device
/// ids of its one container, `main`.
pub(crate) fn listing<S: AsRef<str>>(pods: &[S]) -> Reply {
    let pod = |text: &S| {
        let mut words = text.as_ref().split(' ');
        let (namespace, name) = words.next().unwrap().split_once('/').unwrap();
        let device =
            |id: &str| field(2, &[field(1, b"nvidia.com/gpu"), field(2, id.as_bytes())].concat());
        let container: Vec<_> =
            field(1, b"main").into_iter().chain(words.flat_map(device)).collect();
        field(
            1,
            &[field(1, name.as_bytes()), field(2, namespace.as_bytes()), field(3, &container)]
                .concat(),
        )
    };
    Reply::Bytes(pods.iter().flat_map(pod).collect())
}

pub(crate) struct Kubelet {
    folder: tempfile::TempDir,
    reply: Arc<Mutex<Reply>>,
    runtime: Option<Runtime>,
}

impl Kubelet {
    pub(crate) fn start(pods: &[&str]) -> Self {
        let reply = Arc::new(Mutex::new(listing(pods)));
        let mut kubelet = Self { folder: tempfile::tempdir().unwrap(), reply, runtime: None };
        kubelet.restart();
        kubelet
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.folder.path().join("kubelet.sock")
    }

    /// The keys of a `kubelet` receiver that queries this fake.
    pub(crate) fn receiver(&self) -> String {
        format!(
            "type = 'kubelet'\ninterval = '100ms'\nnode = 'n1'\napi_server = false\nsocket = '{}'\n",
            self.socket().display()
        )
    }

    pub(crate) fn answer(&self, reply: Reply) {
        *self.reply.lock() = reply;
    }

    pub(crate) fn list(&self, pods: &[&str]) {
        self.answer(listing(pods));
    }

    /// Stops serving. The socket file stays behind, as it does when a real kubelet stops.
    pub(crate) fn stop(&mut self) {
        self.runtime = None;
    }

    pub(crate) fn restart(&mut self) {
        self.stop();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = self.runtime.insert(runtime.unwrap());
        let _inside = runtime.enter();
        runtime.spawn(serve(bind(&self.folder.path().join("kubelet.sock")), self.reply.clone()));
    }
}

fn bind(socket: &Path) -> tokio::net::UnixListener {
    std::fs::remove_file(socket).ok();
    tokio::net::UnixListener::bind(socket).unwrap()
}

async fn serve(listener: tokio::net::UnixListener, reply: Arc<Mutex<Reply>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let reply = reply.lock().clone();
        let service = hyper::service::service_fn(move |request: http::Request<_>| {
            assert_eq!(request.uri().path(), "/v1.PodResourcesLister/List");
            let reply = reply.clone();
            async move {
                Ok::<_, Infallible>(grpc::respond(match reply {
                    Reply::Bytes(bytes) => Ok(bytes),
                    Reply::RateLimited => {
                        Err(tonic::Status::resource_exhausted("rejected by rate limit"))
                    }
                    Reply::Never => std::future::pending().await,
                }))
            }
        });
        let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        tokio::spawn(server.serve_connection(TokioIo::new(stream), service));
    }
}
