//! Tests the limits on the number of connections, on slow clients, and on the size of messages.

use std::io::{BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;

use super::pki::{Mount, Pki, SERVER};
use super::{PAGE, ask, connect, gateway, logs, read_head, read_message, sender, status, write_as};
use crate::support::backend::{OTLP_IN, relay};
use crate::support::otlp::{Export, send_grpc};
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::{assert_contains, becomes, eventually};

#[test]
fn past_the_limit_a_client_is_told_so_and_those_inside_go_on() {
    let config = format!("[service]\nadmin = '127.0.0.1:0'\n{}", relay(OTLP_IN, PAGE));
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -n 128 && exec \"$0\" run -c c", GPUPIPE]);
    let gpupipe = Gpupipe::once_ready(Process::start(&mut command, &[("c", &config)]));
    let url = gpupipe.otlp_grpc_url();
    let mut connected: Vec<_> = (0..32).map(|_| connect(&url)).collect();
    for stream in &mut connected {
        assert_eq!(status(ask(stream, "GET /", &[])), 404);
    }

    let limit = "limit of 32 connections";
    let refusal = ask(&mut connect(&url), "GET /", &[]).unwrap();
    assert_contains(&refusal, &["503", "retry-after", limit]);
    let refusal = send_grpc(&url, &Export::default()).unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::Unavailable);
    assert_contains(refusal.message(), &[limit]);
    assert_eq!(gpupipe.self_metric("gpupipe_connections_refused_total reason=limit"), 2.0);
    assert_eq!(status(ask(&mut connected[0], "GET /", &[])), 404);

    connected.pop();
    eventually(|| send_grpc(&url, &Export::default()));
}

#[test]
fn a_client_that_never_finishes_a_request_is_closed_and_one_that_did_is_not() {
    let mount = Mount::new(&Pki::new());
    let (plain, secure) = (gateway("", &[]), gateway(&mount.tls(SERVER), &[]));
    let mut used = connect(&plain.remote_write_url());
    assert_eq!(status(ask(&mut used, "GET /", &[])), 404);
    let stalled = [
        (&plain, &b""[..]),
        (&plain, b"POST / HTTP/1.1\r\nhost: loc"),
        (&plain, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
        (&secure, b""),
        (&secure, b"\x16\x03\x01"),
    ]
    .map(|(gateway, start)| {
        let mut stream = connect(&gateway.remote_write_url());
        stream.write_all(start).unwrap();
        stream
    });
    for mut stream in stalled {
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    for (gateway, count, cause) in [(&plain, 3.0, "no request within"), (&secure, 2.0, "handshake")]
    {
        becomes(|| gateway.self_metric("gpupipe_connections_refused_total reason=slow"), count);
        logs(gateway, &[cause]);
    }
    assert_eq!(status(ask(&mut used, "GET /", &[])), 404);
}

#[test]
fn headers_have_a_limit_that_a_large_token_is_under() {
    let gateway = gateway("", &[]);
    let send = |headers: &[&str]| ask(&mut connect(&gateway.remote_write_url()), "GET /", headers);
    let token = |kib: usize| format!("authorization: Bearer {}", "x".repeat(kib << 10));
    assert_eq!([send(&[&token(30)]), send(&["a: b"; 200])].map(status), [404, 431]);
    // Only the counter is checked for 200 KiB of headers. The server never reads the rest of the
    // request, so a TCP reset may discard its response.
    send(&[&token(200)]).ok();
    becomes(|| gateway.self_metric("gpupipe_connections_refused_total reason=headers"), 2.0);
    logs(&gateway, &["over the limit of 64 KiB"]);
}

#[test]
fn an_http2_client_is_told_its_limits() {
    let gateway = gateway("", &[]);
    let mut stream = connect(&gateway.otlp_grpc_url());
    let mut frame = [0; 9];
    stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    stream.read_exact(&mut frame).unwrap();
    let mut settings = vec![0; frame[2].into()];
    stream.read_exact(&mut settings).unwrap();
    // An HTTP/2 setting is a 16-bit id and a 32-bit value: here 128 streams, and 32 KiB of headers.
    let streams = [0, 3, 0, 0, 0, 128];
    let header_bytes = [0, 6, 0, 0, 128, 0];
    let settings = settings.as_chunks().0;
    assert!(settings.contains(&streams) && settings.contains(&header_bytes), "{settings:?}");
}

#[test]
fn pages_that_nobody_reads_hold_a_bounded_amount_of_memory() {
    let gateway = gateway("", &[]);
    let wide = "x".repeat(1 << 20);
    let series: Vec<_> = (0..30).map(|n| format!("m{n} wide={wide}")).collect();
    assert_eq!(write_as(&gateway.remote_write_url(), "", &series), 204);
    let begin = || {
        let mut stream = BufReader::new(connect(&gateway.process.logged("serving ")));
        stream.get_mut().write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        (status(read_head(&mut stream)), stream)
    };
    let (statuses, stalled): (Vec<_>, Vec<_>) = (0..9).map(|_| begin()).unzip();
    assert_eq!(statuses, [&[200; 8][..], &[503]].concat());
    drop(stalled);
    becomes(|| begin().0, 200);
}

#[test]
fn an_endless_response_to_a_push_is_cut_off_and_its_status_is_used() {
    let backend = TcpListener::bind("127.0.0.1:0").unwrap();
    let keys = format!("type = 'remote_write'\nurl = 'http://{}'", backend.local_addr().unwrap());
    let sender = sender("m", &keys, &[]);
    let mut stream = backend.accept().unwrap().0;
    read_message(&mut BufReader::new(&stream)).unwrap();
    stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
    let mebibytes = (0..64).take_while(|_| stream.write_all(&vec![0; 1 << 20]).is_ok()).count();
    assert!(mebibytes < 64);
    becomes(|| sender.self_metric("gpupipe_points_sent_total"), 1.0);
}
