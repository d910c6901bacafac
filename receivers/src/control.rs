//! An operator's orders to the GPU receivers: hand over the profiling counters, or let go of the
//! driver. Each order is a lease, so one whose giver has died lapses by itself.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

const MAX_LEASES: usize = 64;
/// How long the receivers have to obey. Loading a driver is the slow part.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// What a lease is on.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Resource {
    Profiling,
    Driver,
}

#[derive(Clone)]
struct Lease {
    resource: Resource,
    holder: String,
    until: Instant,
}

#[derive(Clone, Default)]
struct Book {
    leases: Vec<Lease>,
    resumes: u64,
    revision: u64,
}

/// What the leases come to at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Orders {
    pub paused: bool,
    pub released: bool,
    /// Rises with each plain `resume`, which also undoes a pause that is not on the books.
    pub resumes: u64,
    revision: u64,
}

/// A receiver's answer to orders: for each resource, what it did or why it could not.
#[derive(Clone, Debug)]
pub(crate) struct Answer {
    pub profiling: Result<&'static str, String>,
    pub driver: Result<&'static str, String>,
}

type Answers = Option<(u64, Answer)>;

/// The leases of one engine.
#[derive(Default)]
pub struct Control {
    book: watch::Sender<Book>,
    receivers: Mutex<Vec<(String, watch::Receiver<Answers>)>>,
}

impl Control {
    /// Grants or renews a lease, and waits until every receiver has let go. Either result is text
    /// for the operator.
    pub async fn take(
        &self,
        resource: Resource,
        holder: &str,
        length: Duration,
    ) -> Result<String, String> {
        let (now, mut granted) = (Instant::now(), false);
        let revision = self.amend(|book| {
            book.leases.retain(|l| l.until > now && (l.resource, &*l.holder) != (resource, holder));
            granted = book.leases.len() < MAX_LEASES;
            if granted {
                book.leases.push(Lease { resource, holder: holder.into(), until: now + length });
            }
        });
        if !granted {
            return Err(format!("there are {MAX_LEASES} leases already; `resume` ends them"));
        }
        let outcome = self.obeyed(resource, revision).await;
        if outcome.is_err() {
            self.end(resource, Some(holder));
        }
        outcome
    }

    /// Ends one holder's lease, or all on `resource`, and waits for the receivers.
    pub async fn give_back(
        &self,
        resource: Resource,
        holder: Option<&str>,
    ) -> Result<String, String> {
        self.obeyed(resource, self.end(resource, holder)).await
    }

    fn end(&self, resource: Resource, holder: Option<&str>) -> u64 {
        self.amend(|book| {
            book.leases.retain(|l| l.resource != resource || holder.is_some_and(|h| h != l.holder));
            book.resumes += u64::from(resource == Resource::Profiling && holder.is_none());
        })
    }

    fn amend(&self, change: impl FnOnce(&mut Book)) -> u64 {
        let mut revision = 0;
        self.book.send_modify(|book| {
            change(book);
            book.revision += 1;
            revision = book.revision;
        });
        revision
    }

    async fn obeyed(&self, resource: Resource, revision: u64) -> Result<String, String> {
        let receivers = {
            // A reload may have stopped some.
            let mut receivers = self.receivers.lock();
            receivers.retain(|(_, answers)| answers.has_changed().is_ok());
            receivers.clone()
        };
        if receivers.is_empty() {
            return Err("this gpupipe reads no GPU: it has no nvml, dcgm or amd receiver".into());
        }
        let (deadline, mut lines) = (Instant::now() + PATIENCE, Vec::new());
        for (name, mut answers) in receivers {
            let answered = answers.wait_for(|a| a.as_ref().is_some_and(|(to, _)| *to >= revision));
            let answer =
                tokio::time::timeout_at(deadline, answered).await.ok().and_then(Result::ok);
            let outcome = match (answer.and_then(|answer| answer.clone()), resource) {
                (None, _) => Err("it does not answer".into()),
                (Some((_, answer)), Resource::Profiling) => answer.profiling,
                (Some((_, answer)), Resource::Driver) => answer.driver,
            };
            let done = outcome.map_err(|cause| format!("receiver `{name}`: {cause}"))?;
            lines.push(format!("receiver `{name}`: {done}"));
        }
        Ok(lines.join("\n"))
    }

    pub(crate) fn join(&self, name: &str) -> Line {
        let (answers, listener) = watch::channel(None);
        let mut receivers = self.receivers.lock();
        receivers.retain(|(known, _)| known != name);
        receivers.push((name.into(), listener));
        Line { book: self.book.subscribe(), answers, lapses: None }
    }
}

/// A receiver's end of the [`Control`].
pub(crate) struct Line {
    book: watch::Receiver<Book>,
    answers: watch::Sender<Answers>,
    /// When the first lease behind the last orders does.
    lapses: Option<Instant>,
}

impl Line {
    pub(crate) fn orders(&mut self) -> Orders {
        let (book, now) = (self.book.borrow_and_update(), Instant::now());
        let live = || book.leases.iter().filter(|lease| lease.until > now);
        self.lapses = live().map(|lease| lease.until).min();
        Orders {
            paused: live().any(|lease| lease.resource == Resource::Profiling),
            released: live().any(|lease| lease.resource == Resource::Driver),
            resumes: book.resumes,
            revision: book.revision,
        }
    }

    pub(crate) fn answer(&self, orders: Orders, answer: Answer) {
        self.answers.send_replace(Some((orders.revision, answer)));
    }

    /// Completes when the orders may differ from the last ones.
    pub(crate) async fn changed(&mut self) {
        let lapse = async {
            match self.lapses {
                Some(instant) => tokio::time::sleep_until(instant).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Ok(()) = self.book.changed() => {}
            () = lapse => {}
        }
    }
}
