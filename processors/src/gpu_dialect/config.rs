use std::path::PathBuf;

use gpupipe_gpu::dcgm::Counters;
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::{ConfigError, Flag, Period};
use schemars::JsonSchema;
use serde::Deserialize;

use super::dcgm::{Dcgm, Style};
use super::otel::Otel;
use super::owners::Join;
use super::{Dialect, Translator};

const WINDOW: Period = Period::seconds(300);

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
    /// `dcgm`: dcgm-exporter's names, labels and units up to 4.8. `dcgm-4.9`: its new names, base
    /// units and `hostname`. `otel`: OpenTelemetry's `hw.*` conventions, version 1.44.
    to: To,
    /// Puts each holder's labels from `gpu_allocation_ratio` on its device's series. A device with
    /// several holders gets a copy for each, except of the figures that add up (power, energy,
    /// memory, traffic and counts), which stay single and have no holder.
    #[schemars(extend("default" = true))]
    owners: Option<Flag>,
    /// With `owners`, copies the figures that add up too, as dcgm-exporter does. Sums are then too high.
    #[schemars(extend("default" = false))]
    repeat_shared: Option<Flag>,
    /// A dcgm-exporter counters file. Only its fields go out, with its names, types, help and
    /// labels. By default every field does.
    counters: Option<PathBuf>,
    /// Leaves out `Hostname`.
    #[schemars(extend("default" = false))]
    no_hostname: Option<Flag>,
    /// Writes `uuid` for `UUID`, as dcgm-exporter 1.x did.
    #[schemars(extend("default" = false))]
    old_labels: Option<Flag>,
    /// Writes `NVIDIA-L4` for `NVIDIA L4`.
    #[schemars(extend("default" = false))]
    replace_blanks_in_model: Option<Flag>,
    /// The window of `DCGM_EXP_XID_ERRORS_COUNT`.
    #[schemars(extend("default" = WINDOW))]
    xid_window: Option<Period>,
    /// The window of `DCGM_EXP_CLOCK_EVENTS_COUNT`.
    #[schemars(extend("default" = WINDOW))]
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
        let window = |window: Option<Period>| window.unwrap_or(WINDOW).0;
        let is_new = self.to == To::NewDcgm;
        let style = Style {
            uuid: if is_set(self.old_labels) { "uuid" } else { "UUID" },
            host: (!is_set(self.no_hostname)).then_some(if is_new {
                "hostname"
            } else {
                "Hostname"
            }),
            hyphens: is_set(self.replace_blanks_in_model),
        };
        let counters = self.counters.and_then(|path| context.resolve_unless_empty(&path));
        let counters = counters.map(|path| Counters::load(&path, &context.files)).transpose()?;
        Ok(Box::new(Dcgm {
            rows: counters.map_or_else(|| super::dcgm::every_row(is_new), |counters| counters.rows),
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
        let (routes, plans, cards, touched, out, swept) = Default::default();
        let (dropped, produced) = (context.meter.dropped("dialect"), context.meter.produced());
        let join = match (self.owners, self.repeat_shared) {
            (Some(Flag(false)), _) => Join::None,
            (_, Some(Flag(true))) => Join::Repeating,
            _ => Join::KeepingSums,
        };
        let dialect = self.dialect(context)?;
        Ok(Box::new(Translator {
            dialect,
            join,
            routes,
            plans,
            cards,
            touched,
            out,
            swept,
            dropped,
            produced,
        }))
    }
}
