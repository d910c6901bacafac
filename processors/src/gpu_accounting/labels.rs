//! What a series' labels say about its card, its device and its account.

use std::hash::Hasher;

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_gpu::holder::{OWNER_LABELS, SHARING_LABEL, Sharing};
use gpupipe_gpu::partition;
use gpupipe_model::Labels;
use gpupipe_model::store::SeriesView;
use siphasher::sip::SipHasher13;

use super::accounts::Accounts;
use super::card::Card;
use super::device::Device;
use super::feed::{Holder, Input};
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
        accounts: &mut Accounts,
    ) {
        let known = accounts.labels(self.account);
        const CARD_LABELS: [&str; 5] = ["node", "gpu", "gpu_uuid", "model", "simulated"];
        let is_used = |key: &&String| match key.as_str() {
            key if is_allocation => CARD_LABELS.contains(&key) && known.get(key).is_none(),
            key => !["gpu_instance", "mig_profile"].contains(&key) && !OWNER_LABELS.contains(&key),
        };
        let new = settings.by.iter().filter(is_used).map(|key| (&**key, view.label(key)));
        let labels = Labels::from_pairs(known.pairs().chain(new));
        if labels != *known {
            self.set_labels(labels, settings, accounts);
        }
    }

    /// Gives the card the account with these labels, and its holders the accounts that follow.
    pub(super) fn set_labels(
        &mut self,
        labels: Labels,
        settings: &Settings,
        accounts: &mut Accounts,
    ) {
        self.account = accounts.of_card(labels);
        let mut feeds = std::mem::take(&mut self.feeds);
        for feed in &mut feeds {
            if let Input::Share(holder) = &mut feed.input {
                **holder = self.holder(std::mem::take(&mut holder.labels), settings, accounts);
            }
        }
        self.feeds = feeds;
    }

    /// Makes the holder of an allocation of this card.
    ///
    /// For each `by` label of its account, the holder's value takes precedence over the card's. The
    /// tenant never comes from the card: on a scraped page, that would be the exporter's namespace.
    pub(super) fn holder(
        &self,
        labels: Labels,
        settings: &Settings,
        accounts: &mut Accounts,
    ) -> Holder {
        let is_unknown = is_unknown(&labels);
        let keys = settings.by.iter().chain([&settings.tenant_label]).filter(|_| !is_unknown);
        let own = keys.filter_map(|key| Some((&**key, labels.get(key)?)));
        let account = Labels::from_pairs(accounts.labels(self.account).pairs().chain(own));
        Holder {
            owner: if is_unknown { 0 } else { owner_hash(&labels, &account) },
            has_tenant: account.get(&settings.tenant_label).is_some(),
            account: accounts.of_holder(account, self.account),
            is_unknown,
            labels,
        }
    }
}

/// The labels of a card that the config lists in `by`.
pub(super) fn kept_labels(labels: &Labels, settings: &Settings) -> Labels {
    Labels::from_pairs(settings.by.iter().filter_map(|key| Some((&**key, labels.get(key)?))))
}

/// A hash of who holds an allocation, which leaves out the labels that a sender adds. An allocation
/// that names no pod or job is told from others by its `account`.
fn owner_hash(allocation: &Labels, account: &Labels) -> u64 {
    let is_named = allocation.get("pod").or(allocation.get("hpc_job")).is_some();
    let owner = OWNER_LABELS.map(|key| (key, allocation.get(key).unwrap_or_default()));
    let mut hasher = SipHasher13::new();
    for (key, value) in owner.into_iter().chain(account.pairs().filter(|_| !is_named)) {
        for text in [key, value] {
            hasher.write(text.as_bytes());
            hasher.write(&[0xff]);
        }
    }
    hasher.finish()
}
