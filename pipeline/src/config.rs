//! What components' configs share: value types, the error that points into the file, and the
//! reading of the files that they name.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::{from_text, schema};
use parking_lot::Mutex;
use serde::de::{self, Deserialize, Deserializer};
use serde::{Serialize, Serializer};

/// One step of the path from a component's table to a value: a key, or a position in a list.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Step {
    Key(&'static str),
    Index(usize),
}

/// A config that is well-formed but cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct ConfigError {
    /// The path to the value at fault. The error is shown at the last step that exists.
    pub path: Vec<Step>,
    /// What is wrong with the value.
    pub cause: String,
    /// What the user should change.
    pub fix: String,
}

impl ConfigError {
    /// Creates an error that points at the value of `key`.
    pub fn new(key: &'static str, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { path: vec![Step::Key(key)], cause: cause.into(), fix: fix.into() }
    }

    /// Makes the error's path start inside item `index` of the list `key`.
    pub fn within(mut self, key: &'static str, index: usize) -> Self {
        self.path.splice(0..0, [Step::Key(key), Step::Index(index)]);
        self
    }
}

schema!(Period<false>, |_| { "type": "string", "title": "duration" });
schema!(Period<true>, |_| { "type": "string", "title": "duration" });
schema!(Flag, |_| { "type": ["boolean", "string"], "title": "boolean" });
schema!(Size, |_| { "type": ["integer", "string"], "minimum": 1, "title": "size" });
schema!(Listen, |_| { "type": "string", "title": "address" });

/// A duration such as `"10s"` or `"1h30m"`: whole milliseconds, and a year at most. A duration of
/// zero is accepted only if `ZERO` is true.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period<const ZERO: bool = false>(pub Duration);

impl<const ZERO: bool> Period<ZERO> {
    /// Creates a period of whole seconds, for a key's default.
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl<const ZERO: bool> FromStr for Period<ZERO> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let period = humantime::parse_duration(text).map_err(|_| {
            format!(
                "{text:?} is not a duration; write a number and a unit, as in \"10s\" or \"1m\""
            )
        })?;
        if period.is_zero() && !ZERO {
            Err("the duration is zero; write a longer one, such as \"10s\"".into())
        } else if period.subsec_nanos() % 1_000_000 != 0 {
            Err(format!("{text:?} is too fine; write whole milliseconds, as in \"500ms\""))
        } else if period > Duration::from_hours(366 * 24) {
            Err(format!("{text:?} is too long; write a year at most"))
        } else {
            Ok(Self(period))
        }
    }
}

impl<'de, const ZERO: bool> Deserialize<'de> for Period<ZERO> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer, "a duration in quotes, such as \"10s\"")
    }
}

impl<const ZERO: bool> Serialize for Period<ZERO> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&humantime::format_duration(self.0).to_string().replace(' ', ""))
    }
}

/// A boolean that may also be written as text, so that it can come from an environment variable.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Flag(pub bool);

impl<'de> Deserialize<'de> for Flag {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct FlagVisitor;

        impl de::Visitor<'_> for FlagVisitor {
            type Value = Flag;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("true or false")
            }

            fn visit_bool<E: de::Error>(self, value: bool) -> Result<Flag, E> {
                Ok(Flag(value))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Flag, E> {
                match text.to_ascii_lowercase().as_str() {
                    "true" | "t" | "1" => Ok(Flag(true)),
                    "false" | "f" | "0" => Ok(Flag(false)),
                    _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
                }
            }
        }

        deserializer.deserialize_any(FlagVisitor)
    }
}

/// A number of bytes above zero: an integer, or text such as `"512MiB"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(pub usize);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct SizeVisitor;

        impl de::Visitor<'_> for SizeVisitor {
            type Value = Size;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a number of bytes above zero, or a size such as \"512MiB\"")
            }

            fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<Size, E> {
                match usize::try_from(bytes) {
                    Ok(size) if size > 0 => Ok(Size(size)),
                    _ => Err(E::invalid_value(de::Unexpected::Signed(bytes), &self)),
                }
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
                match text.parse::<bytesize::ByteSize>().map(|size| i64::try_from(size.0)) {
                    Ok(Ok(bytes)) => self.visit_i64(bytes),
                    _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
                }
            }
        }

        deserializer.deserialize_any(SizeVisitor)
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        for (bits, unit) in [(30, "GiB"), (20, "MiB"), (10, "KiB")] {
            if self.0.trailing_zeros() >= bits {
                return serializer.collect_str(&format_args!("{}{unit}", self.0 >> bits));
            }
        }
        self.0.serialize(serializer)
    }
}

/// An address to listen on: `"127.0.0.1:9400"`, `"localhost:9400"`, or `":9400"` for every IPv4
/// interface.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Listen(pub SocketAddr);

impl Listen {
    /// Creates an address on `127.0.0.1`, where every listener is by default.
    pub const fn loopback(port: u16) -> Self {
        Self(SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), port))
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = match text.split_once(':') {
            Some(("localhost", port)) => format!("127.0.0.1:{port}").parse(),
            Some(("", port)) => format!("0.0.0.0:{port}").parse(),
            _ => text.parse(),
        };
        address.map(Self).map_err(|_| {
            format!(
                "{text:?} is not an address to listen on; write an IP address and a port, \
                 as in \"127.0.0.1:9400\" or \"0.0.0.0:9400\""
            )
        })
    }
}

impl<'de> Deserialize<'de> for Listen {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer, "an address in quotes, such as \"127.0.0.1:9400\"")
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Reads a text file as editors save it: UTF-8, or UTF-16 if a byte-order mark says so. The mark
/// is removed and CRLF becomes LF.
pub fn read_text(path: &Path) -> std::io::Result<String> {
    let bytes = std::fs::read(path)?;
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = rest.as_chunks().0.iter().copied().map(unit);
        char::decode_utf16(units).collect::<Result<String, _>>().map_err(std::io::Error::other)
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = good.iter().filter(|&&byte| byte == b'\n').count() + 1;
            std::io::Error::other(format!("line {line} is not UTF-8; save the file as UTF-8"))
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

type FileText = Result<Arc<str>, String>;

/// The contents of the files that a config names, as first read. With this cache the same config
/// can be built again after the files have changed.
#[derive(Clone, Default)]
pub struct FileCache(Arc<Mutex<BTreeMap<PathBuf, FileText>>>);

impl FileCache {
    /// Returns a file's text from the cache, reading it with [`read_text`] the first time.
    pub fn read(&self, path: &Path) -> FileText {
        let read = || read_text(path).map(Arc::from).map_err(|error| error.to_string());
        self.0.lock().entry(path.into()).or_insert_with(read).clone()
    }

    /// Makes [`read`](Self::read) give `text` for `path`.
    pub fn insert(&self, path: PathBuf, text: Arc<str>) {
        self.0.lock().insert(path, Ok(text));
    }

    /// Lists the files that have been asked for, including those that could not be read.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.0.lock().keys().cloned().collect()
    }
}
