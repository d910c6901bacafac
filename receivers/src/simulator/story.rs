//! The scripted events of the first minute of `gpupipe demo`, which are the same for every seed.

use fastrand::Rng;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::engine::Appender;

use super::card::{Fault, SimulatedCard};
use super::queue::Queue;
use super::workload::Workload::{self, Idle, Spinning, Training};

/// The namespace and workload of the pod on each of the demo's first six cards. The last of these
/// cards falls off the bus during the demo.
const PINNED_HOLDERS: [(&str, Workload); 6] = [
    ("sandbox", Idle),
    ("sandbox", Idle),
    ("sandbox", Idle),
    ("batch", Spinning),
    ("batch", Spinning),
    ("research", Training),
];
// The times of the story's events, in simulated seconds.
const FLOOD_AT: f64 = 12.0;
const XID_AT: f64 = 36.0;
const END: f64 = 60.0;
/// How many `llm_session_tokens` series the demo's flood adds for each 3,200 cards or part of that.
const SESSIONS: usize = 20_000;
/// How many of the flood's series are submitted in one batch, so that the flood holds the engine's
/// lock only briefly at a time.
const SESSIONS_PER_BATCH: usize = 1000;

struct Session {
    id: u64,
    tokens: f64,
    series: Option<SeriesId>,
}

pub(super) struct DemoStory {
    seconds: f64,
    sessions: Vec<Session>,
    queue: Queue,
    rng: Rng,
}

impl DemoStory {
    pub(super) fn new(cards: &mut [SimulatedCard], mut rng: Rng) -> Self {
        for (card, (namespace, workload)) in cards.iter_mut().zip(PINNED_HOLDERS) {
            card.pin(namespace, workload, &mut rng);
        }
        Self { seconds: 0.0, sessions: Vec::new(), queue: Queue::default(), rng }
    }

    /// Whether the story has ended. Random faults begin only after the story.
    pub(super) fn is_over(&self) -> bool {
        self.seconds >= END
    }

    pub(super) fn step(&mut self, seconds: f64, cards: &mut [SimulatedCard]) {
        let during = self.seconds..self.seconds + seconds;
        self.seconds = during.end;
        if during.contains(&FLOOD_AT) {
            let count = SESSIONS * cards.len().div_ceil(3200);
            let rng = &mut self.rng;
            let session =
                |_| Session { id: rng.u64(..), tokens: rng.u16(50..8000).into(), series: None };
            self.sessions = (0..count).map(session).collect();
        }
        if during.contains(&XID_AT) {
            cards[PINNED_HOLDERS.len() - 1].start_fault(Fault::FellOffBus);
        }
        self.queue.step(seconds, &mut self.rng);
    }

    /// Submits the simulated scheduler's metrics and the flood of session series. Each batch needs
    /// a source number that no node uses, so these numbers start at the number of cards.
    pub(super) async fn submit(
        &mut self,
        cards: &[SimulatedCard],
        appender: &Appender,
        now: Timestamp,
    ) {
        let page = self.queue.report(cards);
        let mut refused = 0;
        let fill = |batch: &mut _, store: &mut _, _: &_| refused = page.fill(now, batch, store);
        appender.submit_snapshot(cards.len(), now, appender.batch(), fill).await;
        appender.reject("store_full", refused);
        for (source, part) in (cards.len() + 1..).zip(self.sessions.chunks_mut(SESSIONS_PER_BATCH))
        {
            let fill = |batch: &mut Batch, store: &mut Store, _: &_| {
                batch.extend(part.iter_mut().map(|session| session.point(now, store)));
            };
            appender.submit_snapshot(source, now, appender.batch(), fill).await;
            tokio::task::coop::consume_budget().await;
        }
    }
}

impl Session {
    fn point(&mut self, now: Timestamp, store: &mut Store) -> Point<'static> {
        let series = self.series.filter(|&known| store.renew(known)).unwrap_or_else(|| {
            let id = format!("{:016x}", self.id);
            let labels = [("namespace", "serving"), ("session_id", &id), ("simulated", "true")];
            let metric = Metric {
                description: "Tokens in a simulated session's context.".into(),
                ..Metric::prometheus("llm_session_tokens", FamilyType::Gauge)
            };
            let key = store.plain_key(metric, Labels::from_pairs(labels));
            store.series(key)
        });
        self.series = Some(series);
        Point::sample(series, now, self.tokens)
    }
}
