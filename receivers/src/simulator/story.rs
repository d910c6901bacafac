//! What happens in the demo's first minute, whatever the seed.

use fastrand::Rng;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::engine::Appender;

use super::card::{Fault, SimulatedCard};
use super::queue::Queue;
use super::workload::Workload::{self, Idle, Spinning, Training};

/// The holders of the first node's first cards. The last of them fails.
const CAST: [(&str, Workload); 6] = [
    ("sandbox", Idle),
    ("sandbox", Idle),
    ("sandbox", Idle),
    ("batch", Spinning),
    ("batch", Spinning),
    ("research", Training),
];
/// In simulated seconds.
const FLOOD_AT: f64 = 12.0;
const XID_AT: f64 = 36.0;
const END: f64 = 60.0;
/// The flood has a series for each session: this many for each 3,200 cards, or part of that.
const SESSIONS: usize = 20_000;
/// A part of the flood is a source of its own, to hold the engine's lock only briefly.
const SESSIONS_IN_A_PART: usize = 1000;

struct Session {
    id: u64,
    tokens: f64,
    series: Option<SeriesId>,
}

pub(super) struct Story {
    seconds: f64,
    sessions: Vec<Session>,
    queue: Queue,
    rng: Rng,
}

impl Story {
    pub(super) fn new(cards: &mut [SimulatedCard], mut rng: Rng) -> Self {
        cards.iter_mut().zip(CAST).for_each(|(card, holder)| card.pin(holder, &mut rng));
        Self { seconds: 0.0, sessions: Vec::new(), queue: Queue::default(), rng }
    }

    /// Returns whether it is over, so that other faults may come.
    pub(super) fn step(&mut self, seconds: f64, cards: &mut [SimulatedCard]) -> bool {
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
            cards[CAST.len() - 1].suffer(Fault::FellOffBus);
        }
        self.queue.step(seconds, &mut self.rng);
        during.start >= END
    }

    /// Its sources are numbered after the cards, and so after the nodes.
    pub(super) async fn submit(
        &mut self,
        cards: &[SimulatedCard],
        appender: &Appender,
        now: Timestamp,
    ) {
        let (page, mut refused) = (self.queue.report(cards), 0);
        let fill = |batch: &mut _, store: &mut _, _: &_| refused = page.fill(now, batch, store);
        appender.submit_snapshot(cards.len(), now, appender.batch(), fill).await;
        appender.reject("store_full", refused);
        for (source, part) in (cards.len() + 1..).zip(self.sessions.chunks_mut(SESSIONS_IN_A_PART))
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
