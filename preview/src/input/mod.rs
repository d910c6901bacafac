//! Turns the files and URLs that the user names into one stream of samples, in order of arrival.

mod clock;
#[cfg_attr(not(feature = "fuzzing"), expect(unreachable_pub, reason = "exported for fuzzing"))]
pub(crate) mod objects;
mod open;
mod page;
#[cfg_attr(not(feature = "fuzzing"), expect(unreachable_pub, reason = "exported for fuzzing"))]
pub(crate) mod page_starts;
mod progress;
mod recording;
mod scrapes;
mod slice;
mod stream;

pub(crate) use clock::Clock;
pub(crate) use progress::Progress;
pub(crate) use stream::Stream;
