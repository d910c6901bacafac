use crate::Labels;

/// Where a series comes from: OTLP's resource and scope. Prometheus samples have the default,
/// which is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The entity that was measured.
    pub resource: Option<Resource>,
    /// The schema that the resource follows.
    pub resource_schema_url: String,
    /// The library that measured it.
    pub scope: Option<Scope>,
    /// The schema that the metrics follow.
    pub scope_schema_url: String,
}

impl Origin {
    /// The resource's attributes, if it has any.
    pub fn attributes(&self) -> Option<&Labels> {
        self.resource.as_ref().map(|resource| &resource.attributes)
    }
}

/// OTLP's `Resource`, field for field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Resource {
    pub attributes: Labels,
    pub dropped_attributes: u32,
    pub entity_refs: Vec<EntityRef>,
}

/// OTLP's `EntityRef`, field for field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct EntityRef {
    pub schema_url: String,
    pub kind: String,
    pub id_keys: Vec<String>,
    pub description_keys: Vec<String>,
}

/// OTLP's `InstrumentationScope`, field for field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Scope {
    pub name: String,
    pub version: String,
    pub attributes: Labels,
    pub dropped_attributes: u32,
}
