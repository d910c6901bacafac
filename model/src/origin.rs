//! The resource and the instrumentation scope that a series comes from.

use serde::{Deserialize, Serialize};

use crate::Labels;

/// Where a series comes from: OTLP's resource and scope. Prometheus samples have the default,
/// which is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Origin {
    /// The entity that was measured.
    pub resource: Option<Resource>,
    /// The schema that the resource follows.
    pub resource_schema_url: String,
    /// The instrumentation library that took the measurements.
    pub scope: Option<Scope>,
    /// The schema that the metrics follow.
    pub scope_schema_url: String,
}

impl Origin {
    /// Whether this is the default origin. Comparing with that is far slower, since `memcmp` can stall
    /// on an empty string's address.
    pub(crate) fn is_empty(&self) -> bool {
        let Self { resource, resource_schema_url, scope, scope_schema_url } = self;
        resource.is_none()
            && scope.is_none()
            && resource_schema_url.is_empty()
            && scope_schema_url.is_empty()
    }

    /// The resource's attributes, if it has any.
    pub fn attributes(&self) -> Option<&Labels> {
        self.resource.as_ref().map(|resource| &resource.attributes)
    }
}

/// The entity that was measured, such as a host or a service. This is OTLP's `Resource`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Resource {
    /// The attributes that describe the resource.
    pub attributes: Labels,
    /// How many attributes the sender discarded.
    pub dropped_attributes: u32,
    /// The entities that make up the resource.
    pub entity_refs: Vec<EntityRef>,
}

/// Says which of a resource's attributes belong to one entity. This is OTLP's `EntityRef`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct EntityRef {
    /// The schema that the entity follows.
    pub schema_url: String,
    /// The type of the entity, such as `host`.
    pub kind: String,
    /// The keys of the attributes that identify the entity.
    pub id_keys: Vec<String>,
    /// The keys of the attributes that only describe the entity.
    pub description_keys: Vec<String>,
}

/// The library that took a measurement. This is OTLP's `InstrumentationScope`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Scope {
    /// The library's name.
    pub name: String,
    /// The library's version.
    pub version: String,
    /// The attributes that describe the scope.
    pub attributes: Labels,
    /// How many attributes the sender discarded.
    pub dropped_attributes: u32,
}
