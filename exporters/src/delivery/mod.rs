//! Batching, queueing and retries, for every exporter that pushes to a backend.
//!
//! Points take these steps:
//! 1. Under the engine's lock, a batch is encoded into *chunks*, and each chunk reserves its
//!    position in the [`queue`].
//! 2. After the lock and before the acknowledgement, each chunk is compressed into a [`block`]
//!    (unless the encoder has compressed it already), and the block is written to the queue.
//! 3. The [`sender`] takes the oldest blocks as its *send window*, and joins them into requests.
//! 4. Each [`lane`] sends its requests through a [`Transport`], and retries or halves them.
//! 5. When every point of the window is delivered or dropped, the window is *settled*, and the
//!    queue frees its blocks.

mod block;
mod context;
mod exporter;
mod handle;
mod lane;
#[cfg(test)]
mod logged_tests;
mod outcome;
mod pacing;
mod probe;
pub(crate) mod queue;
mod sender;
mod settings;
pub(crate) mod sharded;
#[cfg(test)]
mod tests;
mod transport;

pub(crate) use block::{Format, Packing};
pub(crate) use exporter::Delivery;
pub(crate) use outcome::Outcome;
pub(crate) use settings::{GIVE_UP_AFTER, OnFull, Settings, default_queue_size, default_timeout};
pub(crate) use transport::{Transport, unframed};
