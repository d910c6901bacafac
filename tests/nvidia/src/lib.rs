//! A stand-in for `libnvidia-ml.so.1` and `libdcgm.so`, so that tests load the receivers as
//! production does.
//!
//! The library answers from the TOML file that `GPU_SCENARIO` names (see [`scenario`]). The file is
//! read at each call, so a test can change the hardware under a running agent. Calls that acquire
//! or release a resource are written to standard error. The library shares no definition with
//! gpupipe: NVML's structs are laid out from `nvml.h`, and DCGM's structs are written by offset.
//!
//! Safety: each function has the same requirements on its pointers as NVIDIA's function.

#![allow(unsafe_code, non_snake_case, missing_docs, unreachable_pub, clippy::missing_safety_doc)]

/// Exports C functions. Each function returns 0, or the error code that its body returns.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call)]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> crate::Code {
            // SAFETY: the pointers are valid by the library's contract with its caller.
            let outcome: crate::Result<()> = (|| unsafe { $body })();
            outcome.err().unwrap_or(0)
        }
    )*};
}

mod dcgm;
mod nvml;
mod scenario;

use std::sync::{Mutex, MutexGuard, PoisonError};

type Code = i32;
type Result<T> = std::result::Result<T, Code>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn trace(call: std::fmt::Arguments<'_>) {
    // The line is formatted first and written whole, so that no other output splits it.
    let line = format!("test library: {call}\n");
    eprint!("{line}");
}

fn now_micros() -> i64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

unsafe fn write_out<T>(out: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller gave room for a `T`.
    unsafe { out.write(value) };
    Ok(())
}
