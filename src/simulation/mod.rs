//! A seeded simulation of the shipped gateway: the real engine, processors and queue, with a simulated
//! clock, disk, fleet and backend. Whatever goes wrong, the results must be those of an undisturbed run.
//!
//! | Module | What it owns |
//! |---|---|
//! | `fleet` | What the targets give |
//! | `schedule` | What goes wrong, and when |
//! | `world` | One run of a fleet through a schedule |
//! | `gateway`, `senders`, `backend`, `protobuf` | The three parties, and what passes between them |
//! | `clock`, `disk`, `storage` | The simulated machine |
//! | `results` | What the backend holds afterwards |
//! | `oracle` | What must be equal in two runs, and the exceptions |
//! | `truth` | What the undisturbed run must give |

mod backend;
mod clock;
mod disk;
mod fleet;
mod gateway;
mod oracle;
mod protobuf;
mod results;
mod schedule;
mod senders;
mod storage;
mod tests;
mod truth;
mod world;
