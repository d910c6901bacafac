//! The settings of `gpu_dialect`, and how the processor is built from them.

use std::path::PathBuf;

use gpupipe_gpu::dcgm::Counters;
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::{ConfigError, Flag, Period};
use schemars::JsonSchema;
use serde::Deserialize;

use super::dcgm::{Dcgm, default_counters};
use super::dcgm_labels::LabelStyle;
use super::dialect::Dialect;
use super::holders::Join;
use super::otel::Otel;
use super::processor::DialectProcessor;
use super::translator::Translator;

/// The default length of the windows in which XID errors and clock events are counted.
const DEFAULT_WINDOW: Period = Period::seconds(300);

#[derive(Clone, Copy, Deserialize, PartialEq, JsonSchema)]
#[schemars(inline)]
enum To {
    #[serde(rename = "dcgm")]
    Dcgm,
    #[serde(rename = "dcgm-4.9")]
    NewDcgm,
    #[serde(rename = "otel")]
    Otel,
}

/// `type = "gpu_dialect"`. The keys from `counters` on are for the DCGM dialects.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The dialect to write. `dcgm`: dcgm-exporter's names, labels and units up to version 4.8.
    /// `dcgm-4.9`: dcgm-exporter's new names, with base units and `hostname`. `otel`: OpenTelemetry's
    /// `hw.*` conventions, version 1.44.
    to: To,
    /// Puts each holder's labels from `gpu_allocation_ratio` on its device's series. A device with
    /// several holders gets a copy of each series for each holder. Metrics that add up (power, energy,
    /// memory, traffic and counts) are the exception: they stay one series, without holder labels.
    #[schemars(extend("default" = true))]
    owners: Option<Flag>,
    /// With `owners`, also copies the metrics that add up for each holder, as dcgm-exporter does. Sums
    /// are then too high.
    #[schemars(extend("default" = false))]
    repeat_shared: Option<Flag>,
    /// A dcgm-exporter counters file. Only the fields in the file are emitted, with the file's names,
    /// types, help texts and labels. By default every field is emitted.
    counters: Option<PathBuf>,
    /// Leaves out the `Hostname` label.
    #[schemars(extend("default" = false))]
    no_hostname: Option<Flag>,
    /// Names the UUID label `uuid` instead of `UUID`, as dcgm-exporter 1.x did.
    #[schemars(extend("default" = false))]
    old_labels: Option<Flag>,
    /// Replaces blanks in the model's name with hyphens: `NVIDIA L4` becomes `NVIDIA-L4`.
    #[schemars(extend("default" = false))]
    replace_blanks_in_model: Option<Flag>,
    /// The window in which `DCGM_EXP_XID_ERRORS_COUNT` counts XID errors.
    #[schemars(extend("default" = DEFAULT_WINDOW))]
    xid_window: Option<Period>,
    /// The window in which `DCGM_EXP_CLOCK_EVENTS_COUNT` counts clock events.
    #[schemars(extend("default" = DEFAULT_WINDOW))]
    clock_events_window: Option<Period>,
}

impl Config {
    fn dialect(self, context: &Context<'_>) -> Result<Box<dyn Dialect>, ConfigError> {
        if self.to == To::Otel {
            let given = [
                ("counters", self.counters.is_some()),
                ("no_hostname", self.no_hostname.is_some()),
                ("old_labels", self.old_labels.is_some()),
                ("replace_blanks_in_model", self.replace_blanks_in_model.is_some()),
                ("xid_window", self.xid_window.is_some()),
                ("clock_events_window", self.clock_events_window.is_some()),
            ];
            return match given.into_iter().find(|(_, is_given)| *is_given) {
                Some((key, _)) => {
                    Err(ConfigError::new(key, "this is only for the DCGM dialects", "remove it"))
                }
                None => Ok(Box::new(Otel)),
            };
        }
        let is_set = |flag: Option<Flag>| flag.is_some_and(|flag| flag.0);
        let window = |window: Option<Period>| window.unwrap_or(DEFAULT_WINDOW).0;
        let has_new_names = self.to == To::NewDcgm;
        let host_label = if has_new_names { "hostname" } else { "Hostname" };
        let style = LabelStyle {
            has_old_names: is_set(self.old_labels),
            host_label: if is_set(self.no_hostname) { None } else { Some(host_label) },
            hyphenates_model: is_set(self.replace_blanks_in_model),
        };
        let counters = self.counters.and_then(|path| context.resolve_unless_empty(&path));
        let counters = counters.map(|path| Counters::load(&path, &context.files)).transpose()?;
        Ok(Box::new(Dcgm {
            rows: counters
                .map_or_else(|| default_counters(has_new_names), |counters| counters.rows),
            style,
            xid_window: window(self.xid_window),
            clock_events_window: window(self.clock_events_window),
        }))
    }
}

impl component::Config<dyn Processor> for Config {
    fn files(&self) -> Vec<&std::path::Path> {
        self.counters.as_deref().into_iter().collect()
    }

    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        let join = match (self.owners, self.repeat_shared) {
            (Some(Flag(false)), _) => Join::None,
            (_, Some(Flag(true))) => Join::Repeating,
            _ => Join::KeepingSums,
        };
        let translator = Translator::new(self.dialect(context)?, join);
        Ok(Box::new(DialectProcessor::new(translator, &context.meter)))
    }
}
