//! The config's `[status]` table: whether the page is served, and what GPUs cost.

use std::collections::BTreeMap;

use gpupipe_pipeline::config::{ConfigError, Flag};
use schemars::JsonSchema;
use serde::Deserialize;

/// The status page, on the admin server.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "status")]
pub struct Settings {
    /// Whether the page and its JSON are served. With `false`, no data is kept for them either.
    pub(crate) enabled: Flag,
    /// What a GPU costs an hour, by model. A key matches whole words of the model's name: `H100`
    /// matches `NVIDIA H100 80GB HBM3`, and `A10` does not match `NVIDIA A100`. The matching key with
    /// the most words is used. `"*"` matches every model.
    prices: BTreeMap<String, f64>,
    /// The currency symbol that is written before a cost.
    pub(crate) currency: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self { enabled: Flag(true), prices: BTreeMap::new(), currency: "$".into() }
    }
}

/// The words of a model's name or of a key of `prices`, in lower case.
fn words(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

impl Settings {
    /// Validates the prices.
    pub fn check(&self) -> Result<(), ConfigError> {
        for (model, price) in &self.prices {
            let fix = "write what one GPU costs an hour, as in { H100 = 2.5, \"*\" = 1 }";
            if !(0.0..1e12).contains(price) {
                return Err(ConfigError::new("prices", format!("{price} is not a price"), fix));
            }
            if model != "*" && words(model).is_empty() {
                return Err(ConfigError::new("prices", format!("{model:?} names no model"), fix));
            }
        }
        Ok(())
    }

    /// What a GPU of this `model` costs an hour. `None` if no key of `prices` matches the model.
    pub(crate) fn price(&self, model: &str) -> Option<f64> {
        let model = words(model);
        let matching = self.prices.iter().map(|(key, &price)| (words(key), price));
        let matching = matching.filter(|(key, _)| key.iter().all(|word| model.contains(word)));
        matching.max_by_key(|(key, _)| key.len()).map(|(_, price)| price)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_that_matches_the_most_whole_words_gives_the_price() {
        let text = "prices = { A10 = 1, a100 = 2, 'A100 80GB' = 3 }";
        let settings: Settings = toml::from_str(text).unwrap();
        let models = ["NVIDIA A10", "NVIDIA A100-SXM4-40GB", "NVIDIA-A100-SXM4-80GB", "A10G", ""];
        let prices = models.map(|model| settings.price(model));
        assert_eq!(prices, [Some(1.0), Some(2.0), Some(3.0), None, None]);
        let settings: Settings = toml::from_str("prices = { '*' = 9, T4 = 1 }").unwrap();
        assert_eq!([settings.price(""), settings.price("Tesla T4")], [Some(9.0), Some(1.0)]);
    }
}
