//! Scrapes pages in the Prometheus text format or OpenMetrics.
//!
//! Every attempt adds `up` and its kin. A series that leaves a page gets a stale marker, and so
//! does every series of a target at its first failed scrape, or when it is no longer listed.
//!
//! A target is its labels: no two that are scraped have the same.

mod discovery;
mod dns;
mod fetch;
mod files;
mod group;
mod pool;
mod target;
mod yaml;

use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroUsize;
use std::time::Duration;

use discovery::Discovery;
pub use fetch::fetch_once;
use fetch::{Fetcher, with_path};
use gpupipe_model::{Labels, NAME_LABEL};
use gpupipe_net::http::{Access, ClientTls, Credentials, Headers, Proxy, Url};
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Flag, Period};
use gpupipe_pipeline::engine::Appender;
use group::{Group, Spec};
use pool::{Pool, Settings};
use schemars::JsonSchema;
use serde::Deserialize;
use target::Shared;

const MAX_TARGETS: usize = 10_000;

/// `type = "scrape"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The pages' URLs. One with no path gets `/metrics`.
    #[serde(default)]
    targets: Vec<Url>,
    /// Patterns for files that list more targets, in the format of Prometheus's `file_sd`.
    #[serde(default)]
    file_sd: Vec<String>,
    /// DNS names whose records are more targets.
    #[serde(default)]
    dns_sd: Vec<dns::Config>,
    /// The most targets that are taken from files and DNS.
    #[schemars(extend("default" = MAX_TARGETS))]
    max_targets: Option<NonZeroUsize>,
    /// Lets a page's labels win over the target's.
    #[schemars(extend("default" = false))]
    honor_labels: Option<Flag>,
    /// The time between two scrapes of a target.
    #[serde(default = "default_interval")]
    interval: Period,
    /// The longest that a scrape may take. By default the interval, up to ten seconds.
    timeout: Option<Period>,
    /// Added to every series. They can replace `job`, and for a single one of `targets`,
    /// `instance`.
    #[serde(default)]
    labels: BTreeMap<String, String>,
    /// Sent with every request.
    #[serde(default)]
    headers: Headers,
    /// The certificates to trust and to show.
    #[serde(default)]
    tls: ClientTls,
    /// The token, or the user and password.
    #[serde(default)]
    auth: Credentials,
    /// An `http://` URL, or `"environment"` for `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and
    /// `NO_PROXY`, which are otherwise ignored.
    #[serde(default)]
    proxy: Proxy,
}

fn default_interval() -> Period {
    Period::seconds(15)
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        let discovery = Discovery::new(&self.file_sd, &self.dns_sd, context)?;
        if self.targets.is_empty() && discovery.is_empty() {
            let fix = "list the pages, as in targets = [\"http://127.0.0.1:9400/metrics\"], or set \
                       `file_sd` or `dns_sd`";
            return Err(ConfigError::new("targets", "there is nothing to scrape", fix));
        }
        if self.labels.keys().any(|name| name.is_empty() || name == NAME_LABEL) {
            let cause = "a label's name is empty, or is `__name__`";
            return Err(ConfigError::new("labels", cause, "give it another name"));
        }
        let mut defaults = self.labels;
        defaults.retain(|_, value| !value.is_empty());
        defaults.entry("job".into()).or_insert_with(|| context.meter.name().into());
        if !discovery.is_empty() {
            check_defaults(&defaults)?;
        }
        let urls: Vec<_> = self.targets.iter().map(with_path).collect();
        let (mut fixed, mut seen) = (Vec::new(), HashSet::new());
        for (url, instance) in urls.iter().zip(instances(&urls)) {
            let given = defaults.iter().map(|(name, value)| (name.as_str(), value.as_str()));
            let given = given.filter(|(name, _)| discovery.is_empty() || !group::is_internal(name));
            let labels = Labels::from_pairs([("instance", &*instance)].into_iter().chain(given));
            if !seen.insert(labels.clone()) {
                let cause = format!("{url} would have the same labels as an earlier target");
                let fix = "list each target once, and set `instance` only for a single target";
                return Err(ConfigError::new("", cause, fix).within("targets", fixed.len()));
            }
            fixed.push(Spec { url: url.clone(), labels });
        }
        let interval = self.interval.0;
        let timeout = self.timeout.map_or(interval.min(Duration::from_secs(10)), |given| given.0);
        let access = Access::new(self.headers, self.tls, self.auth, self.proxy, context)?;
        let settings = Settings {
            fixed,
            defaults,
            max_targets: self.max_targets.map_or(MAX_TARGETS, NonZeroUsize::get),
            honor_labels: self.honor_labels.is_some_and(|given| given.0),
            interval,
        };
        Ok(Box::new(Scraper { settings, discovery, access, timeout }))
    }
}

/// Refuses `labels` with which discovery could not work.
fn check_defaults(defaults: &BTreeMap<String, String>) -> Result<(), ConfigError> {
    if defaults.contains_key("instance") {
        let cause = "every discovered target would have the same `instance`";
        return Err(ConfigError::new("labels", cause, "leave it out"));
    }
    let fix = "write, for example, __scheme__ = \"https\" and __metrics_path__ = \"/metrics\"";
    let example = Group::default().spec("host:1", defaults);
    example.map(drop).map_err(|cause| ConfigError::new("labels", cause, fix))
}

/// Each target's host and port. Targets that share those add their path, or their `up` series would
/// be one. A query may hold a secret, so targets that differ only in it are numbered instead.
fn instances(urls: &[Url]) -> Vec<String> {
    let mut servers = BTreeMap::<String, Vec<&Url>>::new();
    urls.iter().for_each(|url| servers.entry(url.host_and_port()).or_default().push(url));
    let instance = |url: &Url| {
        let server = url.host_and_port();
        let sharing = servers.get(&server).map_or(&[][..], Vec::as_slice);
        let mut twins = sharing.iter().filter(|other| other.path() == url.path());
        match twins.position(|twin| twin.query() == url.query()) {
            _ if sharing.len() == 1 => server,
            Some(nth @ 1..) => format!("{server}{}#{}", url.path(), nth + 1),
            _ => server + url.path(),
        }
    };
    urls.iter().map(instance).collect()
}

struct Scraper {
    settings: Settings,
    discovery: Discovery,
    access: Access,
    timeout: Duration,
}

impl Receiver for Scraper {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let Self { settings, discovery, access, timeout } = *self;
        // With discovery, plain URLs in the config don't show that `tls` is of no use.
        let urls = settings.fixed.iter().map(|target| &target.url);
        let urls = urls.filter(|url| url.is_secure() || discovery.is_empty());
        let fetcher = Fetcher::new(urls, &access, timeout)?;
        let findings = discovery.start(settings.interval, &appender)?;
        let mut pool = Pool::new(settings, Shared::new(appender, fetcher));
        Ok(Box::pin(async move {
            stop.run_until_cancelled(pool.run(findings)).await;
            pool.shut_down().await;
        }))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn instances_differ_and_show_no_query() {
        let urls = ["http://a:1/m?s", "http://b:1/m?s", "http://b:1/m?t", "http://b:1/n?s"];
        let instances = super::instances(&urls.map(|url| url.parse().unwrap()));
        assert_eq!(instances, ["a:1", "b:1/m", "b:1/m#2", "b:1/n"]);
    }
}
