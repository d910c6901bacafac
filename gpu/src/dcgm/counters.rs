//! dcgm-exporter's counters file: rows of `name, type, help`.

use std::path::Path;

use gpupipe_model::{FamilyType, Metric};
use gpupipe_pipeline::config::{ConfigError, FileCache};

use super::{Meaning, PREFIX, meaning, suggest};

/// Parts of the names of DCGM fields that describe switches, CPUs, network cards or single links.
const NOT_OF_A_GPU: [&str; 7] =
    ["_NVSWITCH_", "_SXID_", "_DEV_CPU_", "_SYSIO_", "_MODULE_POWER_", "_CONNECTX_", "_PER_LINK"];

/// Whether a row of a counters file asks for a metric or for a label.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The row asks for its field to be served as a metric of this type.
    Metric(FamilyType),
    /// The row asks for its field to be served as a label on every metric.
    Label,
}

/// One row of a counters file.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Counter {
    /// The field's name as the file spells it, which is the name that dcgm-exporter serves.
    pub name: String,
    pub meaning: Meaning,
    pub role: Role,
    pub help: String,
}

impl Counter {
    /// The metric that the row asks for. `None` if the row asks for a label.
    pub fn metric(&self) -> Option<Metric> {
        let Role::Metric(family) = self.role else { return None };
        Some(Metric { description: self.help.clone(), ..Metric::prometheus(&self.name, family) })
    }
}

/// The contents of a dcgm-exporter counters file.
#[derive(Debug, Default)]
pub struct Counters {
    /// The file's rows. Of two rows with the same name, only the first is kept.
    pub rows: Vec<Counter>,
    /// The field names that were left out because they describe hardware other than GPUs.
    pub skipped: Vec<String>,
}

/// What is wrong with a counters file.
#[derive(Debug, PartialEq)]
pub struct CountersError {
    /// The number of the line at fault, counted from 1.
    pub line: usize,
    /// What is wrong with the line.
    pub cause: String,
    /// How the user can correct the line.
    pub fix: String,
}

impl CountersError {
    fn new(line: usize, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { line, cause: cause.into(), fix: fix.into() }
    }
}

impl Counters {
    /// Reads the file that a component's `counters` key names.
    pub fn load(path: &Path, files: &FileCache) -> Result<Self, ConfigError> {
        let shown = path.display();
        let text = files.read(path).map_err(|error| {
            let fix = "give the path of a dcgm-exporter counters file, or leave the key out";
            ConfigError::new("counters", format!("cannot read {shown}: {error}"), fix)
        })?;
        Self::parse(&text).map_err(|CountersError { line, cause, fix }| {
            ConfigError::new("counters", format!("{shown}:{line}: {cause}"), fix)
        })
    }

    /// Parses the text of a counters file.
    pub fn parse(text: &str) -> Result<Self, CountersError> {
        let mut counters = Self::default();
        for (number, line) in (1..).zip(text.split(['\n', '\r']).map(str::trim)) {
            // Comments and empty rows are skipped. Leading quotes and commas are ignored for this,
            // because a spreadsheet saves a comment in quotes, and an empty row as commas.
            let content = line.trim_start_matches(['"', ',', ' ']);
            if !content.is_empty() && !content.starts_with('#') {
                counters.add(number, line)?;
            }
        }
        if counters.rows.iter().all(|row| row.role == Role::Label) {
            let fix = "add a row such as `DCGM_FI_DEV_GPU_TEMP, gauge, Temperature.`";
            return Err(CountersError::new(1, "the file names no GPU metric", fix));
        }
        Ok(counters)
    }

    /// Parses the row on line `number`, and adds the row.
    fn add(&mut self, number: usize, line: &str) -> Result<(), CountersError> {
        // A comma in the help text is allowed here, although dcgm-exporter needs it to be quoted.
        let cells: Vec<_> = line.splitn(3, ',').map(unquote).collect();
        let Ok([name, kind, help]) = <[String; 3]>::try_from(cells) else {
            let fix = "write a field, its type and its help, with commas between them";
            return Err(CountersError::new(number, "this row has fewer than three columns", fix));
        };
        let role = match kind.as_str() {
            "gauge" => Role::Metric(FamilyType::Gauge),
            "counter" => Role::Metric(FamilyType::Counter),
            // dcgm-exporter accepts these types, but still serves a single number for them.
            "histogram" | "summary" | "untyped" => Role::Metric(FamilyType::Unknown),
            "label" => Role::Label,
            _ => {
                let fix = "choose from `gauge`, `counter` and `label`";
                return Err(CountersError::new(number, format!("unknown type {kind:?}"), fix));
            }
        };
        match meaning(&name) {
            Some(_) if self.rows.iter().any(|row| row.name == name) => {}
            Some(meaning) => self.rows.push(Counter { name, meaning, role, help }),
            None if name.starts_with(PREFIX) && NOT_OF_A_GPU.iter().any(|s| name.contains(s)) => {
                self.skipped.push(name);
            }
            None => {
                let cause = format!("DCGM has no field `{}`", name.escape_debug());
                return Err(CountersError::new(number, cause, suggest(&name)));
            }
        }
        Ok(())
    }
}

fn unquote(cell: &str) -> String {
    let cell = cell.trim();
    let quoted = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    quoted.map_or(cell.into(), |inner| inner.trim().replace("\"\"", "\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_read_as_people_write_them() {
        let counters = Counters::parse(
            "# a, comment\n\n  # indented\n\"# from a spreadsheet\",,\n,,\n\
             DCGM_FI_DEV_DEC_UTIL ,\tgauge, Decoders, in %\n\
             \"dcgm_fb_used\",\"counter\",\"In \"\"MiB\"\", roughly\"\n\
             dcgm_fb_used, gauge, Again\n\
             DCGM_FI_DRIVER_VERSION,label,\n\
             DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT, gauge, A switch",
        )
        .unwrap();
        let rows: Vec<_> = counters.rows.iter().map(|r| (&*r.name, r.role, &*r.help)).collect();
        assert_eq!(
            rows,
            [
                ("DCGM_FI_DEV_DEC_UTIL", Role::Metric(FamilyType::Gauge), "Decoders, in %"),
                ("dcgm_fb_used", Role::Metric(FamilyType::Counter), "In \"MiB\", roughly"),
                ("DCGM_FI_DRIVER_VERSION", Role::Label, ""),
            ]
        );
        assert_eq!(counters.skipped, ["DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT"]);
    }

    #[test]
    fn a_wrong_row_is_told_the_nearest_right_one() {
        for (row, fix) in [
            ("DCGM_FI_DEV_SM_UTIL, gauge, x", "`DCGM_FI_PROF_SM_ACTIVE`"),
            ("DCGM_FI_DEV_MEMORY_UTIL, gauge, x", "`DCGM_FI_DEV_MEM_COPY_UTIL`"),
            ("DCGM_FI_DEV_MEMORY_CLOCK, gauge, x", "`DCGM_FI_DEV_MEM_CLOCK`"),
            ("DCGM_FI_DEV_TEMPERATURE, gauge, x", "`DCGM_FI_DEV_GPU_TEMP`"),
            ("DCGM_FI_DEV_NVLINK_RX, gauge, x", "`DCGM_FI_PROF_NVLINK_RX_BYTES`"),
            ("DCGM_FI_DEV_POWER_USEAGE, gauge, x", "`DCGM_FI_DEV_POWER_USAGE`"),
            ("dcgm_fi_dev_gpu_temp, gauge, x", "`DCGM_FI_DEV_GPU_TEMP`"),
            ("DEV_FB_USED, gauge, x", "`DCGM_FI_DEV_FB_USED`"),
            ("dcgm_gpu_utilisation, gauge, x", "`dcgm_gpu_utilization`"),
            ("DCGM_EXP_XID_ERROR_COUNT, gauge, x", "`DCGM_EXP_XID_ERRORS_COUNT`"),
            ("DCGM_FI_DEV_GPU_TEMP, guage, x", "`gauge`"),
            ("DCGM_FI_DEV_GPU_TEMP; gauge; x", "commas"),
        ] {
            let error = Counters::parse(&format!("# first\n{row}")).unwrap_err();
            assert!(error.line == 2 && error.fix.contains(fix), "{row}: {error:?}");
        }
        assert!(Counters::parse("# nothing\nDCGM_FI_DRIVER_VERSION, label, x").is_err());
    }
}
