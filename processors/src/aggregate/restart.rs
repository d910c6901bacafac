//! Writes the `aggregate` processor's checkpoint at shutdown, and restores it in the next process.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::Timestamp;
use gpupipe_model::identity::Fingerprints;
use gpupipe_model::store::Store;
use gpupipe_model::time::MAX_CHECKPOINT_AGE;
use prost::Message;

use super::group_spec::GroupSpec;
use super::output::InputKind;
use super::state::Aggregate;
use super::stored::{self, State};
use crate::series_text::unflatten;

/// A checkpoint that is more than this many windows old is not used, because closing each of those
/// windows takes a walk over all series.
const MAX_WINDOWS: u32 = 1000;

impl Aggregate {
    pub(super) fn encode_checkpoint(&self, store: &Store) -> Vec<u8> {
        let mut rules = Vec::new();
        for (rule, completeness) in self.rules.iter().zip(&self.completeness.rules) {
            rules.push(stored::Rule {
                signature: rule.signature(),
                is_emitting: completeness.is_emitting,
                observed_since: completeness.observed_since.0,
            });
        }
        // Protobuf messages merge when they are concatenated. Encoding one group or member at a
        // time avoids a second copy of the whole state in memory.
        let mut bytes = Vec::new();
        let mut append = |state: State| bytes.extend(state.encode_to_vec());
        append(State {
            window_nanos: self.windows.length().as_nanos() as u64,
            closed_until: self.windows.closed_until().0,
            started_at: self.started_at.unwrap_or_default().0,
            fingerprint_key: vec![self.fingerprints.0, self.fingerprints.1],
            rules,
            ..State::default()
        });
        for (id, group) in &self.groups.all {
            append(State { groups: vec![stored::Group::of(id, group, store)], ..State::default() });
        }
        let mut append_member = |fingerprint: u64, index: usize| {
            let member = stored::Member::of(fingerprint, &self.members[index]);
            append(State { members: vec![member], ..State::default() });
        };
        for (&fingerprint, &index) in &self.restored_members {
            append_member(fingerprint, index as usize);
        }
        for (identity, index) in self.member_series() {
            append_member(self.fingerprints.of(&store.view(identity)), index);
        }
        bytes
    }

    /// Restores the groups and members of the rules that have not changed since the checkpoint.
    pub(super) fn restore(&mut self, state: State, store: &mut Store, now: Timestamp) {
        let length = self.windows.length();
        let closed_until = Timestamp(state.closed_until);
        let max_age = MAX_CHECKPOINT_AGE.min(length * MAX_WINDOWS) + length + self.grace;
        let &[first_key, second_key] = &state.fingerprint_key[..] else { return };
        if Duration::from_nanos(state.window_nanos) != length || now.since(closed_until) > max_age {
            tracing::warn!(
                parent: &self.span,
                "starting afresh, since its checkpoint is too old, or has another `window`"
            );
            return;
        }
        self.windows.skip_to(closed_until);
        self.fingerprints = Fingerprints(first_key, second_key);
        self.started_at = Some(Timestamp(state.started_at));
        // Close no window for the length of the `grace` setting, so that senders can first deliver
        // the samples that they kept during the restart.
        self.paused_until = now + self.grace;

        let rule_indexes: Vec<_> = state.rules.iter().map(|rule| self.restore_rule(rule)).collect();
        let mut group_indexes = HashMap::default();
        for group in state.groups {
            let id = group.id;
            if let Some(&Some(rule)) = rule_indexes.get(group.rule as usize)
                && let Some(index) = self.restore_group(group, rule, store)
            {
                group_indexes.insert(id, index);
            }
        }
        for member in state.members {
            let fingerprint = member.fingerprint;
            let member = member.restore(&group_indexes);
            if member.groups().is_empty() || self.restored_members.contains_key(&fingerprint) {
                continue;
            }
            for &index in member.groups() {
                self.groups.get_mut(index).members += 1;
            }
            self.restored_members.insert(fingerprint, self.members.insert(member) as u32);
            self.member_gauge.add(1);
        }
    }

    /// Returns a stored rule's index in the current config, or `None` if the rule has changed.
    fn restore_rule(&mut self, stored: &stored::Rule) -> Option<usize> {
        let index = self.rules.iter().position(|rule| rule.signature() == stored.signature)?;
        let completeness = &mut self.completeness.rules[index];
        completeness.is_emitting = stored.is_emitting;
        completeness.observed_since = Timestamp(stored.observed_since);
        Some(index)
    }

    /// Recreates a stored group under the rule at index `rule`, and returns the group's new index.
    fn restore_group(
        &mut self,
        stored: stored::Group,
        rule: usize,
        store: &mut Store,
    ) -> Option<u32> {
        let spec = GroupSpec {
            rule,
            input_kind: *InputKind::ALL.get(stored.input_kind as usize)?,
            format: stored.format(),
            labels: unflatten(&stored.labels),
            unit: stored.unit,
            names: stored.names,
        };
        let index = self.groups.find_or_create(spec, &self.rules[rule], store)?;
        let group = self.groups.get_mut(index);
        group.warm_up.start = Timestamp(stored.warm_up_start);
        group.warm_up.end = Timestamp(stored.warm_up_end);
        group.accumulators =
            stored.accumulators.into_iter().filter_map(stored::Accumulator::restore).collect();
        group.total = stored.total;
        group.total_start = Timestamp(stored.total_start);
        group.is_emitting = stored.is_emitting;
        Some(index)
    }
}
