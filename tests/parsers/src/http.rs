//! Checks the parsers around a request's body: URLs, compression, and gRPC's framing and status.

use gpupipe_net::http::{Url, grpc};
use gpupipe_wire::MAX_BODY_BYTES;
use gpupipe_wire::compress::Compression;
use http::{HeaderMap, HeaderValue};

use crate::parser::{Parser, split_first_line, text_seeds};

const COMPRESSIONS: [Compression; 3] = [Compression::Snappy, Compression::Gzip, Compression::Zstd];

pub(crate) const PARSERS: &[Parser] = &[
    Parser::new(url, || {
        text_seeds(&[
            "https://me:p%40ss@host/write?token=x\n/a/b?c",
            "http://h/a/b\u{85}?c\n.././d",
            "http://[::1]:90\nhttp://[::1]:90/x",
        ])
    }),
    Parser::new(frame, || {
        [false, true].map(|flag| grpc::frame(flag, |out| out.extend(b"hello"))).into()
    }),
    Parser::new(status, || text_seeds(&["14\ntry%20again %E2%82%AC\nCA4SA2FiYw==", "0"])),
    Parser::new(compressed, || {
        let body = |(number, compression): (u8, Compression)| {
            [vec![number], compression.body(b"gpu_power_watts 1\n".repeat(9)).unwrap()].concat()
        };
        (0..).zip(COMPRESSIONS).map(body).collect()
    }),
];

/// A URL is displayed as the same page with no credentials or query, and following a redirect never
/// changes the server.
fn url(bytes: &[u8]) -> bool {
    let (text, location) = split_first_line(bytes);
    let Ok(url) = text.parse::<Url>() else { return false };
    let shown = url.to_string();
    assert!(!url.host_and_port().contains('@') && !shown.contains('?'));
    // Skip hosts with brackets: the `http` crate accepts brackets anywhere in a host, and then
    // misplaces the port.
    if !url.host_and_port().contains(['[', ']']) {
        assert_eq!(
            shown.parse::<Url>().map(|again| again.to_string()),
            Ok(shown.trim_end().into())
        );
    }
    for next in url.on_same_server(&location).into_iter().chain([url.with_path(&location)]) {
        assert_eq!(
            (next.is_secure(), next.host_and_port()),
            (url.is_secure(), url.host_and_port())
        );
    }
    true
}

/// Adding and removing gRPC's message frame undo each other.
fn frame(bytes: &[u8]) -> bool {
    let framed = grpc::frame(true, |out| out.extend(bytes));
    assert_eq!(grpc::unframe(&framed.into()), Ok((true, bytes.to_vec().into())));
    let Ok((flag, message)) = grpc::unframe(&bytes.to_vec().into()) else { return false };
    assert_eq!(grpc::frame(flag, |out| out.extend(message)), bytes);
    true
}

/// A gRPC status keeps its code and details when it is written as a response and parsed again.
fn status(bytes: &[u8]) -> bool {
    let mut headers = HeaderMap::new();
    let names = ["grpc-status", "grpc-message", "grpc-status-details-bin"];
    for (name, line) in names.into_iter().zip(bytes.split(|&byte| byte == b'\n')) {
        if let Ok(value) = HeaderValue::from_bytes(line) {
            headers.insert(name, value);
        }
    }
    let Some(status) = grpc::status(&headers) else { return false };
    assert!(status.message().len() + status.details().len() <= bytes.len());
    let again = grpc::status(grpc::respond(Err(status.clone())).headers()).unwrap();
    assert_eq!((again.code(), again.details()), (status.code(), status.details()));
    true
}

/// Compression round-trips, decompression keeps to the size limit, and snappy agrees with `snap`.
/// The first byte of the input chooses the compression.
fn compressed(bytes: &[u8]) -> bool {
    let Some((&number, body)) = bytes.split_first() else { return false };
    let compression = COMPRESSIONS[usize::from(number) % COMPRESSIONS.len()];
    let packed = compression.body(body.to_vec()).unwrap();
    assert_eq!(compression.decompress(packed.into()).unwrap(), body);
    let plain = compression.decompress(body.to_vec().into());
    // The `snap` crate is the reference only for plausible sizes: it allocates whatever size a block
    // claims, and accepts an empty input as a block.
    let has_plausible_size =
        snap::raw::decompress_len(body).is_ok_and(|size| (1..1 << 20).contains(&size));
    if compression == Compression::Snappy
        && has_plausible_size
        && let Ok(reference) = snap::raw::Decoder::new().decompress_vec(body)
    {
        assert_eq!(plain.as_deref(), Ok(&reference[..]));
    }
    let Ok(plain) = plain else { return false };
    assert!(plain.len() <= MAX_BODY_BYTES);
    true
}
