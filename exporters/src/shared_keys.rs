//! The config keys that several exporters have, declared once.

/// Declares a config struct with groups of shared keys after its own fields.
///
/// | Group | Keys | Method |
/// |---|---|---|
/// | `translation` | `suffixes`, `scope_labels`, `resource_attributes` | `translation_options()` |
/// | `timeout` | `timeout` | |
/// | `queue` | `max_queue_size`, `on_full`, `max_queue_age`, `fsync` | `queue_settings()` |
/// | `retry` (needs `queue`) | `concurrency`, `give_up_after` | `delivery_settings()` |
/// | `client` (must be last) | those of [`gpupipe_net::with_client_keys`] | `client_settings(context)` |
/// | `kafka` (must be last) | those of [`gpupipe_net::with_kafka_keys`] | `keys()` |
///
/// `#[serde(flatten)]` cannot do this: it disables `deny_unknown_fields`, and loses the line
/// numbers of errors. Each rule below appends one group, and passes on the remaining groups.
macro_rules! with_shared_keys {
    ([] $($item:tt)*) => { $($item)* };

    ([client] $($item:tt)*) => { gpupipe_net::with_client_keys! { $($item)* } };

    ([kafka] $($item:tt)*) => { gpupipe_net::with_kafka_keys! { $($item)* } };

    ([translation $(, $rest:ident)*] $(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        with_shared_keys! {
            [$($rest),*] $(#[$meta])* pub struct $name {
                $($fields)*
                /// Adds the unit and `_total` to OTLP names: the counter `hw.energy` in `J` becomes
                /// `hw_energy_joules_total`.
                #[serde(default = "crate::shared_keys::default_suffixes")]
                suffixes: bool,
                /// Adds the `otel_scope_*` labels.
                #[serde(default)]
                scope_labels: bool,
                /// `labels` puts OTLP resource attributes on every series, which keeps resources
                /// apart. `target_info` puts them on one series for each `job` and `instance`.
                #[serde(default)]
                resource_attributes: gpupipe_wire::translate::ResourceAttributes,
            }
        }

        impl $name {
            fn translation_options(&self) -> gpupipe_wire::translate::Options {
                gpupipe_wire::translate::Options {
                    suffixes: self.suffixes,
                    scope_labels: self.scope_labels,
                    resource_attributes: self.resource_attributes,
                }
            }
        }
    };

    ([timeout $(, $rest:ident)*] $(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        with_shared_keys! {
            [$($rest),*] $(#[$meta])* pub struct $name {
                $($fields)*
                /// The longest that one attempt to send a request may take.
                #[serde(default = "crate::delivery::default_timeout")]
                timeout: gpupipe_pipeline::config::Period,
            }
        }
    };

    ([queue $(, $rest:ident)*] $(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        with_shared_keys! {
            [$($rest),*] $(#[$meta])* pub struct $name {
                $($fields)*
                /// The size limit of the queue, in compressed bytes. On a disk, the queue counts
                /// whole disk blocks, and its limit is at least 64 KiB.
                #[serde(default = "crate::delivery::default_queue_size")]
                max_queue_size: gpupipe_pipeline::config::Size,
                /// What happens when the queue is full. `block` pushes back on the receivers, and
                /// so holds up their other exporters too. `drop_oldest` drops and counts the oldest
                /// data.
                #[serde(default)]
                on_full: crate::delivery::OnFull,
                /// Points that have been queued for longer than this are dropped and counted.
                max_queue_age: Option<gpupipe_pipeline::config::Period>,
                /// Acknowledges points only once they are synced to the disk. With
                /// `state_dir = false` nothing is synced, and `true` is an error.
                #[schemars(extend("default" = true))]
                fsync: Option<gpupipe_pipeline::config::Flag>,
            }
        }

        impl $name {
            fn queue_settings(&self) -> crate::delivery::Settings {
                let Self { max_queue_size, max_queue_age, on_full, fsync, .. } = *self;
                crate::delivery::Settings::new(max_queue_size, max_queue_age, on_full, fsync)
            }
        }
    };

    ([retry $(, $rest:ident)*] $(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        with_shared_keys! {
            [$($rest),*] $(#[$meta])* pub struct $name {
                $($fields)*
                /// The most requests in flight at once, up to 32.
                #[schemars(extend("default" = 1))]
                concurrency: Option<u32>,
                /// How long a request may keep failing before its data, and not an outage, is
                /// suspected as the cause.
                #[schemars(extend("default" = crate::delivery::GIVE_UP_AFTER))]
                give_up_after: Option<gpupipe_pipeline::config::Period>,
            }
        }

        impl $name {
            fn delivery_settings(
                &self,
            ) -> Result<crate::delivery::Settings, gpupipe_pipeline::config::ConfigError> {
                let settings = self.queue_settings().with_concurrency(self.concurrency)?;
                Ok(settings.giving_up_after(self.give_up_after))
            }
        }
    };
}

pub(crate) use with_shared_keys;

pub(crate) fn default_suffixes() -> bool {
    true
}

#[cfg(test)]
mod tests {
    use crate::remote_write::Config;

    #[test]
    fn a_misspelt_shared_key_is_an_error_at_its_line_that_lists_the_right_name() {
        for (wrong, right) in [("on_ful", "`on_full`"), ("prxy", "`proxy`")] {
            let text = format!("url = 'http://backend/write'\n{wrong} = 'x'\n");
            let error = toml::from_str::<Config>(&text).err().unwrap();
            assert_eq!(&text[error.span().unwrap()], wrong);
            assert!(error.message().contains(right), "{error}");
        }
    }

    #[test]
    fn the_schema_has_every_shared_key_with_its_description_and_default() {
        let schema = schemars::schema_for!(Config).to_value();
        let keys = "suffixes scope_labels resource_attributes timeout max_queue_size on_full \
                    max_queue_age fsync concurrency give_up_after headers tls auth proxy";
        for key in keys.split_whitespace() {
            assert!(schema["properties"][key]["description"].is_string(), "{key}");
        }
        assert_eq!(schema["properties"]["on_full"]["default"], "block");
        assert_eq!(schema["properties"]["suffixes"]["default"], true);
        assert_eq!(schema["required"], serde_json::json!(["url"]));
        assert_eq!(schema["additionalProperties"], false);
    }
}
