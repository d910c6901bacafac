//! Writes OTLP/JSON, one request a line, to a file or to standard output.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use gpupipe_pipeline::component::{self, Context, Exporter, StartError};
use gpupipe_pipeline::config::{ConfigError, Flag, Period, Size};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp::OtlpEncoder;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::delivery::{self, Delivery, Format, OnFull, Outcome, Packing, Settings, Transport};

/// `type = "file"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The file to append to. Standard output if it is left out, or is `"-"`.
    path: Option<PathBuf>,
    /// The size of the queue, as compressed. On a disk it counts whole blocks of the files, and is
    /// 64 KiB at least.
    #[serde(default = "delivery::default_queue_size")]
    max_queue_size: Size,
    /// `block` pushes back on the receivers, and so holds up their other exporters too.
    /// `drop_oldest` drops and counts instead.
    #[serde(default)]
    on_full: OnFull,
    /// Drops and counts what has waited for longer.
    max_queue_age: Option<Period>,
    /// Acknowledges only what has been synced. It needs a `state_dir`. The output is synced too.
    #[schemars(extend("default" = false))]
    fsync: Option<Flag>,
}

impl component::Config<dyn Exporter> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let path = self.path.filter(|path| path != Path::new("-")).map(|p| context.resolve(&p));
        let fsync = self.fsync == Some(Flag(true));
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
        let (settings, encoder) = (
            Settings::new(self.max_queue_size, self.max_queue_age, self.on_full, self.fsync),
            || Box::<OtlpEncoder>::default() as _,
        );
        Ok(Box::new(Delivery::new(&context.meter, settings, encoder, packing, connect)))
    }
}

struct Output {
    file: Arc<File>,
    /// The queue lets go of what has been written, so that must outlast a power cut too.
    fsync: bool,
}

/// A write that fails part-way is taken back, so that the retry leaves no broken line.
fn append(mut file: &File, lines: &[u8], fsync: bool) -> io::Result<()> {
    let (before, written) = (file.metadata()?, file.write_all(lines));
    written
        .and_then(|()| if fsync && before.is_file() { file.sync_data() } else { Ok(()) })
        .inspect_err(|_| drop(file.set_len(before.len())))
}

impl Transport for Output {
    async fn send(&mut self, body: Bytes) -> Outcome {
        let (file, fsync) = (self.file.clone(), self.fsync);
        let written = tokio::task::spawn_blocking(move || append(&file, &body, fsync)).await;
        match written.unwrap_or_else(|error| Err(error.into())) {
            Ok(()) => Outcome::ACCEPTED,
            // The reader of a pipe doesn't come back.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                Outcome::Rejected(error.to_string())
            }
            Err(error) => Outcome::retry(format_args!("cannot write: {error}")),
        }
    }
}
