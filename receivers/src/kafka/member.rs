//! Membership of the consumer group: the poll loop, rebalances, and joining again after a failure.

use std::time::Duration;

use gpupipe_net::kafka::ErrorReporter;
use gpupipe_pipeline::component::{StartError, Stop};
use gpupipe_pipeline::engine::Appender;
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, TopicPartitionList};

use super::assignment::{Assignment, DELIVERY_CHECK_INTERVAL};
use super::settings::Settings;

/// The longest that one poll of the Kafka client waits for a message.
const POLL_TIMEOUT: Duration = Duration::from_millis(100);
/// The wait between leaving the consumer group after a failure and joining it again.
const REJOIN_DELAY: Duration = Duration::from_secs(1);

type Client = BaseConsumer<Callbacks>;

/// One member of the consumer group.
pub(super) struct Member {
    client: Client,
    settings: Settings,
    appender: Appender,
}

/// What librdkafka calls during a poll, to report errors and rebalances.
struct Callbacks {
    errors: ErrorReporter,
    assignment: Mutex<Assignment>,
}

impl ClientContext for Callbacks {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        self.errors.error(error, reason);
    }
}

impl ConsumerContext for Callbacks {
    fn rebalance(&self, client: &Client, event: RDKafkaRespErr, list: &mut TopicPartitionList) {
        let outcome = if event == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            self.assign(client, list)
        } else {
            self.revoke(client, list)
        };
        if let Err(error) = outcome {
            self.errors.add(error);
            self.assignment.lock().must_rejoin = true;
        }
    }
}

impl Callbacks {
    /// Starts reading the partitions that the group has given to this member.
    fn assign(&self, client: &Client, list: &mut TopicPartitionList) -> KafkaResult<()> {
        let mut assignment = self.assignment.lock();
        if let Err(cause) = assignment.add_partitions(client, list) {
            self.errors.add(cause);
            assignment.must_rejoin = true;
        }
        if is_cooperative(client) {
            client.incremental_assign(list)?;
        } else {
            client.assign(list)?;
        }
        // Resume the new partitions, because the client keeps a partition paused if it was paused
        // in an earlier assignment.
        client.resume(list)
    }

    /// Stops reading the partitions that the group is taking from this member.
    fn revoke(&self, client: &Client, list: &TopicPartitionList) -> KafkaResult<()> {
        let partitions: Vec<_> = list.elements().iter().map(|entry| entry.partition()).collect();
        self.assignment.lock().remove_partitions(client, &partitions);
        if is_cooperative(client) { client.incremental_unassign(list) } else { client.unassign() }
    }
}

fn is_cooperative(client: &Client) -> bool {
    matches!(client.rebalance_protocol(), RebalanceProtocol::Cooperative)
}

impl Member {
    /// Creates the Kafka client. The member joins its group only in [`run`](Self::run).
    pub(super) fn open(settings: Settings, appender: Appender) -> Result<Self, StartError> {
        let errors = ErrorReporter::new(appender.meter());
        let assignment = Assignment::new(settings.clone(), appender.clone(), errors.clone());
        let callbacks = Callbacks { errors, assignment: Mutex::new(assignment) };
        Ok(Self { client: settings.connection.open(callbacks)?, settings, appender })
    }

    /// Consumes the topic until `stop`, blocking the thread. After a failure that polling cannot
    /// mend, the member leaves the group and joins again with a new client.
    pub(super) fn run(mut self, stop: &Stop) {
        loop {
            self.consume(stop);
            let Self { client, settings, appender } = self;
            // Closing the client revokes every partition, which makes the last commit.
            drop(client);
            if stop.is_cancelled() {
                return;
            }
            std::thread::sleep(REJOIN_DELAY);
            let span = appender.meter().span().clone();
            match Self::open(settings, appender) {
                Ok(member) => self = member,
                Err(error) => {
                    tracing::error!(parent: &span, "cannot join Kafka's group again: {error}");
                    return;
                }
            }
        }
    }

    /// Subscribes to the topic, and polls until `stop` or until the member must join again.
    fn consume(&self, stop: &Stop) {
        let Callbacks { errors, assignment } = &**self.client.context();
        let topic = &self.settings.topic;
        if let Err(error) = self.client.subscribe(&[topic]) {
            errors.add(error);
            return;
        }
        while !stop.is_cancelled() && !assignment.lock().must_rejoin {
            let may_poll = !assignment.lock().is_full();
            // The assignment must be unlocked during a poll, because the callbacks lock it.
            let polled = if may_poll {
                self.client.poll(POLL_TIMEOUT)
            } else {
                std::thread::sleep(DELIVERY_CHECK_INTERVAL);
                None
            };
            let mut assignment = assignment.lock();
            match polled {
                Some(Ok(message)) => assignment.enqueue(message.detach()),
                Some(Err(KafkaError::MessageConsumptionFatal(error))) => {
                    errors.add(error);
                    return;
                }
                Some(Err(error))
                    if error.rdkafka_error_code() == Some(RDKafkaErrorCode::AllBrokersDown) => {}
                Some(Err(error)) => errors.add(format_args!("reading `{topic}`: {error}")),
                None => {}
            }
            if let Err(error) = assignment.step(&self.client) {
                errors.add(error);
            }
        }
    }
}
