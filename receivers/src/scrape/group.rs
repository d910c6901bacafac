//! Turns a discovered address and its group's labels, in Prometheus's format, into a target's URL
//! and labels.

use std::collections::BTreeMap;

use gpupipe_model::Labels;
use gpupipe_net::http::Url;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

/// The most bytes that a group's labels may take, since every target keeps a copy of them.
const MAX_LABEL_BYTES: usize = 16 << 10;
/// The characters to percent-encode in a URL's query.
const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// The characters to percent-encode in a URL's path.
const IN_PATH: &AsciiSet = &IN_QUERY
    .remove(b'/')
    .remove(b':')
    .remove(b'@')
    .remove(b'$')
    .remove(b'&')
    .remove(b'+')
    .remove(b',')
    .remove(b';')
    .remove(b'=');

/// A target's URL, and the labels that its series get.
pub(super) struct TargetSpec {
    pub url: Url,
    pub labels: Labels,
}

/// A target group of `file_sd`: addresses that share labels. Every part is optional, because
/// programs that write these files put `null` for whatever is empty.
#[derive(Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a group with `targets` and `labels`")]
pub(super) struct Group {
    targets: Option<Vec<String>>,
    labels: Option<BTreeMap<String, Option<String>>>,
}

/// Whether a label, such as `__scheme__`, only serves to build the target and is kept off its
/// series.
pub(super) fn is_internal(name: &str) -> bool {
    name.starts_with("__")
}

impl Group {
    /// Creates a group with no labels.
    pub(super) fn of(addresses: Vec<String>) -> Self {
        Self { targets: Some(addresses), labels: None }
    }

    pub(super) fn addresses(&self) -> &[String] {
        self.targets.as_deref().unwrap_or_default()
    }

    /// Builds the target at `address`. The group's labels win over `defaults`. The error quotes no
    /// query parameter, since a parameter may be a secret.
    pub(super) fn target(
        &self,
        address: &str,
        defaults: &BTreeMap<String, String>,
    ) -> Result<TargetSpec, String> {
        if address.contains(['/', '?', '#', '@']) {
            return Err("an address is a host and a port; give the rest of a URL as the labels \
                        `__scheme__` and `__metrics_path__`"
                .into());
        }
        let group_labels = self.labels.iter().flatten();
        let group_labels =
            group_labels.map(|(name, value)| (&**name, value.as_deref().unwrap_or_default()));
        let mut bytes_left = MAX_LABEL_BYTES;
        for (name, value) in group_labels.clone().chain([("instance", address)]) {
            bytes_left = bytes_left
                .checked_sub(name.len() + value.len())
                .ok_or("its labels are over 16 KiB")?;
            if name.is_empty() {
                return Err("a label has no name".into());
            }
        }
        let base =
            [("instance", address), ("__scheme__", "http"), ("__metrics_path__", "/metrics")];
        let defaults = defaults.iter().map(|(name, value)| (&**name, &**value));
        let all = Labels::from_pairs(base.into_iter().chain(defaults).chain(group_labels));

        let Some(scheme @ ("http" | "https")) = all.get("__scheme__") else {
            return Err("`__scheme__` is neither http nor https".into());
        };
        let path = all.get("__metrics_path__").unwrap_or_default();
        let path = utf8_percent_encode(path.strip_prefix('/').unwrap_or(path), IN_PATH);
        let mut url = format!("{scheme}://{address}/{path}");
        let mut separator = '?';
        for (name, value) in all.pairs() {
            if let Some(name) = name.strip_prefix("__param_") {
                let name = utf8_percent_encode(name, IN_QUERY);
                let value = utf8_percent_encode(value, IN_QUERY);
                url += &format!("{separator}{name}={value}");
                separator = '&';
            }
        }
        let url = url.parse().map_err(|_| format!("{address:?} is not a host and a port"))?;
        Ok(TargetSpec {
            url,
            labels: Labels::from_pairs(all.pairs().filter(|(name, _)| !is_internal(name))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(address: &str, labels: &str) -> Result<String, String> {
        let group: Group = serde_norway::from_str(&format!("labels: {{{labels}}}")).unwrap();
        let defaults = [("job", "j"), ("__param_a", "1")].map(|(k, v)| (k.into(), v.into()));
        let TargetSpec { url, labels } = group.target(address, &defaults.into())?;
        let labels: String = labels.pairs().map(|(key, value)| format!(" {key}={value}")).collect();
        Ok(format!("{url}?{}{labels}", url.query().unwrap_or_default()))
    }

    #[test]
    fn labels_make_the_url_and_win_over_the_defaults() {
        for (address, labels, expected) in [
            ("h:1", "", "http://h:1/metrics?a=1 instance=h:1 job=j"),
            ("h", "__scheme__: https, job: k", "https://h:443/metrics?a=1 instance=h job=k"),
            (
                "[::1]:1",
                "job: '', gpus: 08, x: ",
                "http://[::1]:1/metrics?a=1 gpus=08 instance=[::1]:1 job=j",
            ),
            (
                "h:1",
                "__metrics_path__: 'a b?', __param_a: '&', '__param_m[]': é, __meta: m, instance: i",
                "http://h:1/a%20b%3F?a=%26&m%5B%5D=%C3%A9 instance=i job=j",
            ),
        ] {
            assert_eq!(describe(address, labels).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn invalid_addresses_and_labels_are_refused() {
        for address in ["", "http://h:1", "h:1/metrics", "me:secret@h:1", "h:99999", "h 1", "::1"] {
            assert!(!describe(address, "").unwrap_err().contains("secret"), "{address}");
        }
        for labels in ["__scheme__: ftp", "'': a", &format!("a: {}", "b".repeat(MAX_LABEL_BYTES))] {
            assert!(describe("h:1", labels).is_err());
        }
    }
}
