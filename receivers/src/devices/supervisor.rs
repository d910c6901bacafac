//! Opens, reopens and closes a driver, and carries out the operator's orders. Everything here can
//! block, and runs on the driver's own thread.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Driver, Hold, Inbox, MAX_GPUS, Probe, Session};
use crate::control::{Answer, Orders};

/// Weak, so that the driver is never closed by async code dropping the last of them.
pub(crate) type Probes = Vec<Weak<Mutex<dyn Probe>>>;

pub(crate) const STUCK: &str = "a call into the driver has not returned. Look for XIDs in `dmesg`";

pub(crate) struct Survey {
    pub probes: Probes,
    /// Why the driver gives no readings, unless it was told to let go.
    pub trouble: Option<String>,
    pub answer: Answer,
}

#[derive(Clone, Copy, Default)]
struct Applied {
    paused: bool,
    resumes: u64,
    /// Whether the driver had anything to hand over.
    needed: bool,
    /// The session is new since a pause, which it may or may not have inherited.
    in_doubt: bool,
}

pub(crate) struct Supervisor {
    driver: Box<dyn Driver>,
    session: Option<Box<dyn Session>>,
    hold: Hold,
    /// How long a probe's round may take.
    timeout: Duration,
    inbox: Inbox,
    /// The last pause or resume that was carried out. A host engine keeps it between sessions.
    applied: Applied,
}

impl Supervisor {
    pub(crate) fn new(driver: Box<dyn Driver>, timeout: Duration, inbox: Inbox) -> Self {
        let (session, hold, applied) = Default::default();
        Self { driver, session, hold, timeout, inbox, applied }
    }

    pub(crate) fn survey(&mut self, orders: Orders) -> Survey {
        let mut survey = Survey {
            probes: Vec::new(),
            trouble: None,
            answer: Answer { profiling: Ok("holds no counters"), driver: Ok("reading") },
        };
        if orders.released {
            survey.answer.driver = if self.close() { Ok("released") } else { Err(STUCK.into()) };
            return survey;
        }
        if self.session.as_mut().is_some_and(|session| session.is_broken()) {
            self.close();
        }
        let session =
            match self.session.take().map_or_else(|| self.driver.open(&self.hold, &self.inbox), Ok)
            {
                Ok(session) => self.session.insert(session),
                Err(cause) => {
                    survey.answer.driver = Ok("has no driver yet, and will keep trying");
                    return Survey { trouble: Some(cause), ..survey };
                }
            };
        let Orders { paused, resumes, .. } = orders;
        if self.applied.in_doubt || (paused, resumes) != (self.applied.paused, self.applied.resumes)
        {
            match session.set_paused(paused) {
                Ok(needed) => self.applied = Applied { paused, resumes, needed, in_doubt: false },
                Err(cause) => survey.answer.profiling = Err(cause),
            }
        }
        survey.answer.profiling = survey.answer.profiling.map(|_| match self.applied {
            Applied { paused: false, .. } => "reading",
            Applied { needed: true, .. } => "paused",
            Applied { needed: false, .. } => "keeps no profiler out, and goes on reading",
        });
        survey.probes = session.probes().iter().take(MAX_GPUS).map(Arc::downgrade).collect();
        Survey { trouble: session.trouble(), ..survey }
    }

    /// For when the process ends: a host engine that was told to pause would otherwise stay so.
    pub(crate) fn finish(&mut self) {
        if let Some(session) = self.session.as_mut().filter(|_| self.applied.paused) {
            session.set_paused(false).ok();
        }
        self.close();
    }

    /// False if a probe that is stuck still holds the driver.
    fn close(&mut self) -> bool {
        let patience = if self.session.take().is_some() { self.timeout } else { Duration::ZERO };
        self.applied.in_doubt = self.applied.paused;
        let (deadline, is_held) = (Instant::now() + patience, || Arc::strong_count(&self.hold) > 1);
        while is_held() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        !is_held()
    }
}
