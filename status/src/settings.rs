//! The `[status]` table.

use std::collections::BTreeMap;

use gpupipe_pipeline::config::{ConfigError, Flag};
use schemars::JsonSchema;
use serde::Deserialize;

/// The status page, on the admin server.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "status")]
pub struct Settings {
    /// With `false`, there is no page and no JSON, and nothing is kept for them.
    pub(super) enabled: Flag,
    /// What a GPU costs an hour, by words of its model: `H100` is in `NVIDIA H100 80GB HBM3`, and
    /// `A10` is not in `NVIDIA A100`. The key with the most words counts. `"*"` fits every model.
    prices: BTreeMap<String, f64>,
    /// What is written before a cost.
    pub(super) currency: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self { enabled: Flag(true), prices: BTreeMap::new(), currency: "$".into() }
    }
}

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
            } else if model != "*" && words(model).is_empty() {
                return Err(ConfigError::new("prices", format!("{model:?} names no model"), fix));
            }
        }
        Ok(())
    }

    pub(super) fn price(&self, model: &str) -> Option<f64> {
        let model = words(model);
        let fitting = self.prices.iter().map(|(key, &price)| (words(key), price));
        let fitting = fitting.filter(|(key, _)| key.iter().all(|word| model.contains(word)));
        fitting.max_by_key(|(key, _)| key.len()).map(|(_, price)| price)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_price_goes_by_whole_words_and_the_most_of_them() {
        let text = "prices = { A10 = 1, a100 = 2, 'A100 80GB' = 3 }";
        let settings: Settings = toml::from_str(text).unwrap();
        let models = ["NVIDIA A10", "NVIDIA A100-SXM4-40GB", "NVIDIA-A100-SXM4-80GB", "A10G", ""];
        let prices = models.map(|model| settings.price(model));
        assert_eq!(prices, [Some(1.0), Some(2.0), Some(3.0), None, None]);
        let settings: Settings = toml::from_str("prices = { '*' = 9, T4 = 1 }").unwrap();
        assert_eq!([settings.price(""), settings.price("Tesla T4")], [Some(9.0), Some(1.0)]);
    }
}
