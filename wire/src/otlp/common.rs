//! Reads and writes OTLP's attributes, resources and scopes. This runs once for each distinct
//! value, not for each point.

use gpupipe_model::{Attribute, EntityRef, Labels, Resource, Scope, Typed};

use crate::error::{DecodeError, Result};
use crate::limits::check_label_count;
use crate::proto::{Fields, Put};

/// The deepest that arrays and maps may be nested in an attribute.
const MAX_DEPTH: usize = 16;

/// Gathers `KeyValue` messages into a label set.
#[derive(Default)]
pub(super) struct Attributes<'a> {
    found: Vec<Attribute<'a>>,
    /// The number of values read so far, nested ones included.
    values: usize,
}

impl<'a> Attributes<'a> {
    /// Reads the fields of `message` that have the number `wanted` into a label set.
    pub(super) fn read_all(message: &'a [u8], wanted: u8) -> Result<Labels> {
        let mut attributes = Self::default();
        let mut fields = Fields(message);
        while let Some((number, field)) = fields.next()? {
            if number == u64::from(wanted) {
                attributes.add(field.bytes()?)?;
            }
        }
        Ok(attributes.finish())
    }

    pub(super) fn add(&mut self, key_value: &'a [u8]) -> Result<()> {
        let (key, value) = self.pair(key_value, 0)?;
        self.found.push(Attribute::typed(key, value));
        Ok(())
    }

    pub(super) fn finish(self) -> Labels {
        self.found.into_iter().collect()
    }

    /// Counts one more value against the limit on labels.
    fn count(&mut self) -> Result<()> {
        self.values += 1;
        check_label_count(self.values)
    }

    fn pair(&mut self, bytes: &'a [u8], depth: usize) -> Result<(&'a str, Typed)> {
        self.count()?;
        let mut key = "";
        let mut value = Typed::Missing;
        let mut fields = Fields(bytes);
        while let Some((number, field)) = fields.next()? {
            match number {
                1 => key = field.text()?,
                2 => value = self.value(field.bytes()?, depth)?,
                _ => {}
            }
        }
        Ok((key, value))
    }

    fn value(&mut self, bytes: &'a [u8], depth: usize) -> Result<Typed> {
        if depth > MAX_DEPTH {
            let cause = format_args!("an attribute is nested over {MAX_DEPTH} deep");
            return Err(DecodeError::malformed(cause));
        }
        let mut value = Typed::Empty;
        let mut fields = Fields(bytes);
        while let Some((number, field)) = fields.next()? {
            value = match number {
                1 => Typed::String(field.text()?.into()),
                2 => Typed::Bool(field.varint()? != 0),
                3 => Typed::Int(field.varint()? as i64),
                4 => Typed::Double(field.fixed64()?),
                5 => Typed::Array(list(field.bytes()?, |item| {
                    self.count()?;
                    self.value(item, depth + 1)
                })?),
                6 => Typed::Map(list(field.bytes()?, |item| {
                    self.pair(item, depth + 1).map(|(key, value)| (key.to_owned(), value))
                })?),
                7 => Typed::Bytes(field.bytes()?.into()),
                _ => continue,
            };
        }
        Ok(value)
    }
}

fn list<'a, T>(bytes: &'a [u8], mut read: impl FnMut(&'a [u8]) -> Result<T>) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        if number == 1 {
            items.push(read(field.bytes()?)?);
        }
    }
    Ok(items)
}

pub(super) fn put_attributes(out: &mut Vec<u8>, number: u8, labels: &Labels) {
    for label in labels.as_received() {
        out.put_nested(number, |out| match label.typed {
            Some(typed) => put_pair(out, label.key, typed),
            None => {
                out.put_text(1, label.key);
                out.put_nested(2, |out| out.put_bytes(1, label.value.as_bytes()));
            }
        });
    }
}

fn put_pair(out: &mut Vec<u8>, key: &str, value: &Typed) {
    out.put_text(1, key);
    if *value != Typed::Missing {
        out.put_nested(2, |out| put_value(out, value));
    }
}

fn put_value(out: &mut Vec<u8>, value: &Typed) {
    match value {
        Typed::Missing | Typed::Empty => {}
        Typed::String(text) => out.put_bytes(1, text.as_bytes()),
        Typed::Bool(value) => out.put_varint(2, u64::from(*value)),
        Typed::Int(value) => out.put_varint(3, *value as u64),
        Typed::Double(bits) => out.put_fixed64(4, *bits),
        Typed::Array(items) => out.put_nested(5, |out| {
            for item in items {
                out.put_nested(1, |out| put_value(out, item));
            }
        }),
        Typed::Map(pairs) => out.put_nested(6, |out| {
            for (key, item) in pairs {
                out.put_nested(1, |out| put_pair(out, key, item));
            }
        }),
        Typed::Bytes(bytes) => out.put_bytes(7, bytes),
    }
}

pub(super) fn read_resource(bytes: &[u8]) -> Result<Resource> {
    let mut resource = Resource::default();
    let mut attributes = Attributes::default();
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => attributes.add(field.bytes()?)?,
            2 => resource.dropped_attributes = field.varint()? as u32,
            3 => resource.entity_refs.push(read_entity(field.bytes()?, &mut attributes)?),
            _ => {}
        }
    }
    Ok(Resource { attributes: attributes.finish(), ..resource })
}

/// Reads an `EntityRef`. The entity and each of its fields count against the limit on `attributes`.
fn read_entity(bytes: &[u8], attributes: &mut Attributes<'_>) -> Result<EntityRef> {
    attributes.count()?;
    let mut entity = EntityRef::default();
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        attributes.count()?;
        match number {
            1 => entity.schema_url = field.text()?.into(),
            2 => entity.kind = field.text()?.into(),
            3 => entity.id_keys.push(field.text()?.into()),
            4 => entity.description_keys.push(field.text()?.into()),
            _ => {}
        }
    }
    Ok(entity)
}

pub(super) fn put_resource(out: &mut Vec<u8>, resource: &Resource) {
    put_attributes(out, 1, &resource.attributes);
    out.put_nonzero(2, resource.dropped_attributes.into());
    for entity in &resource.entity_refs {
        out.put_nested(3, |out| {
            out.put_text(1, &entity.schema_url);
            out.put_text(2, &entity.kind);
            for key in &entity.id_keys {
                out.put_bytes(3, key.as_bytes());
            }
            for key in &entity.description_keys {
                out.put_bytes(4, key.as_bytes());
            }
        });
    }
}

pub(super) fn read_scope(bytes: &[u8]) -> Result<Scope> {
    let mut scope = Scope::default();
    let mut attributes = Attributes::default();
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => scope.name = field.text()?.into(),
            2 => scope.version = field.text()?.into(),
            3 => attributes.add(field.bytes()?)?,
            4 => scope.dropped_attributes = field.varint()? as u32,
            _ => {}
        }
    }
    Ok(Scope { attributes: attributes.finish(), ..scope })
}

pub(super) fn put_scope(out: &mut Vec<u8>, scope: &Scope) {
    out.put_text(1, &scope.name);
    out.put_text(2, &scope.version);
    put_attributes(out, 3, &scope.attributes);
    out.put_nonzero(4, scope.dropped_attributes.into());
}
