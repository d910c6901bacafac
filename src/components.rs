//! The list of every component type. To add a type, write a module in its crate and add a row here.

use std::sync::OnceLock;

use gpupipe_exporters as exporters;
use gpupipe_pipeline::component::{Exporter, Processor, Receiver};
use gpupipe_processors as processors;
use gpupipe_receivers as receivers;

#[cfg(feature = "kafka")]
use {exporters::kafka::Config as KafkaExporter, receivers::kafka::Config as KafkaReceiver};
#[cfg(not(feature = "kafka"))]
use {no_kafka::Config as KafkaExporter, no_kafka::Config as KafkaReceiver};

use crate::config::{ComponentType, component_type};

/// The component types that a config may name. If two types have the same name, the first is used.
#[derive(Default)]
pub(crate) struct ComponentTypes {
    pub receivers: Vec<ComponentType<dyn Receiver>>,
    pub processors: Vec<ComponentType<dyn Processor>>,
    pub exporters: Vec<ComponentType<dyn Exporter>>,
}

static INSTALLED: OnceLock<ComponentTypes> = OnceLock::new();

impl ComponentTypes {
    /// Makes these types, followed by the built-in types, available to every config of the process.
    pub(crate) fn install(mut self) -> &'static Self {
        self.receivers.extend(RECEIVERS);
        self.processors.extend(PROCESSORS);
        self.exporters.extend(EXPORTERS);
        INSTALLED.get_or_init(|| self)
    }

    /// Returns the installed types, or the built-in types if none have been installed.
    pub(crate) fn get() -> &'static Self {
        INSTALLED.get().unwrap_or_else(|| Self::default().install())
    }
}

const RECEIVERS: &[ComponentType<dyn Receiver>] = &[
    component_type::<_, receivers::amd::Config>("amd"),
    component_type::<_, receivers::dcgm::Config>("dcgm"),
    component_type::<_, receivers::hpc_jobs::Config>("hpc_jobs"),
    component_type::<_, KafkaReceiver>("kafka"),
    component_type::<_, receivers::kubelet::Config>("kubelet"),
    component_type::<_, receivers::kubernetes::Config>("kubernetes"),
    component_type::<_, receivers::nvml::Config>("nvml"),
    component_type::<_, receivers::otlp::Config>("otlp"),
    component_type::<_, receivers::remote_write::Config>("remote_write"),
    component_type::<_, receivers::scrape::Config>("scrape"),
    component_type::<_, receivers::simulator::Config>("simulator"),
    component_type::<_, receivers::telemetry::Config>("telemetry"),
];

/// The stage that a pipeline gets without asking. No config can name its type.
pub(crate) const INTAKE: ComponentType<dyn Processor> =
    component_type::<_, processors::intake::Config>("(intake)");

const PROCESSORS: &[ComponentType<dyn Processor>] = &[
    component_type::<_, processors::aggregate::Config>("aggregate"),
    component_type::<_, processors::budget::Config>("budget"),
    component_type::<_, processors::delta_to_cumulative::Config>("delta_to_cumulative"),
    component_type::<_, processors::gpu_accounting::Config>("gpu_accounting"),
    component_type::<_, processors::gpu_diagnose::Config>("gpu_diagnose"),
    component_type::<_, processors::gpu_dialect::Config>("gpu_dialect"),
    component_type::<_, processors::gpu_normalize::Config>("gpu_normalize"),
    component_type::<_, processors::relabel::Config>("relabel"),
];

const EXPORTERS: &[ComponentType<dyn Exporter>] = &[
    component_type::<_, exporters::file::Config>("file"),
    component_type::<_, KafkaExporter>("kafka"),
    component_type::<_, exporters::otlp::Config>("otlp"),
    component_type::<_, exporters::prometheus::Config>("prometheus"),
    component_type::<_, exporters::remote_write::Config>("remote_write"),
];

#[cfg(not(feature = "kafka"))]
mod no_kafka {
    use gpupipe_pipeline::component::{self, Context};
    use gpupipe_pipeline::config::ConfigError;

    /// Accepts any keys, only to report that this build has no Kafka support.
    #[derive(serde::Deserialize, schemars::JsonSchema)]
    pub(super) struct Config {}

    impl<C: ?Sized> component::Config<C> for Config {
        fn build(self, _: &Context<'_>) -> Result<Box<C>, ConfigError> {
            let fix = "use a package or the container image, or build with `--features kafka`";
            Err(ConfigError::new("type", "this gpupipe was built without Kafka", fix))
        }
    }
}
