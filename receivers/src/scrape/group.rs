//! From an address and labels, as Prometheus's discovery gives them, to a URL and a target's labels.

use std::collections::BTreeMap;

use gpupipe_model::Labels;
use gpupipe_net::http::Url;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

/// Each target keeps a copy of its group's labels.
const MAX_LABEL_BYTES: usize = 16 << 10;
const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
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

/// A target to scrape.
pub(super) struct Spec {
    pub url: Url,
    pub labels: Labels,
}

/// Addresses that share labels. Programs that write these put `null` for whatever is empty.
#[derive(Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a group with `targets` and `labels`")]
pub(super) struct Group {
    targets: Option<Vec<String>>,
    labels: Option<BTreeMap<String, Option<String>>>,
}

/// Whether a label is for making the target, and not for its series.
pub(super) fn is_internal(name: &str) -> bool {
    name.starts_with("__")
}

impl Group {
    pub(super) fn of(addresses: Vec<String>) -> Self {
        Self { targets: Some(addresses), labels: None }
    }

    pub(super) fn addresses(&self) -> &[String] {
        self.targets.as_deref().unwrap_or_default()
    }

    /// The target at `address`. The error quotes no parameter, since one may be a secret.
    pub(super) fn spec(
        &self,
        address: &str,
        defaults: &BTreeMap<String, String>,
    ) -> Result<Spec, String> {
        if address.contains(['/', '?', '#', '@']) {
            return Err("an address is a host and a port; give the rest of a URL as the labels \
                        `__scheme__` and `__metrics_path__`"
                .into());
        }
        let own = self.labels.iter().flatten();
        let own = own.map(|(name, value)| (&**name, value.as_deref().unwrap_or_default()));
        let mut room = MAX_LABEL_BYTES;
        for (name, value) in own.clone().chain([("instance", address)]) {
            room =
                room.checked_sub(name.len() + value.len()).ok_or("its labels are over 16 KiB")?;
            if name.is_empty() {
                return Err("a label has no name".into());
            }
        }
        let base =
            [("instance", address), ("__scheme__", "http"), ("__metrics_path__", "/metrics")];
        let defaults = defaults.iter().map(|(name, value)| (&**name, &**value));
        let all = Labels::from_pairs(base.into_iter().chain(defaults).chain(own));

        let Some(scheme @ ("http" | "https")) = all.get("__scheme__") else {
            return Err("`__scheme__` is neither http nor https".into());
        };
        let path = all.get("__metrics_path__").unwrap_or_default();
        let path = utf8_percent_encode(path.strip_prefix('/').unwrap_or(path), IN_PATH);
        let (mut url, mut separator) = (format!("{scheme}://{address}/{path}"), '?');
        for (name, value) in all.pairs() {
            if let Some(name) = name.strip_prefix("__param_") {
                let [name, value] = [name, value].map(|text| utf8_percent_encode(text, IN_QUERY));
                url += &format!("{}{name}={value}", std::mem::replace(&mut separator, '&'));
            }
        }
        let url = url.parse().map_err(|_| format!("{address:?} is not a host and a port"))?;
        Ok(Spec {
            url,
            labels: Labels::from_pairs(all.pairs().filter(|(name, _)| !is_internal(name))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(address: &str, labels: &str) -> Result<String, String> {
        let group: Group = serde_norway::from_str(&format!("labels: {{{labels}}}")).unwrap();
        let defaults = [("job", "j"), ("__param_a", "1")].map(|(k, v)| (k.into(), v.into()));
        let Spec { url, labels } = group.spec(address, &defaults.into())?;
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
            assert_eq!(spec(address, labels).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn refuses_what_is_no_target() {
        for address in ["", "http://h:1", "h:1/metrics", "me:secret@h:1", "h:99999", "h 1", "::1"] {
            assert!(!spec(address, "").unwrap_err().contains("secret"), "{address}");
        }
        for labels in ["__scheme__: ftp", "'': a", &format!("a: {}", "b".repeat(MAX_LABEL_BYTES))] {
            assert!(spec("h:1", labels).is_err());
        }
    }
}
