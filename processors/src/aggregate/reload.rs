//! Carries the state over to another config.
//!
//! The groups of an unchanged rule stay as they are. A group of a changed rule is copied to each new
//! group that has one of its output series, which is its *heir*. Output series that no group has any
//! longer get their open windows at once, and then end.

use ahash::{HashMap, HashSet};
use gpupipe_model::state::OrderedMap;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Timestamp};

use super::group::{Found, Group, OutputKey};
use super::group_spec::GroupSpec;
use super::input::Input;
use super::rule::Rule;
use super::sample::Sample;
use super::state::{Aggregate, State};

/// The rule index of a group whose rule has gone.
const NO_RULE: usize = usize::MAX;

/// The groups of the rules that have changed, and what becomes of them.
#[derive(Default)]
struct Succession {
    /// The old groups, and the index of each one's rule in the old config.
    old_groups: OrderedMap<u32, usize>,
    /// The old group that produced each output series.
    by_output: HashMap<OutputKey, u32>,
    /// The old group of each heir.
    heirs: OrderedMap<u32, u32>,
    /// Each heir, with each series of its old group that still belongs in it.
    kept_series: HashSet<(u32, SeriesId)>,
}

impl Aggregate {
    pub(super) fn take_over(
        &mut self,
        old: &mut Self,
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        std::mem::swap(&mut self.state, &mut old.state);
        self.state.begin(now);
        self.change_window(now);

        let signatures: Vec<_> = self.rules.iter().map(Rule::signature).collect();
        let old_signatures: Vec<_> = old.rules.iter().map(Rule::signature).collect();
        let position =
            |signature, among: &[Vec<String>]| among.iter().position(|other| other == signature);
        let new_indexes: Vec<_> =
            old_signatures.iter().map(|old| position(old, &signatures)).collect();
        let mut old_indexes: Vec<_> =
            signatures.iter().map(|new| position(new, &old_signatures)).collect();
        let changed: Vec<_> =
            (0..self.rules.len()).filter(|&rule| old_indexes[rule].is_none()).collect();

        let mut succession = self.state.renumber_groups(&new_indexes);
        if !changed.is_empty() {
            self.find_heirs(&changed, &mut succession, store);
            self.state.copy_members(&succession);
        }
        for (&heir, old_group) in &succession.heirs {
            let rule = self.state.groups.all[heir as usize].rule;
            old_indexes[rule].get_or_insert(succession.old_groups[old_group]);
        }
        self.move_completeness(&old.rules, &old_indexes, out, store, now);
        self.end_old_groups(&succession, &changed, out, store, now);
        self.state.measure();
        self.index_state(store);
    }

    /// Applies the config's `window`, from the newest window that has counted a sample on.
    pub(super) fn change_window(&mut self, now: Timestamp) {
        let State { windows, members, groups, schedule, .. } = &mut self.state;
        if windows.length() == self.window {
            return;
        }
        let times = members.iter().map(|(_, member)| member.last.time);
        let time = times.fold(now.max(schedule.due_until), Timestamp::max);
        let old_end = windows.after(time).end;
        windows.change_length(self.window, time);
        let new_end = windows.after(time).end;
        let means = members.iter_mut().map(|(_, member)| &mut member.mean.window_end);
        let accumulators = groups.all.iter_mut().flat_map(|(_, group)| &mut group.accumulators);
        for window_end in means.chain(accumulators.map(|open| &mut open.window_end)) {
            if *window_end == old_end {
                *window_end = new_end;
            }
        }
    }

    /// Matches every aggregated series against the `changed` rules. Creates the heirs, and keeps the
    /// last values of counters for the groups that they will join with their next samples.
    fn find_heirs(&mut self, changed: &[usize], succession: &mut Succession, store: &mut Store) {
        let State { members, groups, baselines, fingerprints, started_at, .. } = &mut self.state;
        for (_, member) in members.iter_mut() {
            let old_group = member.group;
            for input in member.inputs_mut() {
                let Some(series) = input.series else { continue };
                input.needs_plan = true;
                let view = store.view(input.received.unwrap_or(series));
                let specs = changed
                    .iter()
                    .filter_map(|&rule| GroupSpec::for_series(&view, &self.rules[rule], rule));
                let mut may_join = false;
                for spec in specs.flatten().collect::<Vec<_>>() {
                    let rule = &self.rules[spec.rule];
                    let heir = match groups.find(&spec, store) {
                        Found::Group(heir) => Some(heir),
                        Found::Nothing
                            if succession.predecessor(&spec, rule, store) == Some(old_group) =>
                        {
                            let old = &groups.all[old_group as usize];
                            let heir = old
                                .is_compatible(&spec)
                                .then(|| heir_of(old, &spec, rule, groups.removed_until, store));
                            let heir = heir.map(|heir| groups.insert(heir));
                            succession.heirs.extend(heir.map(|heir| (heir, old_group)));
                            heir
                        }
                        Found::Nothing | Found::Collision => None,
                    };
                    match heir.filter(|heir| succession.heirs.get(heir) == Some(&old_group)) {
                        Some(heir) => _ = succession.kept_series.insert((heir, series)),
                        None => may_join = true,
                    }
                }
                if may_join && input.counter.is_some() {
                    let mut input = input.clone();
                    while input.read_oldest(series, started_at.unwrap_or_default()).is_some() {}
                    let fingerprint = fingerprints.of(&store.view(series));
                    baselines.extend(input.counter.map(|counter| (fingerprint, counter.state)));
                }
            }
        }
    }

    /// Gives each rule the completeness of the old rule that it continues, by `old_indexes`. The ratios'
    /// series are numbered by position, so what has been sent stays at its position.
    fn move_completeness(
        &mut self,
        old_rules: &[Rule],
        old_indexes: &[Option<usize>],
        out: &mut Batch,
        store: &mut Store,
        now: Timestamp,
    ) {
        let old = std::mem::take(&mut self.state.completeness);
        for (index, (rule, old_index)) in self.rules.iter().zip(old_indexes).enumerate() {
            let (sent_until, is_emitting) = match old.get(index) {
                Some(rule) => (rule.sent_until, rule.is_emitting),
                None => (self.state.ratios_removed_until, false),
            };
            let mut new = old_index.map(|index| old[index].clone()).unwrap_or_default();
            if !old_index.is_some_and(|index| rule.can_finish_windows_of(&old_rules[index])) {
                new.observed_since = now;
            }
            new.continue_series(sent_until, is_emitting, &self.state.windows);
            self.state.completeness.push(new);
        }
        for (index, rule) in old.iter().enumerate().skip(self.rules.len()) {
            let time = now.max(rule.sent_until + MILLISECOND);
            if rule.is_emitting {
                self.ratio_labels.send(index, time, None, out, store);
            }
            self.state.ratios_removed_until = self.state.ratios_removed_until.max(time);
        }
    }

    /// Removes the old groups, after sending the last points of their output series that have no heir.
    fn end_old_groups(
        &mut self,
        succession: &Succession,
        changed: &[usize],
        out: &mut Batch,
        store: &Store,
        now: Timestamp,
    ) {
        let with_heirs: HashSet<u32> = succession.heirs.values().copied().collect();
        for (&index, &old_rule) in &succession.old_groups {
            let groups = &mut self.state.groups;
            for output in std::mem::take(&mut groups.all[index as usize].outputs) {
                let Some(&heir) = groups.by_output.get(&output.key) else {
                    groups.all[index as usize].outputs.push(output);
                    continue;
                };
                for kept in groups.all[heir as usize]
                    .outputs
                    .iter_mut()
                    .filter(|kept| kept.key == output.key)
                {
                    kept.sent_until = output.sent_until;
                }
            }
            let group = &mut groups.all[index as usize];
            if !with_heirs.contains(&index) && changed.contains(&old_rule) {
                // The rule that has taken the old one's number says that the last window is short.
                group.rule = old_rule;
            }
            if !group.outputs.is_empty() {
                self.close_all_windows(index, out, store, now);
            }
            let group = &mut self.state.groups.all[index as usize];
            let last_sent = group.outputs.iter().map(|output| output.sent_until + MILLISECOND);
            group.send_stale_markers(last_sent.fold(now, Timestamp::max), out);
            for &member in &group.members {
                self.state.members.remove(member as usize);
            }
            self.state.groups.remove(index);
        }
        let State { schedule, groups, .. } = &mut self.state;
        schedule.due_groups.retain(|&index| groups.all.contains(index as usize));
        for &heir in succession.heirs.keys() {
            schedule.add_due_group(heir, &mut groups.all[heir as usize]);
            schedule.recovery.iter_mut().for_each(|recovery| recovery.groups.push(heir));
        }
    }
}

impl Succession {
    /// The old group that had an output series of the group that `spec` describes. If there are
    /// several, the one that had its total.
    fn predecessor(&self, spec: &GroupSpec, rule: &Rule, store: &mut Store) -> Option<u32> {
        let outputs = rule.outputs_of(spec.input_kind).zip(OutputKey::all_of(spec, store));
        let old =
            outputs.filter_map(|(function, key)| Some((function, *self.by_output.get(&key)?)));
        old.min_by_key(|(function, _)| !function.is_cumulative()).map(|(_, group)| group)
    }
}

/// A copy of the group `old` with the outputs of `spec`, and with no members yet. An output that
/// it adds may have been ended before, so it sends only points after `removed_until`.
fn heir_of(
    old: &Group,
    spec: &GroupSpec,
    rule: &Rule,
    removed_until: Timestamp,
    store: &mut Store,
) -> Group {
    let sent_until = old.closed_until.max(removed_until);
    let Group { outputs, has_percentiles, .. } = Group::new(spec, rule, sent_until, store);
    let mut totals = old.outputs.iter().filter(|output| output.function.is_cumulative());
    let keeps_total = totals.any(|total| outputs.iter().any(|output| output.key == total.key));
    Group {
        rule: spec.rule,
        outputs,
        has_percentiles,
        members: Vec::new(),
        total: old.total.clone().filter(|_| keeps_total),
        is_due: false,
        ..old.clone()
    }
}

/// Takes an input's series out of its group. The samples that have arrived still count.
fn detach(input: &mut Input) {
    (input.series, input.received) = (None, None);
    if input.is_live || !input.held.is_empty() {
        input.hold(Sample { time: input.newest(), value: f64::NAN });
    }
}

impl State {
    /// Gives the groups of unchanged rules their rules' `new_indexes`, and returns the other groups.
    fn renumber_groups(&mut self, new_indexes: &[Option<usize>]) -> Succession {
        let mut succession = Succession::default();
        for (index, group) in self.groups.all.iter_mut() {
            let old_rule = group.rule;
            group.rule = new_indexes[old_rule].unwrap_or(NO_RULE);
            if group.rule == NO_RULE {
                succession.old_groups.insert(index as u32, old_rule);
                for output in &group.outputs {
                    self.groups.by_output.remove(&output.key);
                    succession.by_output.insert(output.key.clone(), index as u32);
                }
            }
        }
        succession
    }

    /// Copies the members of each heir's old group.
    fn copy_members(&mut self, succession: &Succession) {
        for (&heir, &old_group) in &succession.heirs {
            let mut copies = self.groups.all[old_group as usize].members.clone();
            for index in &mut copies {
                let mut member = self.members[*index as usize].clone();
                member.group = heir;
                for input in member.inputs_mut() {
                    if !input
                        .series
                        .is_some_and(|series| succession.kept_series.contains(&(heir, series)))
                    {
                        detach(input);
                    }
                }
                *index = self.members.insert(member) as u32;
            }
            self.groups.all[heir as usize].members = copies;
        }
    }
}
