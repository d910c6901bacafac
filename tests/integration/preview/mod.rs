//! Tests `gpupipe preview` and `gpupipe explain`, run as users run them.

mod explain;
mod input;
mod report;
mod shaping;
mod time;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::process::GPUPIPE;

/// A Unix time in milliseconds that is a whole minute, so that one-minute windows start there.
const START: i64 = 1_700_000_040_000;

const ROLLUP: &str =
    "[processors.aggregate]\nkeep_input = false\nrules = [{ match = 'load', outputs = ['max'] }]";

/// A temporary folder of input files, in which a test runs the commands.
struct Folder(TempDir);

/// The exit code, standard output and standard error of a finished command.
struct Outcome {
    code: Option<i32>,
    out: String,
    err: String,
}

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, text) in files {
            folder.write(name, text);
        }
        folder
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(GPUPIPE);
        command.args(arguments).current_dir(&self.0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, arguments: &[&str], input: &[u8]) -> Outcome {
        let mut child = self.command(arguments).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        let out = String::from_utf8(output.stdout).unwrap();
        let err = String::from_utf8(output.stderr).unwrap();
        assert!(!err.contains("panicked"), "{err}");
        Outcome { code: output.status.code(), out, err }
    }

    fn preview(&self, arguments: &str) -> Outcome {
        self.run(&["preview"].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>(), b"")
    }

    /// The standard output of a preview that must succeed.
    #[track_caller]
    fn text(&self, arguments: &str) -> String {
        let Outcome { code, out, err } = self.preview(arguments);
        assert_eq!(code, Some(0), "{err}");
        out
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("--json {arguments}"))).unwrap()
    }

    /// The sample lines that `preview --print` writes, without comments or internal metrics.
    #[track_caller]
    fn printed(&self, arguments: &str) -> Vec<String> {
        let text = self.text(&format!("--print {arguments}"));
        let is_sample = |line: &&str| !line.starts_with('#') && !line.starts_with("gpupipe_");
        text.lines().filter(is_sample).map(String::from).collect()
    }
}

/// Finds the row whose `key` is `value`, in a list of the JSON report.
#[track_caller]
fn row<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|row| row[key] == value);
    found.unwrap_or_else(|| panic!("no {key} is {value:?} in {list:#}"))
}

/// Replaces each run of white space with one space, so that tests do not depend on column widths.
fn squeezed(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The dcgm-exporter page of a node whose eight cards draw 3,050 W. Four pods share card 0, so the
/// page sums to 4,250 W. Each `generation` has different pod names.
fn node(name: &str, generation: u32, joules: u32) -> String {
    let mut page = String::new();
    for (metric, kind) in [
        ("DCGM_FI_DEV_POWER_USAGE", "gauge"),
        ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "counter"),
        ("DCGM_FI_DEV_GPU_TEMP", "gauge"),
        ("DCGM_FI_DEV_ENC_UTIL", "gauge"),
        ("DCGM_FI_DEV_XID_ERRORS", "gauge"),
    ] {
        page += &format!("# TYPE {metric} {kind}\n");
        for (pod, gpu) in [0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7].into_iter().enumerate() {
            let value = match &metric["DCGM_FI_DEV_".len()..] {
                "POWER_USAGE" if gpu == 7 => 250,
                "POWER_USAGE" => 400,
                "TOTAL_ENERGY_CONSUMPTION" => joules * 1000,
                "GPU_TEMP" => 60,
                _ => 0,
            };
            let tenant = if gpu == 0 { "serving" } else { "research" };
            page += &format!(
                "{metric}{{gpu=\"{gpu}\",UUID=\"GPU-{name}-{gpu}\",modelName=\"H100\",Hostname=\"{name}\",\
                 namespace=\"{tenant}\",pod=\"job-{generation}-{pod}\"}} {value}\n"
            );
        }
    }
    page
}

/// An OTLP JSON request, with a point of the gauge `load` for each host, time in ms and value.
fn request(points: &[(&str, i64, f64)]) -> Value {
    let point = |(host, millis, value): &(&str, i64, f64)| {
        json!({
            "attributes": [{"key": "host", "value": {"stringValue": host}}],
            "timeUnixNano": (millis * 1_000_000).to_string(),
            "asDouble": value,
        })
    };
    let points: Vec<_> = points.iter().map(point).collect();
    wrapped(json!({"name": "load", "gauge": {"dataPoints": points}}))
}

/// An OTLP JSON request that holds only `metric`.
fn wrapped(metric: Value) -> Value {
    json!({"resourceMetrics": [{"scopeMetrics": [{"metrics": [metric]}]}]})
}

/// A recording in the format of the `file` exporter, with one request on each line.
fn lines(requests: impl IntoIterator<Item = Value>) -> String {
    requests.into_iter().map(|request| format!("{request}\n")).collect()
}
