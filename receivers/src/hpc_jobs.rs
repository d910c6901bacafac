//! Reads the job files that a scheduler's prolog writes for dcgm-exporter: one file for each
//! device, with a job on each line.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpupipe_gpu::holder;
use gpupipe_gpu::holder::is_job_id;
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period, read_text};
use gpupipe_pipeline::engine::Appender;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::JoinHandle;

use crate::devices::{Hardware, node_name};
use crate::owners::{
    self, Answer, Claim, DeviceId, Holder, JOB_LABEL, MAX_CLAIMS, Settings, Source, Unresolved,
};

/// The name of the file that lists the jobs whose GPUs a prolog could not identify.
const UNKNOWN: &str = "unknown";
const MAX_FILE_BYTES: u64 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);

/// `type = "hpc_jobs"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The directory of the job files. A job id of 0 in a file means no job. Empty turns the
    /// receiver off.
    directory: PathBuf,
    /// The time between two readings of the directory.
    #[schemars(extend("default" = Period::<false>(owners::INTERVAL)))]
    interval: Option<Period>,
    /// How long the last known jobs are kept while the directory cannot be read.
    #[schemars(extend("default" = Period::<true>(owners::HOLD)))]
    hold: Option<Period<true>>,
    /// The `node` label. By default `$NODE_NAME`, or else the host name.
    node: Option<String>,
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        let directory = context.resolve_unless_empty(&self.directory).unwrap_or_default();
        Ok(Box::new(Self { directory, ..self }))
    }
}

impl Receiver for Config {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        if self.directory.as_os_str().is_empty() {
            return Ok(owners::disabled(stop));
        }
        let settings = Settings {
            interval: self.interval.map_or(owners::INTERVAL, |given| given.0),
            hold: self.hold.map_or(owners::HOLD, |given| given.0),
            node: node_name(self.node),
            reports_health: true,
            ends_at_exit: false,
        };
        Ok(owners::start(
            Jobs { directory: self.directory, reading: None },
            settings,
            appender,
            stop,
        ))
    }

    fn has_state(&self) -> bool {
        !self.directory.as_os_str().is_empty()
    }

    fn reads(&self) -> Option<&'static str> {
        Some(owners::OWNERS)
    }
}

struct Jobs {
    directory: PathBuf,
    /// A read of the directory that has timed out, as on a hung network file system. No new read
    /// starts until this read has finished.
    reading: Option<JoinHandle<Result<Vec<Claim>, String>>>,
}

impl Source for Jobs {
    async fn ask(&mut self, _: &Hardware) -> Answer {
        let directory = self.directory.clone();
        let unfinished = self.reading.take().filter(|reading| !reading.is_finished());
        let mut reading =
            unfinished.unwrap_or_else(|| tokio::task::spawn_blocking(move || read(&directory)));
        match tokio::time::timeout(TIMEOUT, &mut reading).await {
            Ok(Ok(Ok(claims))) => Answer::Known(claims.into()),
            Ok(Ok(Err(cause))) => Answer::Failed(cause),
            _ => {
                self.reading = Some(reading);
                Answer::Failed(format!("{} does not answer", self.directory.display()))
            }
        }
    }
}

/// Reads the claims in every job file. Files that are not named after a device, such as a prolog's
/// temporary files and lock, are skipped.
fn read(directory: &Path) -> Result<Vec<Claim>, String> {
    let failed = |path: &Path, error| format!("cannot read {} ({error})", path.display());
    let entries = std::fs::read_dir(directory).map_err(|error| {
        failed(directory, error) + ". Create it, even while no job runs, or set `directory`"
    })?;
    let mut claims = Vec::new();
    for entry in entries {
        let path = entry.map_err(|error| failed(directory, error))?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_uuid = (name.starts_with("GPU-") || name.starts_with("MIG-"))
            && !name.ends_with(['~'])
            && !name.ends_with(".tmp");
        let by_uuid = DeviceId::parse(&name).filter(|_| is_uuid).map(|(device, _)| device);
        let device = match DeviceId::parse_index(&name).or(by_uuid) {
            Some(device) => Ok(device),
            None if name == UNKNOWN => Err(Unresolved::NotFound),
            None => continue,
        };
        let text = path.metadata().and_then(|found| match found.len() {
            _ if !found.is_file() => Ok(String::new()),
            0..=MAX_FILE_BYTES => read_text(&path),
            _ => Err(ErrorKind::FileTooLarge.into()),
        });
        let text = match text {
            // Skip a file that has gone since the directory was listed: the scheduler's epilog
            // script removes it when a job ends.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            text => text.map_err(|error| failed(&path, error))?,
        };
        let jobs = text.split(['\n', '\r']).filter_map(parse_job);
        claims.extend(jobs.map(|job| Claim::new(job, &name, device.clone())).take(MAX_CLAIMS + 1));
        if claims.len() > MAX_CLAIMS {
            return Err(format!(
                "{} lists over {MAX_CLAIMS} jobs. Check the epilog",
                directory.display()
            ));
        }
    }
    Ok(claims)
}

/// Parses a line of a job file: a job's id, then any labels as `name=value`. As in dcgm-exporter,
/// the id may have spaces. Returns `None` for a blank line, a comment, or a job id of 0.
fn parse_job(line: &str) -> Option<Holder> {
    let mut holder = Holder::new();
    let mut id = Vec::new();
    for word in line.split(|c: char| c.is_whitespace() || c.is_control()).filter(|w| !w.is_empty())
    {
        match word.split_once('=') {
            Some((name, value)) if !id.is_empty() && holder::label_name_problem(name).is_none() => {
                if !value.is_empty() {
                    holder.insert(name.into(), value.into());
                }
            }
            _ => id.push(word),
        }
    }
    let id = id.join(" ");
    if id.starts_with('#') || !is_job_id(&id) {
        return None;
    }
    holder.insert(JOB_LABEL.into(), id);
    Some(holder)
}

#[cfg(feature = "fuzzing")]
impl crate::Checks {
    /// Checks that each job in a job file has an id and only allowed labels, and that a printed job
    /// parses to the same job.
    pub fn job_file(bytes: &[u8]) -> bool {
        let text = String::from_utf8_lossy(bytes);
        let jobs: Vec<_> = text.split(['\n', '\r']).filter_map(parse_job).collect();
        for found in &jobs {
            let mut line = found[JOB_LABEL].clone();
            for (name, value) in found {
                assert_eq!(holder::label_name_problem(name), None);
                assert!(!value.is_empty() && !value.contains(char::is_control));
                if name != JOB_LABEL {
                    line += &format!(" {name}={value}");
                }
            }
            assert_eq!(parse_job(&line).as_ref(), Some(found));
        }
        !jobs.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_id_of_zero_is_no_holder() {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in
            [("0", "0\n"), ("1", " 00 user=root\r\n"), ("2", "0\n100\n0_1\n"), (UNKNOWN, "0")]
        {
            std::fs::write(directory.path().join(name), text).unwrap();
        }
        let claims = read(directory.path()).unwrap();
        let jobs: Vec<_> =
            claims.iter().map(|claim| (&*claim.id, &*claim.holder[JOB_LABEL])).collect();
        assert_eq!(jobs, [("2", "100"), ("2", "0_1")]);
    }
}
