//! Hands messages that have been copied back to the client's thread, which frees them.
//!
//! It allocates each one, so freeing them on another thread fights it for its allocator's lock and
//! for its reference counts. That costs up to a third of the rate of a drain.

use crossbeam::queue::{ArrayQueue, SegQueue};

use super::raw::Batch;

/// A smaller batch is not worth the trip, and may be of large records.
const LEAST_MESSAGES: usize = 64;
/// More than the poll loop reads between two arrivals, while it keeps up with the client.
const MOST_BATCHES: usize = 4;

pub(crate) struct Returns {
    waiting: ArrayQueue<Batch>,
    /// What the client's thread may not free.
    thinned: SegQueue<Batch>,
}

impl Returns {
    pub(crate) fn new() -> Self {
        Self { waiting: ArrayQueue::new(MOST_BATCHES), thinned: SegQueue::new() }
    }

    /// For the poll loop. A batch that finds no room is freed at once, while it is in the cache.
    pub(crate) fn hand_back(&self, batch: Batch) {
        if batch.len() >= LEAST_MESSAGES {
            drop(self.waiting.push(batch));
        }
        while self.thinned.pop().is_some() {}
    }

    /// For a queue's `on_arrival`.
    pub(crate) fn collect(&self) {
        for mut batch in std::iter::from_fn(|| self.waiting.pop()).take(MOST_BATCHES) {
            batch.thin_out();
            self.thinned.push(batch);
        }
    }

    /// For the poll loop. Each message keeps its whole fetch alive, and nothing more may arrive.
    pub(crate) fn clear(&self) {
        while self.waiting.pop().or_else(|| self.thinned.pop()).is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use rdkafka::Offset;
    use rdkafka::consumer::Consumer as _;
    use rdkafka::mocking::MockCluster;
    use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

    use super::super::context::Context;
    use super::super::raw::Queue;
    use super::super::{Consumer, TopicPartition, offsets, properties};
    use super::*;
    use crate::settings::Settings;

    #[test]
    fn few_batches_wait_and_each_keeps_one_message_until_the_poll_loop_frees_it() {
        const RECORDS: usize = (MOST_BATCHES + 2) * LEAST_MESSAGES;
        openssl_sys::init();
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("t", 1, 1).unwrap();
        let settings = Settings::new(cluster.bootstrap_servers(), "group".into());
        let producer: BaseProducer = properties::producer(&settings).create().unwrap();
        (0..RECORDS).for_each(|_| producer.send(BaseRecord::<(), ()>::to("t")).unwrap());
        producer.flush(Duration::from_secs(60)).unwrap();
        let consumer: Arc<Consumer> =
            Context::connect(&settings, properties::onlooker(&settings), None)
                .map(Arc::new)
                .unwrap();
        let name = TopicPartition { topic: "t".into(), partition: 0 };
        let mut queue = Queue::split(&consumer, &name, Box::new(|| {})).unwrap();
        consumer.assign(&offsets::list_at([&name], Offset::Beginning)).unwrap();
        while queue.len() < RECORDS {
            std::thread::sleep(Duration::from_millis(10));
        }

        let (returns, others) = (Returns::new(), Arc::strong_count(&consumer));
        let alive = || Arc::strong_count(&consumer) - others;
        returns.hand_back(queue.read(LEAST_MESSAGES - 1));
        assert_eq!(alive(), 0);
        (0..=MOST_BATCHES).for_each(|_| returns.hand_back(queue.read(LEAST_MESSAGES)));
        returns.collect();
        assert_eq!(alive(), MOST_BATCHES);
        assert_eq!(returns.thinned.pop().unwrap().len(), 1);
        returns.clear();
        assert_eq!(alive(), 0);
    }
}
