//! The `state_dir` key, and the folder that is used when the key is left out.

use std::ffi::OsString;
use std::fmt;
use std::hash::Hasher;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use gpupipe_model::schema;
use gpupipe_pipeline::engine::StateDir;
use serde::de::{self, Deserialize, Deserializer, Unexpected};
use siphasher::sip::SipHasher13;

use super::source::Source;

/// The most characters of the config file's name that go into the default folder's name.
const MAX_NAME_LENGTH: usize = 40;

/// The value of `state_dir`, as it is written.
#[derive(Default)]
pub(super) enum Setting {
    /// Left out, or empty.
    #[default]
    Default,
    Off,
    Folder(PathBuf),
}

schema!(Setting, |_| { "type": ["string", "boolean"], "not": { "const": true }, "title": "text or `false`" });

impl<'de> Deserialize<'de> for Setting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct SettingVisitor;

        impl de::Visitor<'_> for SettingVisitor {
            type Value = Setting;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a folder in quotes, or false")
            }

            fn visit_bool<E: de::Error>(self, value: bool) -> Result<Setting, E> {
                if value {
                    return Err(E::invalid_value(Unexpected::Bool(value), &self));
                }
                Ok(Setting::Off)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Setting, E> {
                match text.to_ascii_lowercase().as_str() {
                    "" => Ok(Setting::Default),
                    "false" => self.visit_bool(false),
                    "true" => self.visit_bool(true),
                    _ => Ok(Setting::Folder(text.into())),
                }
            }
        }

        deserializer.deserialize_any(SettingVisitor)
    }
}

impl Setting {
    /// Decides on the folder of the process that runs `source` with its admin server on `admin`.
    /// Nothing is created.
    pub(super) fn resolve(self, source: &Source, admin: SocketAddr) -> StateDir {
        match self {
            Self::Off => StateDir::Off,
            Self::Folder(path) => StateDir::Chosen(source.directory().join(path)),
            Self::Default => {
                StateDir::Default(default_folder(source, admin, |name| std::env::var_os(name)))
            }
        }
    }
}

/// Finds the default folder. `variable` reads the environment.
fn default_folder(
    source: &Source,
    admin: SocketAddr,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Result<PathBuf, String> {
    // systemd joins the folders of a unit's `StateDirectory=` with colons.
    if let Some(folders) = variable("STATE_DIRECTORY")
        && let Some(first) = std::env::split_paths(&folders).next()
        && !first.as_os_str().is_empty()
    {
        return Ok(first);
    }
    // The XDG specification says to ignore a relative path.
    let absolute = |name| variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let state_home = absolute("XDG_STATE_HOME")
        .or_else(|| Some(absolute("HOME")?.join(".local/state")))
        .ok_or("none of STATE_DIRECTORY, XDG_STATE_HOME and HOME names a folder")?;
    Ok(state_home.join("gpupipe").join(folder_name(source, admin)?))
}

/// Names the folder of one config. The name must stay the same when the config is edited, and from
/// one release to the next, or the state would be left behind.
fn folder_name(source: &Source, admin: SocketAddr) -> Result<String, String> {
    let path = absolute_path(&source.path)
        .map_err(|error| format!("{} has no absolute path: {error}", source.path.display()))?;
    let is_descriptor =
        ["/dev/stdin", "/dev/fd", "/proc"].iter().any(|start| path.starts_with(start));
    if source.path.exists() && !is_descriptor {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        return Ok(name_with_hash(&stem, path.as_os_str().as_bytes()));
    }
    // A config that is piped in or built in has no path of its own. The admin address tells its
    // process from the machine's others, unless the port is left to the kernel.
    let identity = if admin.port() == 0 { source.text.clone() } else { admin.to_string() };
    Ok(name_with_hash("unnamed", identity.as_bytes()))
}

/// Makes `path` absolute and removes each `..`. Symbolic links are not followed, since a Kubernetes
/// ConfigMap and many deployment tools point them at a new folder for each version.
fn absolute_path(path: &Path) -> std::io::Result<PathBuf> {
    let mut result = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        if component == Component::ParentDir {
            result.pop();
        } else {
            result.push(component);
        }
    }
    Ok(result)
}

fn name_with_hash(name: &str, identity: &[u8]) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let name: String = name.chars().take(MAX_NAME_LENGTH).map(plain).collect();
    let mut hasher = SipHasher13::new();
    hasher.write(identity);
    format!("{name}-{:016x}", hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(path: impl Into<PathBuf>, text: &str, port: u16) -> String {
        folder_name(&Source::new(path, text), ([127, 0, 0, 1], port).into()).unwrap()
    }

    #[test]
    fn the_first_variable_that_names_a_folder_is_used() {
        let folder = |variables: &[(&str, &str)]| {
            let variable = |name: &str| {
                variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
            };
            default_folder(&Source::new("/dev/stdin", ""), ([127, 0, 0, 1], 1).into(), variable)
        };
        let own = name("/dev/stdin", "", 1);
        let home = ("HOME", "/home/a");
        assert_eq!(folder(&[("STATE_DIRECTORY", "/a:/b"), home]), Ok("/a".into()));
        assert_eq!(
            folder(&[("STATE_DIRECTORY", ""), ("XDG_STATE_HOME", "/x"), home]),
            Ok(format!("/x/gpupipe/{own}").into())
        );
        assert_eq!(
            folder(&[("XDG_STATE_HOME", "relative"), home]),
            Ok(format!("/home/a/.local/state/gpupipe/{own}").into())
        );
        assert!(folder(&[("HOME", "")]).unwrap_err().contains("XDG_STATE_HOME"));
    }

    #[test]
    fn a_files_folder_depends_only_on_its_path() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        for version in ["1", "2"] {
            std::fs::create_dir(root.join(version)).unwrap();
            std::fs::write(root.join(version).join("gateway.toml"), "").unwrap();
        }
        let link = root.join("gateway.toml");
        std::os::unix::fs::symlink("1/gateway.toml", &link).unwrap();
        let first = name(&link, "old", 1);
        assert!(first.starts_with("gateway-"), "{first}");
        std::fs::remove_file(&link).unwrap();
        std::os::unix::fs::symlink("2/gateway.toml", &link).unwrap();
        assert_eq!(name(&link, "new", 2), first);
        assert_eq!(name(root.join("1/.././gateway.toml"), "new", 2), first);
        assert_ne!(name(root.join("2/gateway.toml"), "new", 2), first);
    }

    #[test]
    fn a_piped_config_is_known_by_its_admin_address_or_else_by_its_text() {
        assert_eq!(name("/dev/stdin", "old", 1), name("/dev/fd/63", "new", 1));
        assert_ne!(name("/dev/stdin", "old", 1), name("/dev/stdin", "old", 2));
        assert_ne!(name("/dev/stdin", "old", 0), name("/dev/stdin", "new", 0));
    }

    #[test]
    fn the_hash_never_changes() {
        assert_eq!(
            name_with_hash("my gateway", b"/etc/my gateway.toml"),
            "my_gateway-c15fa00f4fbc3061"
        );
    }
}
