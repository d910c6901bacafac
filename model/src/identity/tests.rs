//! Tests that ids, hashes and fingerprints agree on which series are the same.

use proptest::prelude::*;
use siphasher::sip::SipHasher13;

use super::*;
use crate::store::{SeriesId, SeriesKey, SeriesView, Store};
use crate::{
    Attribute, FamilyType, Kind, Labels, Metric, Origin, PROMETHEUS_TYPE_KEY, Resource, Scope,
    Temporality, Typed,
};

/// A fingerprint key as the checkpoints of earlier releases have it. It lacks `KEY_MARK`, and so
/// selects the old form of hash input.
const UNMARKED_KEY: Fingerprints = Fingerprints(1, 2);

#[derive(Clone, Debug, Default)]
struct Series {
    metric: Metric,
    origin: Origin,
    attrs: Labels,
}

impl Series {
    fn view(&self) -> SeriesView<'_> {
        SeriesView { metric: &self.metric, origin: &self.origin, attrs: &self.attrs }
    }

    fn intern(&self, store: &mut Store) -> SeriesId {
        let key = SeriesKey {
            metric: store.describe(self.metric.clone()),
            origin: store.origins.intern(self.origin.clone()),
            attrs: store.attrs.intern(self.attrs.clone()),
        };
        store.series(key)
    }

    fn resource(&mut self) -> &mut Resource {
        self.origin.resource.get_or_insert_default()
    }

    fn scope(&mut self) -> &mut Scope {
        self.origin.scope.get_or_insert_default()
    }
}

fn label(key: &str, value: &str) -> Labels {
    Labels::from_pairs([(key, value)])
}

fn sum(temporality: Temporality, monotonic: bool) -> Kind {
    Kind::Sum { temporality, monotonic }
}

type Change = fn(&mut Series);

/// Changes that make a default series into another series.
const IDENTIFYING: &[Change] = &[
    |series| series.metric.name = "m".into(),
    |series| series.metric.unit = "W".into(),
    |series| series.metric.kind = Kind::Prometheus(FamilyType::Gauge),
    |series| series.metric.kind = sum(Temporality::CUMULATIVE, true),
    |series| series.metric.kind = sum(Temporality::CUMULATIVE, false),
    |series| series.metric.kind = sum(Temporality::DELTA, true),
    |series| series.metric.kind = Kind::Histogram(Temporality::CUMULATIVE),
    |series| series.metric.metadata = label(PROMETHEUS_TYPE_KEY, "gauge"),
    |series| series.attrs = label("gpu", "1"),
    |series| series.attrs = [Attribute::typed("gpu", Typed::Int(1))].into_iter().collect(),
    |series| series.resource().attributes = label("gpu", "1"),
    |series| series.resource().attributes = label("gpu", "2"),
    |series| series.scope().name = "gpu".into(),
    |series| series.scope().version = "1".into(),
    |series| series.scope().attributes = label("gpu", "1"),
    |series| series.origin.scope_schema_url = "url".into(),
];

/// Changes after which a default series is still the same series.
const ANNOTATING: &[Change] = &[
    |series| series.metric.description = "help".into(),
    |series| series.metric.metadata = label("note", "x"),
    |series| series.resource().dropped_attributes = 1,
    |series| series.resource().entity_refs.push(Default::default()),
    |series| series.origin.resource_schema_url = "url".into(),
];

fn changed(mut series: Series, changes: &[Change]) -> Series {
    for change in changes {
        change(&mut series);
    }
    series
}

/// Whether two series are the same, having checked that ids and fingerprints say so too.
#[track_caller]
fn are_same(a: &Series, b: &Series) -> bool {
    let is_same = BackendSeries::of(&a.view()) == BackendSeries::of(&b.view());
    let mut store = Store::new(1 << 20);
    let mut identities = Identities::default();
    let [first, second] = [a, b].map(|series| identities.of(series.intern(&mut store), &mut store));
    assert_eq!(first == second, is_same, "ids");

    let fingerprints = Fingerprints::default();
    assert_eq!(fingerprints.of(&a.view()) == fingerprints.of(&b.view()), is_same, "fingerprints");
    assert_eq!(fingerprints.of(&store.view(first)), fingerprints.of(&a.view()));
    is_same
}

#[test]
fn only_identifying_parts_make_another_series() {
    let base = Series::default();
    for (nth, &change) in IDENTIFYING.iter().enumerate() {
        assert!(!are_same(&base, &changed(base.clone(), &[change])), "{nth}");
    }
    assert!(are_same(&base, &changed(base.clone(), ANNOTATING)));
}

#[test]
fn a_label_on_the_resource_and_on_the_point_are_two_series() {
    let on_point = Series { attrs: label("node", "a"), ..Series::default() };
    let mut on_resource = Series::default();
    on_resource.resource().attributes = label("node", "a");
    assert!(!are_same(&on_point, &on_resource));
}

#[test]
fn a_key_from_an_earlier_release_gives_the_fingerprints_that_it_gave() {
    let mut series = Series { attrs: label("gpu", "0"), ..Series::default() };
    series.metric.name = "m".into();
    series.metric.unit = "J".into();
    series.metric.kind = sum(Temporality::DELTA, true);
    series.resource().attributes = Labels::from_pairs([("gpu", "hidden"), ("node", "a")]);
    series.scope().name = "lib".into();
    let input = b"m\xffsum\xffJ\xffnode\xffa\xffgpu\xff0\xfflib\xff\xff";
    assert_eq!(UNMARKED_KEY.of(&series.view()), SipHasher13::new_with_keys(1, 2).hash(input));
}

#[test]
fn a_plain_prometheus_series_is_hashed_as_earlier_releases_hash_it() {
    let metric = Metric::prometheus("m", FamilyType::Counter);
    let series = Series { metric, attrs: label("gpu", "0"), ..Series::default() };
    let fingerprints = Fingerprints::default();
    assert_eq!(fingerprints.of(&series.view()), fingerprints.of_words(["m", "", "", "gpu", "0"]));
}

fn changes(most: usize) -> impl Strategy<Value = Vec<Change>> {
    prop::collection::vec(prop::sample::select([IDENTIFYING, ANNOTATING].concat()), 0..=most)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn ids_and_fingerprints_agree_with_the_definition(
        shared in changes(5), first in changes(2), second in changes(2),
    ) {
        let base = changed(Series::default(), &shared);
        are_same(&changed(base.clone(), &first), &changed(base, &second));
    }

    /// Checks that the fingerprints in `aggregate`'s old checkpoints still match. `aggregate`
    /// fingerprints the series that `Identities::of` returns, to which earlier releases gave only
    /// the identifying parts of the metric, but the whole origin.
    #[test]
    fn stored_fingerprints_of_identities_still_match(changes in changes(6)) {
        let mut series = changed(Series::default(), &changes);
        let mut store = Store::new(1 << 20);
        let identity = Identities::default().of(series.intern(&mut store), &mut store);
        if series.metric.metadata.get(PROMETHEUS_TYPE_KEY).is_some() {
            series.metric = Metric::prometheus(&series.metric.name, FamilyType::Unknown);
        }
        prop_assert_eq!(UNMARKED_KEY.of(&store.view(identity)), UNMARKED_KEY.of(&series.view()));
    }
}
