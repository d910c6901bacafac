//! A pipeline's components, for the status page.

use gpupipe_pipeline::component::{Exporter, Processor, Receiver};
use gpupipe_status::{Outline, Part};
use toml::Spanned;

use super::PipelineTable;
use super::section::Section;

type Sections<'a, 'b> =
    (&'a Section<'b, dyn Receiver>, &'a Section<'b, dyn Processor>, &'a Section<'b, dyn Exporter>);

pub(super) fn of(name: &str, table: &PipelineTable, sections: Sections<'_, '_>) -> Outline {
    Outline {
        name: name.into(),
        receivers: parts(table.receivers.get_ref(), sections.0),
        processors: parts(&table.processors, sections.1),
        exporters: parts(table.exporters.get_ref(), sections.2),
    }
}

/// What is missing or wrong is passed over: building the pipeline refuses it, with a better message.
fn parts<C: ?Sized>(names: &[Spanned<String>], section: &Section<'_, C>) -> Vec<Part> {
    let part = |name: &String| {
        let limits = section.limits(name).unwrap_or_default();
        Some(Part { name: name.clone(), kind: section.find(name)?.0, limits })
    };
    names.iter().filter_map(|name| part(name.get_ref())).collect()
}
