//! Opens, reopens and closes a driver, and carries out the operator's orders. Everything here can
//! block, and runs on the driver's own thread.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Driver, Hold, MAX_GPUS, Probe, Session};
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

pub(crate) struct Supervisor {
    driver: Box<dyn Driver>,
    session: Option<Box<dyn Session>>,
    hold: Hold,
    /// How long a probe's round may take.
    timeout: Duration,
    /// The session's pause, the count of resumes when it was set, and whether it was needed.
    applied: (bool, u64, bool),
}

impl Supervisor {
    pub(crate) fn new(driver: Box<dyn Driver>, timeout: Duration) -> Self {
        Self { driver, session: None, hold: Hold::default(), timeout, applied: (false, 0, false) }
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
        let session = match self.session.take().map_or_else(|| self.driver.open(&self.hold), Ok) {
            Ok(session) => self.session.insert(session),
            Err(cause) => {
                survey.answer.driver = Ok("has no driver yet, and will keep trying");
                return Survey { trouble: Some(cause), ..survey };
            }
        };
        let (paused, resumes, _) = self.applied;
        if (paused, resumes) != (orders.paused, orders.resumes) {
            match session.set_paused(orders.paused) {
                Ok(needed) => self.applied = (orders.paused, orders.resumes, needed),
                Err(cause) => survey.answer.profiling = Err(cause),
            }
        }
        survey.answer.profiling = survey.answer.profiling.map(|_| match self.applied {
            (true, _, true) => "paused",
            (true, _, false) => "keeps no profiler out, and goes on reading",
            (false, ..) => "reading",
        });
        survey.probes = session.probes().iter().take(MAX_GPUS).map(Arc::downgrade).collect();
        Survey { trouble: session.trouble(), ..survey }
    }

    /// False if a probe that is stuck still holds the driver.
    pub(crate) fn close(&mut self) -> bool {
        let patience = if self.session.take().is_some() { self.timeout } else { Duration::ZERO };
        self.applied.0 = false;
        let (deadline, is_held) = (Instant::now() + patience, || Arc::strong_count(&self.hold) > 1);
        while is_held() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        !is_held()
    }
}
