//! Label sets. Every value has a text form, which is what processors and Prometheus see; a value
//! that arrived as an OTLP non-string also keeps its type.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};

use base64::Engine as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value as Json;

/// The largest set that is searched in order. Few keys have the wanted length, so that compares less
/// text than a binary search.
const SCANNED_LABELS: usize = 32;

/// An OTLP attribute value.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum Typed {
    /// The OTLP attribute was sent with no `value` field.
    Missing,
    /// The OTLP attribute was sent with a `value` field that holds nothing.
    Empty,
    /// A string value.
    String(String),
    /// A boolean value.
    Bool(bool),
    /// A whole number.
    Int(i64),
    /// The bits of an `f64`, so that a NaN equals itself.
    Double(u64),
    /// Raw bytes.
    Bytes(Vec<u8>),
    /// A list of values.
    Array(Vec<Typed>),
    /// A map of keys to values, in the order in which the sender gave them.
    Map(Vec<(String, Typed)>),
}

impl Typed {
    /// The value as a string, by the OpenTelemetry specification. Lists and maps become JSON.
    fn text(&self) -> String {
        match (self, self.json()) {
            (Self::Double(bits), Json::Number(_)) => f64::from_bits(*bits).to_string(),
            (_, Json::Null) => String::new(),
            (_, Json::String(text)) => text,
            (_, json) => json.to_string(),
        }
    }

    fn json(&self) -> Json {
        match self {
            Self::Missing | Self::Empty => Json::Null,
            Self::String(text) => text.as_str().into(),
            Self::Bool(value) => (*value).into(),
            Self::Int(value) => (*value).into(),
            Self::Double(bits) => match f64::from_bits(*bits) {
                f64::INFINITY => "Infinity".into(),
                f64::NEG_INFINITY => "-Infinity".into(),
                value if value.is_nan() => "NaN".into(),
                value => value.into(),
            },
            Self::Bytes(bytes) => base64::engine::general_purpose::STANDARD.encode(bytes).into(),
            Self::Array(items) => items.iter().map(Self::json).collect(),
            Self::Map(pairs) => pairs.iter().map(|(key, value)| (key, value.json())).collect(),
        }
    }

    /// The bytes that the value takes, on the heap and in place.
    fn total_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::String(text) => text.len(),
                Self::Bytes(bytes) => bytes.len(),
                Self::Array(items) => items.iter().map(Self::total_bytes).sum(),
                Self::Map(pairs) => pairs.iter().map(|(k, v)| 24 + k.len() + v.total_bytes()).sum(),
                _ => 0,
            }
    }
}

/// One label of a set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Label<'a> {
    /// The label's name.
    pub key: &'a str,
    /// The label's value, as text.
    pub value: &'a str,
    /// The value as it arrived over OTLP, unless it was a string.
    pub typed: Option<&'a Typed>,
}

/// A label that may own its text, from which a [`Labels`] is built.
#[derive(Clone, Debug)]
pub struct Attribute<'a> {
    key: Cow<'a, str>,
    value: Cow<'a, str>,
    typed: Option<Typed>,
}

impl<'a> Attribute<'a> {
    /// A label with a string value.
    pub fn text(key: impl Into<Cow<'a, str>>, value: impl Into<Cow<'a, str>>) -> Self {
        Self { key: key.into(), value: value.into(), typed: None }
    }

    /// A label with a value of any type.
    pub fn typed(key: impl Into<Cow<'a, str>>, value: Typed) -> Self {
        match value {
            Typed::String(text) => Self::text(key, text),
            other => Self { key: key.into(), value: other.text().into(), typed: Some(other) },
        }
    }
}

impl<'a> From<Label<'a>> for Attribute<'a> {
    fn from(label: Label<'a>) -> Self {
        Self { key: label.key.into(), value: label.value.into(), typed: label.typed.cloned() }
    }
}

/// The error for a label name that appears twice in one series, which Prometheus does not allow.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the label {0:?} is repeated")]
pub struct RepeatedLabel(pub String);

/// A set of labels, sorted by key. The order of arrival is remembered for OTLP output, but two
/// sets that differ only in it are equal.
#[derive(Clone, Debug, Default)]
pub struct Labels {
    /// All keys and values, concatenated: the first key, the first value, the second key, and so on.
    pub(super) text: Box<str>,
    /// Where each key and each value ends in `text`.
    pub(super) ends: Box<[[u32; 2]]>,
    otlp: Option<Box<OtlpDetail>>,
}

/// What a label set must remember to be sent over OTLP exactly as it was received.
#[derive(Clone, Debug, Default)]
struct OtlpDetail {
    /// The values that are not strings, each with its label's position, in order of position.
    typed: Vec<(usize, Typed)>,
    /// The labels' positions in order of arrival; empty if the labels arrived sorted.
    arrival: Vec<u32>,
}

impl Labels {
    /// Builds a set under Prometheus's rules: a label with an empty value is left out, and a
    /// repeated name is an error.
    pub fn prometheus(mut labels: Vec<Attribute<'_>>) -> Result<Self, RepeatedLabel> {
        labels.sort_by(|a, b| a.key.cmp(&b.key));
        if let Some(pair) = labels.windows(2).find(|pair| pair[0].key == pair[1].key) {
            return Err(RepeatedLabel(pair[0].key.to_string()));
        }
        Ok(labels.into_iter().filter(|label| !label.value.is_empty()).collect())
    }

    /// Builds a set from strings, leaving out empty values. Of two equal keys the later wins.
    pub fn from_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let present = pairs.into_iter().filter(|(_, value)| !value.is_empty());
        present.map(|(key, value)| Attribute::text(key, value)).collect()
    }

    /// Copies a set that is already in the stored layout. `ends` must hold where each key and each
    /// value ends in `text`, and the keys must be sorted.
    pub(super) fn from_layout(text: &str, ends: &[[u32; 2]]) -> Self {
        Self { text: text.into(), ends: ends.into(), otlp: None }
    }

    /// Prefetches the set by reading a byte of each of its cache lines. The result depends on every
    /// byte read, so that the compiler cannot remove the reads.
    #[inline]
    pub(crate) fn touch(&self) -> usize {
        let (text, ends) = (self.text.as_bytes(), &self.ends);
        let text = text.iter().step_by(64).chain(text.last()).map(|&byte| usize::from(byte));
        let ends = ends.iter().step_by(8).chain(ends.last()).map(|end| end[0] as usize);
        text.sum::<usize>() + ends.sum::<usize>()
    }

    /// The number of labels.
    #[inline]
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there are no labels.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The value of the label `key`, as text.
    pub fn get(&self, key: &str) -> Option<&str> {
        if self.len() <= SCANNED_LABELS {
            let mut start = 0;
            for &[key_end, end] in &self.ends {
                let (key_end, end) = (key_end as usize, end as usize);
                if key_end - start == key.len()
                    && self.text.as_bytes()[start..key_end] == *key.as_bytes()
                {
                    return Some(&self.text[key_end..end]);
                }
                start = end;
            }
            return None;
        }
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            let (found, value) = self.pair(middle);
            match found.cmp(key) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Equal => return Some(value),
                std::cmp::Ordering::Greater => high = middle,
            }
        }
        None
    }

    /// The labels, sorted by key.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Label<'_>> {
        (0..self.len()).map(|position| self.at(position))
    }

    /// The keys and their values as text, sorted by key.
    #[inline]
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        (0..self.len()).map(|position| self.pair(position))
    }

    /// The labels, in the order in which they were first given.
    #[inline]
    pub fn as_received(&self) -> impl Iterator<Item = Label<'_>> {
        let arrival = self.otlp.as_ref().map_or(&[][..], |detail| &detail.arrival);
        (0..self.len()).map(|nth| self.at(arrival.get(nth).map_or(nth, |&at| at as usize)))
    }

    /// The bytes that the set takes on the heap.
    pub fn heap_bytes(&self) -> usize {
        let detail = self.otlp.as_ref().map_or(0, |detail| {
            let typed: usize = detail.typed.iter().map(|(_, value)| value.total_bytes()).sum();
            size_of::<OtlpDetail>() + typed + size_of_val(&*detail.arrival)
        });
        self.text.len() + size_of_val(&*self.ends) + detail
    }

    #[inline]
    fn pair(&self, position: usize) -> (&str, &str) {
        let start = position.checked_sub(1).map_or(0, |before| self.ends[before][1]) as usize;
        let [key_end, end] = self.ends[position];
        (&self.text[start..key_end as usize], &self.text[key_end as usize..end as usize])
    }

    #[inline]
    fn at(&self, position: usize) -> Label<'_> {
        let (key, value) = self.pair(position);
        let typed = self.typed();
        let found = typed.binary_search_by_key(&position, |(at, _)| *at);
        Label { key, value, typed: found.ok().map(|index| &typed[index].1) }
    }

    #[inline]
    pub(super) fn typed(&self) -> &[(usize, Typed)] {
        self.otlp.as_ref().map_or(&[], |detail| &detail.typed)
    }
}

/// Builds a set under OTLP's rules: empty values stay, and of two equal keys the later wins.
impl<'a> FromIterator<Attribute<'a>> for Labels {
    fn from_iter<I: IntoIterator<Item = Attribute<'a>>>(attributes: I) -> Self {
        let mut sorted: Vec<_> = attributes.into_iter().enumerate().collect();
        sorted.sort_unstable_by(|(i, a), (j, b)| a.key.cmp(&b.key).then(j.cmp(i)));
        sorted.dedup_by(|(_, a), (_, b)| a.key == b.key);

        let mut detail = OtlpDetail::default();
        if !sorted.is_sorted_by_key(|(nth, _)| *nth) {
            detail.arrival = (0..sorted.len() as u32).collect();
            detail.arrival.sort_unstable_by_key(|&position| sorted[position as usize].0);
        }
        let size = sorted.iter().map(|(_, label)| label.key.len() + label.value.len()).sum();
        let mut text = String::with_capacity(size);
        let mut ends = Vec::with_capacity(sorted.len());
        for (position, (_, label)) in sorted.into_iter().enumerate() {
            text.push_str(&label.key);
            let key_end = text.len() as u32;
            text.push_str(&label.value);
            ends.push([key_end, text.len() as u32]);
            if let Some(typed) = label.typed {
                detail.typed.push((position, typed));
            }
        }
        let plain = detail.typed.is_empty() && detail.arrival.is_empty();
        let otlp = if plain { None } else { Some(Box::new(detail)) };
        Self { text: text.into(), ends: ends.into(), otlp }
    }
}

impl PartialEq for Labels {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text && self.ends == other.ends && self.typed() == other.typed()
    }
}

impl Eq for Labels {}

impl Hash for Labels {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.text.as_bytes(), self.ends.as_flattened(), self.typed()).hash(state);
    }
}

/// A set is stored as its labels in order of arrival: each a key, a text and a typed value.
impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer
            .collect_seq(self.as_received().map(|label| (label.key, label.value, label.typed)))
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let labels = Vec::<(&str, &str, Option<Typed>)>::deserialize(deserializer)?;
        // Most sets are sorted strings, and a snapshot has millions of them.
        let is_plain = labels.iter().all(|(_, _, typed)| typed.is_none());
        if is_plain && labels.is_sorted_by(|(a, ..), (b, ..)| a.bytes().lt(b.bytes())) {
            let size = labels.iter().map(|(key, value, _)| key.len() + value.len()).sum();
            let mut text = String::with_capacity(size);
            let mut append = |part| {
                text.push_str(part);
                text.len() as u32
            };
            let ends = labels.iter().map(|(key, value, _)| [append(key), append(value)]).collect();
            return Ok(Self { text: text.into(), ends, otlp: None });
        }
        let attribute = |(key, value, typed): (&'de str, &'de str, _)| Attribute {
            key: key.into(),
            value: value.into(),
            typed,
        };
        Ok(labels.into_iter().map(attribute).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys<'a>(labels: impl Iterator<Item = Label<'a>>) -> Vec<&'a str> {
        labels.map(|label| label.key).collect()
    }

    #[test]
    fn order_is_remembered_but_is_not_identity() {
        let shuffled = Labels::from_pairs([("c", "3"), ("a", "1"), ("b", "2")]);
        assert_eq!(shuffled, Labels::from_pairs([("a", "1"), ("b", "2"), ("c", "3")]));
        assert_eq!(keys(shuffled.iter()), ["a", "b", "c"]);
        assert_eq!(keys(shuffled.as_received()), ["c", "a", "b"]);
        assert_eq!((shuffled.get("b"), shuffled.get("bb")), (Some("2"), None));
    }

    #[test]
    fn boundaries_and_types_are_identity() {
        assert_ne!(Labels::from_pairs([("ab", "c")]), Labels::from_pairs([("a", "bc")]));
        let number: Labels = [Attribute::typed("a", Typed::Int(1))].into_iter().collect();
        assert_eq!(number.get("a"), Some("1"));
        assert_ne!(number, Labels::from_pairs([("a", "1")]));
    }

    #[test]
    fn repeats_follow_each_protocols_rule() {
        let repeated = || vec![Attribute::text("a", "1"), Attribute::text("a", "2")];
        assert_eq!(Labels::from_iter(repeated()), Labels::from_pairs([("a", "2")]));
        assert_eq!(Labels::prometheus(repeated()), Err(RepeatedLabel("a".into())));
    }

    #[test]
    fn typed_values_read_as_the_specification_says() {
        let list = Typed::Array(vec![Typed::String("x".into()), Typed::Bool(true), Typed::Empty]);
        for (value, text) in [
            (Typed::Double(2.0f64.to_bits()), "2"),
            (Typed::Double(f64::NAN.to_bits()), "NaN"),
            (Typed::Bytes(b"hi".to_vec()), "aGk="),
            (Typed::Map(vec![("k".into(), list)]), r#"{"k":["x",true,null]}"#),
            (Typed::Empty, ""),
        ] {
            assert_eq!(value.text(), text);
        }
    }
}
