//! What a series' labels say about its card, its device and its account.

use std::sync::Arc;

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_gpu::holder::{OWNER_LABELS, SHARING_LABEL, Sharing};
use gpupipe_gpu::partition;
use gpupipe_model::Labels;
use gpupipe_model::store::SeriesView;

use super::accounts::AccountLabels;
use super::card::{Card, Holder};
use super::device::{Device, Reading};
use super::settings::Settings;

/// The most devices of one card, including partitions that have recently gone.
const MAX_DEVICES: usize = 64;

/// Whether an allocation's labels say that the device's holder is not known.
fn is_unknown(allocation: &Labels) -> bool {
    allocation.get(SHARING_LABEL) == Some(Sharing::Unknown.label_value())
}

impl Card {
    /// The position of the device that a series is about. A new device is added to the card. `None`
    /// if the card has no room for another device.
    pub(super) fn place(&mut self, view: SeriesView<'_>, field: Field) -> Option<usize> {
        let (id, profile) = (view.label("gpu_instance"), view.label("mig_profile"));
        if id.is_empty() || field.row().scope == Scope::Card && field != Field::KernelActive {
            return Some(0);
        }
        let instance = format!("{id} {profile}");
        if let Some(known) = self.devices.iter().position(|device| device.instance == instance) {
            return Some(known);
        }
        if self.devices.len() >= MAX_DEVICES {
            return None;
        }
        let is_mig = partition::is_mig(profile);
        self.devices.push(Device { instance, is_mig, ..Device::default() });
        // A partition's share of the card can depend on how many partitions the card has, so the
        // share is worked out again for all partitions with this profile.
        let suffix = format!(" {profile}");
        let ids = self.devices.iter().filter_map(|device| device.instance.strip_suffix(&suffix));
        let size = partition::share_among(view.label("model"), profile, ids).unwrap_or_default();
        for device in &mut self.devices {
            if device.instance.ends_with(&suffix) {
                device.size = size;
            }
        }
        Some(self.devices.len() - 1)
    }

    /// Copies the labels that the config lists in `by` from one of a card's series to the card's
    /// account. An allocation series also has its holder's labels, so it gives only labels that
    /// surely describe the card, and only those that no reading has given.
    pub(super) fn describe(
        &mut self,
        view: SeriesView<'_>,
        is_allocation: bool,
        settings: &Settings,
    ) {
        const CARD_LABELS: [&str; 5] = ["node", "gpu", "gpu_uuid", "model", "simulated"];
        let is_used = |key: &&String| match key.as_str() {
            key if is_allocation => CARD_LABELS.contains(&key) && self.account.get(key).is_none(),
            key => !["gpu_instance", "mig_profile"].contains(&key) && !OWNER_LABELS.contains(&key),
        };
        let new = settings.by.iter().filter(is_used).map(|key| (&**key, view.label(key)));
        let known = self.account.pairs();
        let account = Labels::from_pairs(known.chain(new));
        if account != *self.account {
            self.account = Arc::new(account);
            for at in 0..self.holders.len() {
                self.holders[at].account = self.account_of(&self.holders[at].labels, settings);
            }
        }
    }

    /// The account of a holder. For each `by` label, the holder's value takes precedence over the
    /// card's. The tenant never comes from the card: on a scraped page, that would be the
    /// exporter's namespace.
    fn account_of(&self, holder: &Labels, settings: &Settings) -> AccountLabels {
        let mut pairs: Vec<_> = self.account.pairs().collect();
        if !is_unknown(holder) {
            for key in settings.by.iter().chain([&settings.tenant_label]) {
                if let Some(value) = holder.get(key) {
                    pairs.push((key, value));
                }
            }
        }
        Arc::new(Labels::from_pairs(pairs))
    }

    /// Makes a holder of one of this card's devices, with no sample yet.
    pub(super) fn holder(&self, labels: Labels, device: usize, settings: &Settings) -> Holder {
        let is_unknown = is_unknown(&labels);
        let account = self.account_of(&labels, settings);
        Holder { labels, device, is_unknown, share: Reading::default(), account, series: None }
    }
}
