//! The `file` exporter: writes OTLP/JSON, one request on each line, to a file or to standard
//! output.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use gpupipe_pipeline::component::{self, Context, Exporter, StartError};
use gpupipe_pipeline::config::{ConfigError, Flag};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp::OtlpEncoder;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::delivery::{Delivery, Format, Outcome, Packing, Transport};
use crate::shared_keys::with_shared_keys;

with_shared_keys! {
    [queue]
    /// `type = "file"`
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Config {
        /// The file to append to. Standard output if it is left out, or is `"-"`. With `fsync`,
        /// this file is synced too.
        path: Option<PathBuf>,
    }
}

impl component::Config<dyn Exporter> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let settings = self.queue_settings();
        let path = self.path.filter(|path| path != Path::new("-")).map(|p| context.resolve(&p));
        let fsync = self.fsync != Some(Flag(false));
        let connect = move || {
            let opened = match &path {
                Some(path) => File::options().create(true).append(true).open(path),
                None => io::stdout().as_fd().try_clone_to_owned().map(File::from),
            };
            opened.map(|file| Output { file: Arc::new(file), fsync }).map_err(|error| {
                let path = path.as_deref().unwrap_or(Path::new("standard output")).display();
                StartError(format!("cannot write to {path}: {error}. Change `path`, or its folder"))
            })
        };
        let packing = Packing { format: Format::Json, compression: Compression::None };
        let encoder = || Box::<OtlpEncoder>::default() as _;
        Ok(Box::new(Delivery::new(&context.meter, settings, encoder, packing, connect)))
    }
}

struct Output {
    file: Arc<File>,
    /// Whether to sync each write. The queue frees what has been written, so under `fsync` the
    /// output must survive a power cut too.
    fsync: bool,
}

/// Appends lines to the file. A write that fails part-way is truncated away, so that its retry
/// leaves no broken line.
fn append(mut file: &File, lines: &[u8], fsync: bool) -> io::Result<()> {
    let before = file.metadata()?;
    let mut result = file.write_all(lines);
    if result.is_ok() && fsync && before.is_file() {
        result = file.sync_data();
    }
    if result.is_err() {
        file.set_len(before.len()).ok();
    }
    result
}

impl Transport for Output {
    async fn send(&mut self, body: Bytes) -> Outcome {
        let file = self.file.clone();
        let fsync = self.fsync;
        let written = tokio::task::spawn_blocking(move || append(&file, &body, fsync)).await;
        match written.unwrap_or_else(|error| Err(error.into())) {
            Ok(()) => Outcome::ACCEPTED,
            // A pipe's reader does not come back, so a retry could never succeed.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                Outcome::Rejected(error.to_string())
            }
            Err(error) => Outcome::retry(format_args!("cannot write: {error}")),
        }
    }
}
