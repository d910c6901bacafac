//! The HTTP server of every component that listens on a port.

mod activity;
mod auth;
mod config;
mod connection;
mod limits;
mod tls;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use auth::{AuthError, ListenerAuth, Tenant};
pub use config::{ListenerConfig, Purpose};
use connection::{Connection, Shared};
use gpupipe_pipeline::component::{StartError, Stop};
use gpupipe_pipeline::config::Listen;
use gpupipe_pipeline::throttle::Throttle;
use limits::{Reason, Refusals};
pub use tls::ServerTls;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::message::{Request, Response};

/// The length of the accept queue, sized for a fleet that reconnects all at once. The kernel may
/// allow less.
const BACKLOG: u32 = 4096;

/// An open port that speaks HTTP/1.1 and HTTP/2.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    config: ListenerConfig,
}

impl Server {
    /// Reads the listener's certificate and secret files, and opens the port. `setting` names the
    /// config key of the address, for error messages.
    pub fn bind(
        listen: Listen,
        setting: &str,
        config: &ListenerConfig,
    ) -> Result<Self, StartError> {
        config.0.files.start()?;
        let open = || -> io::Result<Self> {
            let socket =
                if listen.0.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(listen.0)?;
            let listener = socket.listen(BACKLOG)?;
            Ok(Self { address: listener.local_addr()?, listener, config: config.clone() })
        };
        open().map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::AddrInUse => format!(
                    "the port is already in use. Stop what holds it (`ss -ltnp 'sport = :{}'` \
                     shows it), or choose another with {setting}",
                    listen.0.port()
                ),
                io::ErrorKind::AddrNotAvailable => {
                    format!("this machine has no such address. Change {setting}")
                }
                io::ErrorKind::PermissionDenied => {
                    format!("permission denied. Choose a port above 1023 with {setting}")
                }
                _ => format!("{error}. Check {setting}"),
            };
            StartError(format!("cannot listen on {listen}: {advice}"))
        })
    }

    /// The bound address, which has the real port if port 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether the server speaks TLS.
    pub fn is_secure(&self) -> bool {
        self.config.0.tls.is_some()
    }

    /// The server's scheme and address, such as `https://127.0.0.1:4317`.
    pub fn url(&self) -> String {
        format!("{}://{}", if self.is_secure() { "https" } else { "http" }, self.address)
    }

    /// Serves requests until `stop`, then frees the port and waits for the running requests.
    ///
    /// The server authenticates no request: `handler` must call [`ListenerConfig::admit`].
    pub async fn serve<H, F>(self, stop: Stop, handler: H)
    where
        H: Fn(Request) -> F + Send + Sync + 'static,
        F: Future<Output = Response> + Send + 'static,
    {
        let Self { listener, address, config } = self;
        let connections = TaskTracker::new();
        let failures = Throttle::default();
        let limit = limits::max_connections();
        let full: Arc<str> = format!("the listener is at its limit of {limit} connections").into();
        let slots = Arc::new(Semaphore::new(limit));
        // A few connections over the limit are served only to be told about the limit. Any beyond
        // those are closed unanswered.
        let refused = Arc::new(Semaphore::new(limit / 16 + 1));
        let refusals = Refusals::new(&config.0.meter);
        let shared = Arc::new(Shared { config, refusals, stop: stop.clone(), handler });
        while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
            let (stream, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    if failures.allows() {
                        let span = shared.config.0.meter.span();
                        tracing::warn!(
                            parent: span,
                            "cannot accept a connection on {address}: {error}"
                        );
                    }
                    stop.run_until_cancelled(tokio::time::sleep(Duration::from_millis(100))).await;
                    continue;
                }
            };
            if let Ok(slot) = slots.clone().try_acquire_owned() {
                let connection = Connection::new(shared.clone(), peer, None);
                connections.spawn(async move {
                    connection.run(stream).await;
                    drop(slot);
                });
                continue;
            }
            shared.refusals.add(Reason::Limit, peer, &full);
            if let Ok(slot) = refused.clone().try_acquire_owned() {
                let connection = Connection::new(shared.clone(), peer, Some(full.clone()));
                connections.spawn(async move {
                    tokio::time::timeout(limits::REFUSAL_TIMEOUT, connection.run(stream))
                        .await
                        .ok();
                    drop(slot);
                });
            }
        }
        drop(listener);
        connections.close();
        connections.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use gpupipe_pipeline::component::Context;
    use gpupipe_pipeline::metrics::{Registry, Role};
    use http::StatusCode;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;
    use crate::http::text_reply;

    #[tokio::test]
    async fn stopping_frees_the_port_while_a_request_is_still_answered() {
        let meter = Registry::default().meter(Role::Receiver, "in");
        let context = Context::new(meter, "".as_ref());
        let config =
            ListenerConfig::new(Purpose::Receiver, None, None, Default::default(), &context);
        let config = config.unwrap();
        let server = Server::bind(Listen::loopback(0), "", &config).unwrap();
        let address = server.address();
        let stop = Stop::new();
        let begun = Stop::new();
        let finish = Stop::new();
        let signals = (begun.clone(), finish.clone());
        let serving = tokio::spawn(server.serve(stop.clone(), move |_| {
            let (begun, finish) = signals.clone();
            async move {
                begun.cancel();
                finish.cancelled().await;
                text_reply(StatusCode::OK, "done")
            }
        }));
        let mut stalled = TcpStream::connect(address).await.unwrap();
        stalled.write_all(b"GET / HT").await.unwrap();
        let mut client = TcpStream::connect(address).await.unwrap();
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        begun.cancelled().await;

        stop.cancel();
        tokio::task::yield_now().await;
        Server::bind(Listen(address), "", &config).unwrap();
        finish.cancel();
        let mut answer = String::new();
        client.read_to_string(&mut answer).await.unwrap();
        assert!(answer.ends_with("done\n"), "{answer}");
        serving.await.unwrap();
    }
}
