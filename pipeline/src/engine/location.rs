//! Where the engine keeps its queues and state.

use std::path::PathBuf;

/// The folder for queues and state, as `state_dir` under `[service]` sets it.
#[derive(Clone, Debug, PartialEq)]
pub enum StateDir {
    /// Everything is kept in memory.
    Off,
    /// The config names this folder.
    Chosen(PathBuf),
    /// The config names no folder. Holds the default folder, or the reason why there is none.
    Default(Result<PathBuf, String>),
}
