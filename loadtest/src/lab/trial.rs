//! One consumer group of real engines on a feed's topic.

use std::sync::Arc;

use parking_lot::Mutex;
use rdkafka::TopicPartitionList;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::topic_partition_list::TopicPartitionListElem;
use tempfile::TempDir;
use weirline::Resource;
use weirline_cli::Exit;
use weirline_recovery::{Audit, AuditOptions};

use super::cluster::TIMEOUT;
use super::scratch::Scratch;
use super::{Cluster, Feed, Lab, Settings, Tap};
use crate::Result;
use crate::clock::{self, Nanos, SECOND};
use crate::history::{History, Lanes};
use crate::member::{Job, Journal, Member, Order};

/// A group's commits, from outside it.
pub(crate) struct Commits {
    onlooker: BaseConsumer,
    partitions: TopicPartitionList,
}

impl Commits {
    pub(crate) fn of(cluster: &Cluster, group: &str, feed: &Feed) -> Result<Self> {
        let config = cluster.client(&[("group.id", group), ("enable.auto.commit", "false")]);
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_range(&feed.topic, 0, feed.sent.len() as i32 - 1);
        Ok(Self { onlooker: config.create().map_err(Exit::failed)?, partitions })
    }

    /// By partition.
    pub(crate) fn read(&self) -> Result<Vec<usize>> {
        let found = self.onlooker.committed_offsets(self.partitions.clone(), 6 * TIMEOUT);
        let mut commits = vec![0; self.partitions.count()];
        for it in found.map_err(Exit::failed)?.elements() {
            commits[it.partition() as usize] = it.offset().to_raw().unwrap_or(0).max(0) as usize;
        }
        Ok(commits)
    }

    /// The partitions' ends.
    pub(crate) fn ends(&self) -> Result<Vec<usize>> {
        let end = |it: &TopicPartitionListElem<'_>| {
            self.onlooker.fetch_watermarks(it.topic(), it.partition(), 6 * TIMEOUT)
        };
        self.partitions
            .elements()
            .iter()
            .map(|it| Ok(end(it).map_err(Exit::failed)?.1 as usize))
            .collect()
    }

    pub(crate) fn reach(&self, ends: &[usize]) -> Result<bool> {
        Ok(self.read()?.iter().zip(ends).all(|(commit, end)| commit >= end))
    }
}

// The members stop before their table is removed.
pub(crate) struct Trial {
    pub(crate) members: Vec<Member>,
    pub(crate) journal: Arc<Mutex<Journal>>,
    pub(crate) commits: Arc<Commits>,
    pub(crate) job: Job,
    dead_letters: Tap,
    _table: Option<Scratch>,
    _review_store: TempDir,
}

impl Trial {
    /// An SQL sink gets a table with these `columns`, or else one like its own.
    pub(crate) fn new(
        lab: &Lab,
        mut settings: Settings,
        feed: &Feed,
        columns: Option<&str>,
    ) -> Result<Self> {
        let (cluster, review_store) = (&lab.cluster, TempDir::with_prefix("weirline-load-")?);
        let group = cluster.new_group();
        let dead_letters = format!("{group}.dlq");
        settings.set(&["source", "topics"], vec![&*feed.topic]);
        settings.set(&["source", "group"], &*group);
        settings.set(&["source", "start"], "earliest");
        settings.set(&["dead_letter", "topic"], &*dead_letters);
        settings.remove(&["recovery"]);
        settings.set_text(
            &["recovery", "database"],
            &review_store.path().join("review.db").to_string_lossy(),
        );
        let table =
            if lab.model.is_none() { Scratch::make(&mut settings, &group, columns)? } else { None };

        cluster.create(&dead_letters, 1)?;
        let client = settings.parse()?.engine.client();
        // The embedded broker creates no topic for a client.
        let needs_more =
            cluster.is_embedded() && (client.holds_keys() || client.uses_retry_topics());
        for grant in client.grants() {
            match grant.resource {
                Resource::Topic(topic) if topic == feed.topic || topic == dead_letters => {}
                Resource::Topic(topic) if needs_more => {
                    cluster.create(&topic, lab.load.partitions)?
                }
                Resource::Topic(topic) => cluster.adopt(&topic),
                _ => {}
            }
        }
        Ok(Self {
            members: Vec::new(),
            journal: Arc::default(),
            commits: Commits::of(cluster, &group, feed)?.into(),
            job: Job { settings, model: lab.model, seed: lab.load.seed, is_drill: false },
            dead_letters: Tap::start(cluster, &dead_letters, 1)?,
            _table: table,
            _review_store: review_store,
        })
    }

    /// Starts the member with this number, in the place of one that has ended or as the next.
    pub(crate) fn start(&mut self, number: usize) -> Result {
        let job = Job { settings: self.job.settings.clone().for_member(number), ..self.job };
        let member = Member::start(&job, self.journal.clone())?;
        self.members.splice(number..self.members.len().min(number + 1), [member]);
        Ok(())
    }

    pub(crate) fn tell(&mut self, order: Order) {
        self.members.iter_mut().for_each(|member| member.tell(order));
    }

    /// Fails at once if a member does.
    pub(crate) fn wait_for(
        &mut self,
        patience: Nanos,
        mut holds: impl FnMut(&Self) -> Result<bool>,
    ) -> Result<bool> {
        clock::wait_for(patience, || {
            self.members.iter_mut().try_for_each(Member::check)?;
            holds(self)
        })
    }

    /// Waits until the partitions are shared out, and for as long as a killed member's session.
    pub(crate) fn wait_for_the_group(&mut self) -> Result {
        let partitions = self.commits.partitions.count();
        let is_shared_out = |trial: &Self| {
            let shares = trial.members.iter().map(|member| member.pulse().partitions);
            let most = partitions.div_ceil(trial.members.len());
            Ok(shares.clone().sum::<usize>() == partitions && shares.max() == Some(most))
        };
        let has_formed = self.wait_for(360 * SECOND, is_shared_out)?;
        has_formed.ok_or_else(|| Exit::failed("the group did not form in 6 minutes"))
    }

    /// Outcomes so far, with any repeats.
    pub(crate) fn settled(&self) -> u64 {
        self.journal.lock().applied + self.dead_letters.count() as u64
    }

    /// A load that mostly fails measures nothing.
    pub(crate) fn check_the_sink_takes_it(&self) -> Result {
        let (journal, rejected) = (self.journal.lock(), self.dead_letters.count() as u64);
        let hint =
            "Give --sample FILE with records that suit it, and --unique for its key's fields";
        match (self.dead_letters.first_error(), &journal.last_error) {
            (Some(why), _) if rejected > journal.applied => {
                Err(Exit::failed(format!("the sink rejects most records: {why}. {hint}")))
            }
            (_, Some(why)) if journal.applied == 0 => {
                Err(Exit::failed(format!("the sink takes no records: {why}")))
            }
            _ => Ok(()),
        }
    }

    /// Stops the members, and gives all that they did.
    pub(crate) fn finish(&mut self) -> Result<History> {
        self.tell(Order::Stop);
        self.members.iter_mut().try_for_each(Member::stop)?;
        let settings = &self.job.settings;
        let lanes = match settings.text(&["processing", "ordering"]).as_deref() {
            _ if settings.parse()?.engine.client().uses_retry_topics() => Lanes::None,
            Some("none") => Lanes::None,
            Some("partition") => Lanes::Partition,
            _ => Lanes::Key,
        };
        let calls = std::mem::take(&mut self.journal.lock().calls);
        Ok(History {
            calls,
            dead_letters: self.dead_letters.finish()?,
            commits: self.commits.read()?,
            lanes,
        })
    }

    /// Reconciles the topic with the table, if there is one. Rows are matched by `key` if they
    /// cannot be by their position or primary key.
    pub(crate) fn audit(&self, key: &[String], sum: Option<&str>) -> Result<Option<Audit>> {
        let config = self.job.settings.parse()?;
        let Some(books) = self.job.model.is_none().then(|| config.sink.books(&[], sum)).flatten()
        else {
            return Ok(None);
        };
        let books = books.or_else(|why| config.sink.books(key, sum).unwrap_or(Err(why)));
        let books = books.map_err(|why| Exit::failed(format!("cannot audit the table: {why}")))?;
        Ok(Some(config.recovery().audit(&books, AuditOptions::default(), |_| {})?))
    }
}
