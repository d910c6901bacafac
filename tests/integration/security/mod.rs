//! Tests TLS, authentication, tenants, proxies, the redaction of secrets, and connection limits.

mod admin;
mod connections;
mod credentials;
mod peers;
pub(crate) mod pki;
mod proxies;
mod secrets;
mod tenants;
mod tls;

use std::io::{self, BufRead, Read, Write};
use std::net::TcpStream;

use prost::Message;

use crate::support::backend::{OTLP_IN, REMOTE_WRITE_IN, relay};
use crate::support::process::Gpupipe;
use crate::support::prompb::{self, WriteRequest, snappy};
use crate::support::sample::Sample;
use crate::support::{assert_contains, eventually, now_millis, post};

const PAGE: &str = "[exporters.out]\ntype = 'prometheus'\nlisten = '127.0.0.1:0'\n";

/// The host and port of a URL.
fn address(url: &str) -> &str {
    url.split_once("://").map_or(url, |(_, rest)| rest).split('/').next().unwrap()
}

fn connect(url: &str) -> TcpStream {
    let stream = TcpStream::connect(address(url)).unwrap();
    stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    stream
}

/// Reads the first line and the headers of an HTTP message.
fn read_head(stream: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

/// Reads the head and body of an HTTP message. With no `content-length`, the body is empty.
fn read_message(stream: &mut impl BufRead) -> io::Result<(String, Vec<u8>)> {
    let head = read_head(stream)?;
    let lower = head.to_lowercase();
    let length = lower.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body)?;
    Ok((head, body))
}

/// Sends an HTTP request with no body, such as `GET /`, and returns the whole response.
fn ask(stream: &mut (impl Read + Write), request: &str, headers: &[&str]) -> io::Result<String> {
    let mut lines: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    if !headers.iter().any(|header| header.starts_with("host")) {
        lines.push_str("host: localhost\r\n");
    }
    stream.write_all(format!("{request} HTTP/1.1\r\n{lines}\r\n").as_bytes())?;
    let (head, body) = read_message(&mut io::BufReader::new(stream))?;
    Ok(head + &String::from_utf8_lossy(&body))
}

fn status(answer: io::Result<String>) -> u16 {
    answer.unwrap().split(' ').nth(1).unwrap().parse().unwrap()
}

/// Sends each series with the value 1 by remote write, and returns the HTTP status.
fn write_as(url: &str, authorization: &str, series: &[impl AsRef<str>]) -> u16 {
    let now = now_millis();
    let samples: Vec<_> = series.iter().map(|text| Sample::new(text.as_ref(), now, 1.0)).collect();
    let headers = [&prompb::HEADERS[..], &[("authorization", authorization)]].concat();
    post(url, &headers, &snappy(&WriteRequest::of(&samples).encode_to_vec())).0
}

/// Starts a gpupipe that has one sample of `name` to deliver. `exporter` is its exporter's keys.
fn sender(name: &str, exporter: &str, files: &[(&str, &str)]) -> Gpupipe {
    let config = relay(REMOTE_WRITE_IN, &format!("[exporters.out]\n{exporter}"));
    let sender = Gpupipe::run_with(&config, files);
    assert_eq!(write_as(&sender.remote_write_url(), "", &[name]), 204);
    sender
}

/// Starts a gpupipe that serves what it receives on a Prometheus page. Its remote write and OTLP
/// receivers both get `keys`.
fn gateway(keys: &str, files: &[(&str, &str)]) -> Gpupipe {
    let config = format!(
        "[receivers.write]\n{REMOTE_WRITE_IN}\n{keys}\n[receivers.otlp]\n{OTLP_IN}\n{keys}\n{PAGE}\
         [pipelines.main]\nreceivers = ['write', 'otlp']\nexporters = ['out']"
    );
    Gpupipe::run_with(&config, files)
}

/// The name of each protocol that `gateway` accepts, with the keys of an exporter that uses it.
fn push_protocols(gateway: &Gpupipe, scheme: &str) -> [(&'static str, String); 3] {
    let at = |prefix| format!("{scheme}://{}", gateway.process.logged(prefix));
    [
        ("write", format!("type = 'remote_write'\nurl = '{}'\n", gateway.remote_write_url())),
        ("grpc", format!("type = 'otlp'\nendpoint = '{}'\n", at("OTLP/grpc on "))),
        (
            "http",
            format!("type = 'otlp'\nprotocol = 'http'\nendpoint = '{}'\n", at("OTLP/http on ")),
        ),
    ]
}

/// Waits until the gateway's Prometheus page contains `text`.
#[track_caller]
fn shows(gateway: &Gpupipe, text: &str) {
    eventually(|| Some(gateway.page()).filter(|page| page.contains(text)).ok_or(text));
}

/// Waits until the log contains the first of `parts`, and asserts that it contains the others too.
#[track_caller]
fn logs(gpupipe: &Gpupipe, parts: &[&str]) {
    let log = || Some(gpupipe.process.log()).filter(|log| log.contains(parts[0])).ok_or(parts[0]);
    assert_contains(&eventually(log), parts);
}
