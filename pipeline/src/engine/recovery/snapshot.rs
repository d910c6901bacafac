//! Saves and loads all of the engine's state at one point of the input log.
//!
//! A snapshot's content is a [`Header`], and then each pipeline's chain as stored state.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpupipe_model::Timestamp;
use gpupipe_model::state::{StateError, StateReader, StateWriter, write_plain};
use serde::{Deserialize, Serialize};

use super::event::Event;
use super::journal::Journal;
use super::snapshot_file::SnapshotFile;
use crate::component::Receipt;
use crate::disk::{self, Disk};
use crate::engine::core::Core;
use crate::engine::recipe::PipelineRecipe;

/// How long a snapshot waits for the queues, before it fails and frees its memory.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize, Serialize)]
pub(super) struct Header {
    /// The id of the log that follows the snapshot.
    pub log: u64,
    /// The number of the first event that the snapshot does not cover.
    pub start: u64,
    /// The boot in which the log was written, if the log is not synced. In a later boot, the log may
    /// lack events whose output has left.
    pub unsynced_boot: Option<String>,
    pub max_store_bytes: usize,
    /// The number of series in the store.
    #[serde(default)]
    pub series: usize,
    pub pipelines: Vec<PipelineRecipe>,
    /// When each pipeline last took a step.
    pub active_at: Vec<Timestamp>,
    /// The state of each receiver that has some, by name.
    pub receivers: BTreeMap<String, Vec<u8>>,
    /// The running totals of each exporter that has some, by name.
    pub exporters: BTreeMap<String, Vec<u8>>,
}

/// A snapshot that has been encoded, and is not yet stored.
pub(in crate::engine) struct Unstored {
    journal: Arc<Journal>,
    disk: Arc<dyn Disk>,
    start: u64,
    file: Arc<SnapshotFile>,
    encoded: Result<(), StateError>,
    covered_bytes: u64,
    /// Complete once the queues have the output of the events that the snapshot covers.
    receipts: Vec<Receipt>,
}

impl Core {
    /// Encodes the state as it is now, and begins the segment that follows it. Returns `None` with no
    /// `state_dir`. With `is_last`, no event will follow.
    pub(in crate::engine) fn begin_snapshot(&mut self, is_last: bool) -> Option<Unstored> {
        let began = Instant::now();
        let now = self.environment.now();
        let recorder = self.recorder.as_mut()?;
        let journal = recorder.journal.clone();
        // This event keeps the ending segment from being empty, and so sharing its name with the next.
        journal.append(&Event::Queued { through: recorder.queued_through }, |_| Ok(()));
        let start = journal.begin_segment();
        recorder.begin_segment(now);
        let is_unsynced = !journal.syncs() && !is_last;
        let header = Header {
            log: journal.id,
            start,
            unsynced_boot: is_unsynced.then(|| self.environment.boot_id.clone()),
            series: self.store.interned_series(),
            max_store_bytes: self.store.max_bytes(),
            pipelines: self.recipes(),
            active_at: self.pipelines.iter().map(|pipeline| pipeline.activity.active_at).collect(),
            receivers: self.receiver_states.saved.clone(),
            exporters: BTreeMap::new(),
        };
        let file = journal.snapshot_file(start);
        let encoded = self.encode(header, &file);
        tracing::debug!(duration = ?began.elapsed(), "encoded a snapshot");
        Some(Unstored {
            covered_bytes: journal.log_bytes(),
            journal,
            disk: self.environment.disk.clone(),
            start,
            file,
            encoded,
            receipts: self.all_receipts(),
        })
    }

    fn encode(&mut self, mut header: Header, file: &Arc<SnapshotFile>) -> Result<(), StateError> {
        for destination in &mut self.destinations {
            let totals = destination.exporter.save_totals(&self.store)?;
            if !totals.is_empty() {
                header.exporters.insert(destination.name().to_owned(), totals);
            }
        }
        let mut encoded_header = Vec::new();
        write_plain(&header, &mut encoded_header)?;
        file.add(encoded_header);
        let sink = file.clone();
        let mut state = StateWriter::with_sink(Box::new(move |piece| sink.add_and_write(piece)));
        for pipeline in &self.pipelines {
            pipeline.chain.save_links(&mut state)?;
        }
        file.add(state.finish(&self.store)?);
        Ok(())
    }

    /// Builds the pipelines of a snapshot, and loads their `state` and that of the exporters.
    pub(super) fn load_snapshot(&mut self, header: Header, state: &[u8]) -> Result<(), StateError> {
        self.store.set_max_bytes(header.max_store_bytes);
        self.store.expect_series(header.series);
        self.receiver_states.saved = header.receivers;
        self.pipelines = self.build_pipelines(&header.pipelines)?;
        let mut state = StateReader::open(state, &mut self.store)?;
        for (pipeline, active_at) in self.pipelines.iter_mut().zip(header.active_at) {
            pipeline.activity.active_at = active_at;
            pipeline.chain.load_links(&mut state, &mut self.store)?;
        }
        for destination in &mut self.destinations {
            if let Some((_, totals)) =
                header.exporters.iter().find(|(name, _)| destination.answers_to(name))
            {
                destination.exporter.load_totals(totals, &mut self.store)?;
            }
        }
        Ok(())
    }
}

impl Unstored {
    /// Stores the snapshot, once the queues have all earlier output. A failure is counted and logged.
    pub(in crate::engine) async fn store(self) -> io::Result<()> {
        let (journal, disk, file) = (self.journal.clone(), self.disk.clone(), self.file.clone());
        let outcome = self.try_to_store().await;
        if let Err(error) = &outcome {
            journal.report_snapshot(error);
            disk.spawn(Box::new(move || file.discard()));
        }
        outcome
    }

    async fn try_to_store(self) -> io::Result<()> {
        let Self { journal, disk, start, file, encoded, covered_bytes, receipts } = self;
        let committer = journal.clone();
        disk::run(&*disk, move || committer.commit()).await?;
        encoded.map_err(io::Error::other)?;
        let deadline = tokio::time::Instant::now() + QUEUE_TIMEOUT;
        for receipt in receipts {
            if tokio::time::timeout_at(deadline, receipt).await != Ok(true) {
                return Err(io::Error::other("a queue has not stored the results before it"));
            }
        }
        disk::run(&*disk, move || journal.store_snapshot(start, &file, covered_bytes)).await?
    }
}
