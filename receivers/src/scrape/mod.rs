//! Scrapes pages in the Prometheus text format or OpenMetrics.
//!
//! Every scrape adds `up` and the `scrape_*` series. A series that leaves a page gets a stale
//! marker. So does every series of a target at the target's first failed scrape, or when discovery
//! no longer lists the target.
//!
//! A target is identified by its labels: no two scraped targets have the same labels.

mod discovery;
mod dns;
mod fetch;
mod files;
mod group;
mod pool;
mod source;
mod target;
mod yaml;

use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroUsize;
use std::time::Duration;

use discovery::Discovery;
pub use fetch::fetch_once;
use fetch::{Fetcher, with_default_path};
use gpupipe_model::{Labels, NAME_LABEL};
use gpupipe_net::http::{ClientSettings, Url};
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Flag, Period};
use gpupipe_pipeline::engine::Appender;
use group::{Group, TargetSpec};
use pool::{Pool, Settings};
use schemars::JsonSchema;
use serde::Deserialize;
use target::ScrapeContext;

const MAX_TARGETS: usize = 10_000;

gpupipe_net::with_client_keys! {
    /// `type = "scrape"`
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Config {
        /// The URLs of the pages to scrape. A URL with no path gets `/metrics`.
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
        /// Keeps a page's label where the target has a label of the same name.
        #[schemars(extend("default" = false))]
        honor_labels: Option<Flag>,
        /// The time between two scrapes of a target.
        #[serde(default = "default_interval")]
        interval: Period,
        /// The longest that a scrape may take. By default the interval, up to ten seconds.
        timeout: Option<Period>,
        /// Labels to add to every series. They can replace `job`, and also `instance` if `targets` has
        /// a single URL.
        #[serde(default)]
        labels: BTreeMap<String, String>,
    }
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
        let mut defaults = self.labels.clone();
        defaults.retain(|_, value| !value.is_empty());
        defaults.entry("job".into()).or_insert_with(|| context.meter.name().into());
        if !discovery.is_empty() {
            check_defaults(&defaults)?;
        }
        let urls: Vec<_> = self.targets.iter().map(with_default_path).collect();
        let mut static_targets = Vec::new();
        let mut seen = HashSet::new();
        for (url, instance) in urls.iter().zip(instances(&urls)) {
            let given = defaults.iter().map(|(name, value)| (name.as_str(), value.as_str()));
            let given = given.filter(|(name, _)| discovery.is_empty() || !group::is_internal(name));
            let labels = Labels::from_pairs([("instance", &*instance)].into_iter().chain(given));
            if !seen.insert(labels.clone()) {
                let cause = format!("{url} would have the same labels as an earlier target");
                let fix = "list each target once, and set `instance` only for a single target";
                return Err(
                    ConfigError::new("", cause, fix).within("targets", static_targets.len())
                );
            }
            static_targets.push(TargetSpec { url: url.clone(), labels });
        }
        let interval = self.interval.0;
        let timeout = self.timeout.map_or(interval.min(Duration::from_secs(10)), |given| given.0);
        let client_settings = self.client_settings(context)?;
        let settings = Settings {
            static_targets,
            default_labels: defaults,
            max_targets: self.max_targets.map_or(MAX_TARGETS, NonZeroUsize::get),
            honor_labels: self.honor_labels.is_some_and(|given| given.0),
            interval,
        };
        Ok(Box::new(Scraper { settings, discovery, client_settings, timeout }))
    }
}

/// Refuses a `labels` key that would make every discovered target invalid or a duplicate.
fn check_defaults(defaults: &BTreeMap<String, String>) -> Result<(), ConfigError> {
    if defaults.contains_key("instance") {
        let cause = "every discovered target would have the same `instance`";
        return Err(ConfigError::new("labels", cause, "leave it out"));
    }
    let fix = "write, for example, __scheme__ = \"https\" and __metrics_path__ = \"/metrics\"";
    match Group::default().target("host:1", defaults) {
        Ok(_) => Ok(()),
        Err(cause) => Err(ConfigError::new("labels", cause, fix)),
    }
}

/// Returns the `instance` label for each URL, which is normally its host and port.
///
/// URLs on the same server add their path, or their `up` series would collide. URLs that differ
/// only in their query are numbered, because a query may hold a secret.
fn instances(urls: &[Url]) -> Vec<String> {
    let mut servers = BTreeMap::<String, Vec<&Url>>::new();
    for url in urls {
        servers.entry(url.host_and_port()).or_default().push(url);
    }
    let instance = |url: &Url| {
        let server = url.host_and_port();
        let same_server = servers.get(&server).map_or(&[][..], Vec::as_slice);
        if same_server.len() == 1 {
            return server;
        }
        let mut same_path = same_server.iter().filter(|other| other.path() == url.path());
        match same_path.position(|other| other.query() == url.query()) {
            Some(index @ 1..) => format!("{server}{}#{}", url.path(), index + 1),
            _ => server + url.path(),
        }
    };
    urls.iter().map(instance).collect()
}

struct Scraper {
    settings: Settings,
    discovery: Discovery,
    client_settings: ClientSettings,
    timeout: Duration,
}

impl Receiver for Scraper {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let Self { settings, discovery, client_settings, timeout } = *self;
        // The HTTP client warns if `tls` is set and none of the URLs that it is given is `https`.
        // With discovery, `tls` may be meant for the discovered targets, so the `http` URLs are
        // left out to avoid that warning.
        let urls = settings.static_targets.iter().map(|target| &target.url);
        let urls = urls.filter(|url| url.is_secure() || discovery.is_empty());
        let fetcher =
            Fetcher::new(urls, &client_settings, timeout, appender.meter().span().clone())?;
        let updates = discovery.start(settings.interval, &appender)?;
        let mut pool = Pool::new(settings, ScrapeContext::new(appender, fetcher));
        Ok(Box::pin(async move {
            stop.run_until_cancelled(pool.run(updates)).await;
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
