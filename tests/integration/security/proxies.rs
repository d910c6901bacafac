//! Tests sending and scraping through a small HTTP proxy on loopback.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;

use super::pki::{CLIENT, MUTUAL, Mount, Pki};
use super::{PAGE, address, gateway, logs, push_protocols, read_head, sender, shows};
use crate::support::backend::{Backend, TEXT, relay};
use crate::support::process::{GPUPIPE, Gpupipe, Process};

/// An HTTP proxy that requires the user `me` and the password `sesame`.
struct Proxy {
    address: String,
    /// The request line of each connection that the proxy forwarded.
    passed: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let proxy = Self { address, passed: Arc::default() };
        let passed = proxy.passed.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let passed = passed.clone();
                std::thread::spawn(move || relay_bytes(client, &passed));
            }
        });
        proxy
    }

    /// The HTTP method of each connection that the proxy forwarded since the last call.
    fn methods(&self) -> Vec<String> {
        let lines = std::mem::take(&mut *self.passed.lock());
        lines.iter().map(|line| line.split(' ').next().unwrap().into()).collect()
    }
}

fn relay_bytes(mut client: TcpStream, passed: &Mutex<Vec<String>>) -> io::Result<()> {
    let mut from_client = BufReader::new(client.try_clone()?);
    let head = read_head(&mut from_client)?;
    if !head.contains("uthorization: Basic bWU6c2VzYW1l\r\n") {
        client.write_all(b"HTTP/1.1 407 No\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")?;
        return io::copy(&mut from_client, &mut io::sink()).map(drop);
    }
    let target = address(head.split(' ').nth(1).unwrap());
    assert!(target.starts_with("127.0.0.1:"), "{head}");
    let mut server = TcpStream::connect(target)?;
    if let Some(request_line) = head.lines().next() {
        passed.lock().push(request_line.to_owned());
    }
    if head.starts_with("CONNECT") {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    } else {
        server.write_all(head.replacen(&format!("http://{target}"), "", 1).as_bytes())?;
    }
    let mut from_server = server.try_clone()?;
    std::thread::spawn(move || {
        io::copy(&mut from_server, &mut client).and_then(|_| client.shutdown(Shutdown::Both))
    });
    io::copy(&mut from_client, &mut server).and_then(|_| server.shutdown(Shutdown::Both))
}

#[test]
fn plain_http_is_forwarded_and_grpc_and_tls_take_a_tunnel() {
    let (proxy, mount) = (Proxy::start(), Mount::new(&Pki::new()));
    let through = format!("proxy = 'http://me:sesame@{}'\n", proxy.address);
    for (scheme, server, client, methods) in [
        ("http", String::new(), String::new(), ["POST", "CONNECT", "POST"]),
        ("https", mount.tls(MUTUAL), mount.tls(CLIENT), ["CONNECT"; 3]),
    ] {
        let gateway = gateway(&server, &[]);
        for ((name, keys), method) in push_protocols(&gateway, scheme).into_iter().zip(methods) {
            let _sender = sender(name, &format!("{keys}{through}{client}"), &[]);
            shows(&gateway, &format!("{name} 1"));
            assert_eq!(proxy.methods().last().unwrap(), method, "{name} over {scheme}");
        }
    }
}

#[test]
fn data_waits_while_the_proxy_refuses_the_password() {
    let (proxy, gateway) = (Proxy::start(), gateway("", &[]));
    let through = format!(
        "proxy = {{ url = 'http://{}', auth = {{ username = 'me', password_file = 'p' }} }}",
        proxy.address
    );
    let senders = push_protocols(&gateway, "http")
        .map(|(name, keys)| (name, sender(name, &(keys + &through), &[("p", "stale")])));
    for (name, sender) in &senders {
        logs(sender, &[if *name == "grpc" { "proxy authorization required" } else { "407" }]);
        sender.process.write("p", "sesame");
    }
    for (name, _) in &senders {
        shows(&gateway, &format!("{name} 1"));
    }
}

#[test]
fn the_environment_counts_only_when_it_is_asked_for() {
    let backend = Backend::start();
    backend.serve("/metrics", TEXT, "m 1\n");
    for (key, exempt, is_used) in [
        ("", "", false),
        ("proxy = 'environment'", "", true),
        ("proxy = 'environment'", "127.0.0.0/8", false),
    ] {
        let scrape = format!("type = 'scrape'\ntargets = ['{}']\n{key}", backend.url);
        let config = format!("[service]\nadmin = '127.0.0.1:0'\n{}", relay(&scrape, PAGE));
        let proxy = Proxy::start();
        let mut command = Command::new(GPUPIPE);
        command.args(["run", "-c", "c"]).env_clear().env("NO_PROXY", exempt);
        command.env("HTTP_PROXY", format!("http://me:sesame@{}", proxy.address));
        shows(&Gpupipe::once_ready(Process::start(&mut command, &[("c", &config)])), "\nm{");
        assert_eq!(!proxy.methods().is_empty(), is_used, "{key} {exempt}");
    }
}
