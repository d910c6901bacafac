//! `gpupipe explain`: follows one sample through each pipeline, and says what each processor does.

#[cfg_attr(not(feature = "fuzzing"), expect(unreachable_pub, reason = "exported for fuzzing"))]
pub(crate) mod series;
mod trace;

use std::path::PathBuf;

use clap::Args;
use gpupipe_model::store::Store;
use gpupipe_terminal::{Failure, harmless_lines, print};

use crate::config::{self, ConfigLoader};
use crate::defaults::{STORE_BYTES, default_time};

/// The arguments of `gpupipe explain`.
#[derive(Args)]
pub struct Options {
    /// A series, as in 'gpu_power_watts{node="a",gpu="0"}', or a line of a page with its value
    series: String,
    /// A config, or just its [processors.*] tables
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    /// Only this pipeline [default: each]
    #[arg(long, value_name = "NAME")]
    pipeline: Option<String>,
}

/// Runs `gpupipe explain`, and prints its result.
pub fn run(options: &Options, load: ConfigLoader) -> Result<(), Failure> {
    let pipelines = config::load_pipelines(load, &options.config, options.pipeline.as_deref())?;
    let now = default_time();
    let mut store = Store::new(STORE_BYTES);
    let sample = series::parse_series(&options.series, now, &mut store).map_err(|cause| {
        Failure::Usage(harmless_lines(&format!(
            "error: this is not a series: {cause}\n\
             write it as 'name{{label=\"value\",other=\"value\"}}', with the single quotes, \
             or paste a line of a page"
        )))
    })?;
    let mut text = trace::format_point(sample.get(0), &store) + "\n";
    for pipeline in pipelines {
        text += &trace::trace_pipeline(pipeline, &sample, &mut store, now);
    }
    print(&text)
}
