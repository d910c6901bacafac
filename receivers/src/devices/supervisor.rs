//! Opens, reopens and closes a driver, and pauses or releases the driver when an operator asks.
//! Everything here can block, so it all runs on the driver's thread.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::driver::{Driver, DriverGuard, MAX_GPUS, Probe, Session};
use super::xids::XidInbox;
use crate::control::{LeaseState, Reply};

/// The cause shown for a driver call that has passed its timeout.
pub(crate) const STUCK: &str = "a call into the driver has not returned. Look for XIDs in `dmesg`";

/// The probes of one session.
#[derive(Clone, Default)]
pub(crate) struct Probes {
    /// The session's number, which increases each time that the driver is opened.
    pub session: u64,
    /// One probe for each GPU. The references are weak, so that async code never closes the driver
    /// by dropping the last reference.
    pub list: Vec<Weak<Mutex<dyn Probe>>>,
}

/// The result of one check of the driver.
pub(crate) struct DriverStatus {
    pub probes: Probes,
    /// The reason why the driver gives no readings. `None` if it works or was released on request.
    pub problem: Option<String>,
    pub reply: Reply,
}

/// The last pause or resume that was carried out. A DCGM host engine remembers a pause from one
/// session to the next.
#[derive(Clone, Copy, Default)]
struct PauseState {
    paused: bool,
    resumes: u64,
    /// Whether the driver held profiling counters that a pause frees.
    was_needed: bool,
    /// Whether the session was reopened during a pause, and so may or may not still be paused.
    is_uncertain: bool,
}

pub(crate) struct Supervisor {
    driver: Box<dyn Driver>,
    session: Option<Box<dyn Session>>,
    sessions_opened: u64,
    guard: DriverGuard,
    /// How long the reading of one GPU may take.
    timeout: Duration,
    inbox: XidInbox,
    pause: PauseState,
}

impl Supervisor {
    pub(crate) fn new(driver: Box<dyn Driver>, timeout: Duration, inbox: XidInbox) -> Self {
        Self {
            driver,
            session: None,
            sessions_opened: 0,
            guard: DriverGuard::default(),
            timeout,
            inbox,
            pause: PauseState::default(),
        }
    }

    /// Releases the driver or pauses profiling if an operator's current orders (`leases`) ask for
    /// that, and otherwise keeps the driver open. Reopens a broken session.
    pub(crate) fn check(&mut self, leases: LeaseState) -> DriverStatus {
        let without_probes = |problem, driver| DriverStatus {
            probes: Probes::default(),
            problem,
            reply: Reply { profiling: Ok("holds no counters"), driver },
        };
        if leases.released {
            let outcome = if self.close() { Ok("released") } else { Err(STUCK.into()) };
            return without_probes(None, outcome);
        }
        if self.session.as_mut().is_some_and(|session| session.is_broken()) {
            tracing::debug!("the driver's session is broken, and will be opened again");
            self.close();
        }
        let mut session = match self.session.take().map_or_else(|| self.open(), Ok) {
            Ok(session) => session,
            Err(cause) => {
                return without_probes(Some(cause), Ok("has no driver yet, and will keep trying"));
            }
        };
        let profiling = self.apply_pause(&mut *session, leases);
        let list = session.probes().iter().take(MAX_GPUS).map(Arc::downgrade).collect();
        let problem = session.problem();
        self.session = Some(session);
        DriverStatus {
            probes: Probes { session: self.sessions_opened, list },
            problem,
            reply: Reply { profiling, driver: Ok("reading") },
        }
    }

    fn open(&mut self) -> Result<Box<dyn Session>, String> {
        let started = Instant::now();
        let opened = self.driver.open(&self.guard, &self.inbox);
        let duration = started.elapsed();
        match &opened {
            Ok(session) => {
                self.sessions_opened += 1;
                tracing::debug!(gpus = session.probes().len(), ?duration, "found GPUs");
            }
            Err(cause) => tracing::debug!(%cause, ?duration, "could not open the driver"),
        }
        opened
    }

    /// Pauses or resumes profiling if the operator's orders (`leases`) have changed. Returns the
    /// reply to show to the operator.
    fn apply_pause(
        &mut self,
        session: &mut dyn Session,
        leases: LeaseState,
    ) -> Result<&'static str, String> {
        let LeaseState { paused, resumes, .. } = leases;
        if self.pause.is_uncertain || paused != self.pause.paused || resumes != self.pause.resumes {
            let was_needed = session.set_paused(paused)?;
            self.pause = PauseState { paused, resumes, was_needed, is_uncertain: false };
        }
        Ok(match self.pause {
            PauseState { paused: false, .. } => "reading",
            PauseState { was_needed: true, .. } => "paused",
            PauseState { was_needed: false, .. } => "keeps no profiler out, and goes on reading",
        })
    }

    /// Resumes profiling and closes the driver at shutdown. A DCGM host engine that was told to
    /// pause would otherwise stay paused.
    pub(crate) fn finish(&mut self) {
        if self.pause.paused
            && let Some(session) = &mut self.session
        {
            session.set_paused(false).ok();
        }
        self.close();
    }

    /// Drops the session, and waits for the readings in progress. Returns false if a stuck probe
    /// still keeps the driver open.
    fn close(&mut self) -> bool {
        let wait = if self.session.take().is_some() { self.timeout } else { Duration::ZERO };
        self.pause.is_uncertain = self.pause.paused;
        let deadline = Instant::now() + wait;
        let is_open = || Arc::strong_count(&self.guard) > 1;
        while is_open() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        !is_open()
    }
}
