//! Helpers for the receivers that load a vendor's C library at run time.

use std::path::{Path, PathBuf};

use gpupipe_pipeline::component::Context;

/// Resolves a library's path against the config's directory. A bare file name is left for the
/// system's loader to find.
pub(crate) fn resolve_library(library: &Path, context: &Context<'_>) -> PathBuf {
    if library.components().count() > 1 { context.resolve(library) } else { library.into() }
}

/// The system loader's error message, without the text that `libloading` wraps around it.
pub(crate) fn loader_message(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}

/// The text in a C buffer, which need not end in a NUL.
pub(crate) fn c_text(buffer: &[u8]) -> String {
    let text = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim().into()
}
