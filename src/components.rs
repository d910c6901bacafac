//! Every component type. A new one is a module in its crate, and a row here.

use gpupipe_exporters as exporters;
use gpupipe_pipeline::component::{Exporter, Processor, Receiver};
use gpupipe_processors as processors;
use gpupipe_receivers as receivers;

use crate::config::{Type, of};

pub(crate) const RECEIVERS: &[Type<dyn Receiver>] = &[
    of::<_, receivers::amd::Config>("amd"),
    of::<_, receivers::dcgm::Config>("dcgm"),
    of::<_, receivers::hpc_jobs::Config>("hpc_jobs"),
    of::<_, receivers::kubelet::Config>("kubelet"),
    of::<_, receivers::nvml::Config>("nvml"),
    of::<_, receivers::otlp::Config>("otlp"),
    of::<_, receivers::remote_write::Config>("remote_write"),
    of::<_, receivers::scrape::Config>("scrape"),
    of::<_, receivers::simulator::Config>("simulator"),
    of::<_, receivers::telemetry::Config>("telemetry"),
];

pub(crate) const PROCESSORS: &[Type<dyn Processor>] = &[
    of::<_, processors::aggregate::Config>("aggregate"),
    of::<_, processors::budget::Config>("budget"),
    of::<_, processors::delta_to_cumulative::Config>("delta_to_cumulative"),
    of::<_, processors::gpu_accounting::Config>("gpu_accounting"),
    of::<_, processors::gpu_diagnose::Config>("gpu_diagnose"),
    of::<_, processors::gpu_dialect::Config>("gpu_dialect"),
    of::<_, processors::gpu_normalize::Config>("gpu_normalize"),
    of::<_, processors::relabel::Config>("relabel"),
];

pub(crate) const EXPORTERS: &[Type<dyn Exporter>] = &[
    of::<_, exporters::file::Config>("file"),
    of::<_, exporters::otlp::Config>("otlp"),
    of::<_, exporters::prometheus::Config>("prometheus"),
    of::<_, exporters::remote_write::Config>("remote_write"),
];
