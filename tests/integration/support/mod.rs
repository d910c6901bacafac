//! Helpers shared by the integration tests. Every server listens on loopback, on a port that the
//! kernel chose.

pub(crate) mod agent;
pub(crate) mod backend;
pub(crate) mod browser;
pub(crate) mod dns;
pub(crate) mod kubelet;
pub(crate) mod lab;
pub(crate) mod needs;
pub(crate) mod nvidia;
pub(crate) mod otlp;
pub(crate) mod peers;
pub(crate) mod process;
pub(crate) mod prompb;
pub(crate) mod sample;

use std::fmt::Debug;
use std::net::TcpListener;
use std::time::{Duration, Instant, SystemTime};

/// How long a test waits for a condition or an HTTP response. The limit is generous, since only a
/// failing test reaches it.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Retries `attempt` until it returns `Ok`. Panics with the last error after [`TIMEOUT`].
#[track_caller]
pub(crate) fn eventually<T, E: Debug>(mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if Instant::now() > deadline => panic!("it never happened: {error:#?}"),
            Err(_) => std::thread::sleep(Duration::from_millis(50)),
        }
    }
}

/// Waits until `read` gives `expected`.
#[track_caller]
pub(crate) fn becomes<T: PartialEq<U> + Debug, U: Debug>(mut read: impl FnMut() -> T, expected: U) {
    eventually(|| match read() {
        found if found == expected => Ok(()),
        found => Err(("found", found, "expected", &expected)),
    });
}

/// The absolute form of a path relative to the repository's root.
pub(crate) fn in_repository(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The name and text of each file whose name ends with `suffix`, in a folder of the repository.
pub(crate) fn files_in(folder: &str, suffix: &str) -> Vec<(String, String)> {
    let entries = std::fs::read_dir(in_repository(folder)).unwrap().map(Result::unwrap);
    let named = entries.map(|entry| (entry.file_name().into_string().unwrap(), entry.path()));
    let named = named.filter(|(name, _)| name.ends_with(suffix));
    let files: Vec<_> =
        named.map(|(name, path)| (name, std::fs::read_to_string(path).unwrap())).collect();
    assert!(!files.is_empty(), "{folder} has no {suffix}");
    files
}

pub(crate) fn now_millis() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// A loopback address on which nothing listens. Use it for a program that cannot choose its own
/// port, or for a backend that is down.
pub(crate) fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

pub(crate) fn client() -> ureq::Agent {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    config.timeout_global(Some(TIMEOUT)).build().into()
}

pub(crate) fn get(url: &str) -> (u16, String) {
    let mut response = client().get(url).call().unwrap();
    (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
}

pub(crate) fn post(url: &str, headers: &[(&str, &str)], body: &[u8]) -> (u16, Vec<u8>) {
    let request = headers.iter().fold(client().post(url), |r, (key, value)| r.header(*key, *value));
    let mut response = request.send(body).unwrap();
    (response.status().as_u16(), response.body_mut().read_to_vec().unwrap())
}

pub(crate) fn gzip(plain: &[u8]) -> Vec<u8> {
    read_all(flate2::read::GzEncoder::new(plain, flate2::Compression::fast()))
}

fn read_all(mut reader: impl std::io::Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
