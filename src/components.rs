//! Every component type. A new one is a module in its crate, and a row here.

use std::sync::OnceLock;

use gpupipe_exporters as exporters;
use gpupipe_pipeline::component::{Exporter, Processor, Receiver};
use gpupipe_processors as processors;
use gpupipe_receivers as receivers;

#[cfg(feature = "kafka")]
use {exporters::kafka::Config as KafkaExporter, receivers::kafka::Config as KafkaReceiver};
#[cfg(not(feature = "kafka"))]
use {no_kafka::Config as KafkaExporter, no_kafka::Config as KafkaReceiver};

use crate::config::{Type, of};

/// The types that a config may name. Of two with one name, the first counts.
#[derive(Default)]
pub(crate) struct Table {
    pub receivers: Vec<Type<dyn Receiver>>,
    pub processors: Vec<Type<dyn Processor>>,
    pub exporters: Vec<Type<dyn Exporter>>,
}

static TABLE: OnceLock<Table> = OnceLock::new();

impl Table {
    /// Makes it the process's, with the built-in types after its own.
    pub(crate) fn install(mut self) -> &'static Self {
        self.receivers.extend(RECEIVERS);
        self.processors.extend(PROCESSORS);
        self.exporters.extend(EXPORTERS);
        TABLE.get_or_init(|| self)
    }

    pub(crate) fn get() -> &'static Self {
        TABLE.get().unwrap_or_else(|| Self::default().install())
    }
}

const RECEIVERS: &[Type<dyn Receiver>] = &[
    of::<_, receivers::amd::Config>("amd"),
    of::<_, receivers::dcgm::Config>("dcgm"),
    of::<_, receivers::hpc_jobs::Config>("hpc_jobs"),
    of::<_, KafkaReceiver>("kafka"),
    of::<_, receivers::kubelet::Config>("kubelet"),
    of::<_, receivers::kubernetes::Config>("kubernetes"),
    of::<_, receivers::nvml::Config>("nvml"),
    of::<_, receivers::otlp::Config>("otlp"),
    of::<_, receivers::remote_write::Config>("remote_write"),
    of::<_, receivers::scrape::Config>("scrape"),
    of::<_, receivers::simulator::Config>("simulator"),
    of::<_, receivers::telemetry::Config>("telemetry"),
];

const PROCESSORS: &[Type<dyn Processor>] = &[
    of::<_, processors::aggregate::Config>("aggregate"),
    of::<_, processors::budget::Config>("budget"),
    of::<_, processors::delta_to_cumulative::Config>("delta_to_cumulative"),
    of::<_, processors::gpu_accounting::Config>("gpu_accounting"),
    of::<_, processors::gpu_diagnose::Config>("gpu_diagnose"),
    of::<_, processors::gpu_dialect::Config>("gpu_dialect"),
    of::<_, processors::gpu_normalize::Config>("gpu_normalize"),
    of::<_, processors::relabel::Config>("relabel"),
];

const EXPORTERS: &[Type<dyn Exporter>] = &[
    of::<_, exporters::file::Config>("file"),
    of::<_, KafkaExporter>("kafka"),
    of::<_, exporters::otlp::Config>("otlp"),
    of::<_, exporters::prometheus::Config>("prometheus"),
    of::<_, exporters::remote_write::Config>("remote_write"),
];

#[cfg(not(feature = "kafka"))]
mod no_kafka {
    use gpupipe_pipeline::component::{self, Context};
    use gpupipe_pipeline::config::ConfigError;

    /// Takes any keys, to say what is missing.
    #[derive(serde::Deserialize, schemars::JsonSchema)]
    pub(super) struct Config {}

    impl<C: ?Sized> component::Config<C> for Config {
        fn build(self, _: &Context<'_>) -> Result<Box<C>, ConfigError> {
            let fix = "use a package or the container image, or build with `--features kafka`";
            Err(ConfigError::new("type", "this gpupipe was built without Kafka", fix))
        }
    }
}
