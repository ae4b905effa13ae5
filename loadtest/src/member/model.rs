//! A sink that only takes time.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline::{Failure, Record};

use crate::{duration, number_in};

#[derive(Clone, Copy, clap::Args, Deserialize, Serialize)]
pub(crate) struct Model {
    /// What a call takes
    #[arg(long = "sink-latency", value_name = "TIME", default_value = "10ms", value_parser = duration)]
    latency: Duration,
    /// What each record adds to it, such as 20us
    #[arg(long = "sink-record-cost", value_name = "TIME", default_value = "0", value_parser = duration)]
    record_cost: Duration,
    /// A call takes up to this much more or less
    #[arg(long = "sink-jitter", value_name = "TIME", default_value = "0", value_parser = duration)]
    jitter: Duration,
    /// How many calls it serves at once; others queue
    #[arg(long = "sink-capacity", value_name = "CALLS", value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) capacity: Option<u32>,
    /// The share of calls that fail and are tried again, such as 0.01
    #[arg(long = "sink-error-rate", value_name = "SHARE", default_value_t = 0.0, value_parser = number_in(0.0..=0.9))]
    error_rate: f64,
    /// The share of calls that it acknowledges and loses, to see the check fail
    #[arg(long = "sink-loss-rate", value_name = "SHARE", default_value_t = 0.0, value_parser = number_in(0.0..=1.0))]
    loss_rate: f64,
}

impl Model {
    pub(crate) fn call_time(&self, records: u32) -> Duration {
        self.latency + self.record_cost * records
    }

    /// The most records a second that it allows, if it takes any time.
    pub(crate) fn top_rate(&self, batch: u32, concurrency: u32) -> Option<f64> {
        let calls = self.capacity.map_or(concurrency, |capacity| capacity.min(concurrency));
        let rate = f64::from(batch) * f64::from(calls) / self.call_time(batch).as_secs_f64();
        rate.is_finite().then_some(rate)
    }

    /// Says whether it has kept the records.
    pub(super) async fn take(&self, records: &[Record], seed: u64) -> Result<bool, Failure> {
        let first = &records[0];
        let call = (first.offset() as u64) << 24
            ^ (first.partition() as u64) << 12
            ^ u64::from(first.attempt());
        let mut rng = fastrand::Rng::with_seed(seed.rotate_right(8) ^ call);
        let mean = self.call_time(records.len() as u32);
        let jitter = self.jitter.min(mean);
        let time = mean - jitter + jitter.mul_f64(2.0 * rng.f64());
        if !time.is_zero() {
            // tokio's timer would add a millisecond.
            futures_timer::Delay::new(time).await;
        }
        match rng.f64() < self.error_rate {
            true => Err(Failure::retry("a modelled error")),
            false => Ok(rng.f64() >= self.loss_rate),
        }
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { latency, record_cost, jitter, capacity, error_rate, loss_rate } = *self;
        let parts = [
            Some(format!("modelled: {latency:?} a call")),
            (!record_cost.is_zero()).then(|| format!("{record_cost:?} more a record")),
            (!jitter.is_zero()).then(|| format!("jitter {jitter:?}")),
            capacity.map(|calls| format!("{calls} calls at once")),
            (error_rate > 0.0).then(|| format!("error rate {error_rate}")),
            (loss_rate > 0.0).then(|| format!("loss rate {loss_rate}")),
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }
}
