//! The forms of handler, behind one trait. A single record is a batch of one.

use std::future::ready;
use std::mem::take;
use std::sync::Arc;

use futures_util::TryFutureExt;
use smallvec::SmallVec;

use crate::engine::stage::{Refusals, Staged};
use crate::{Failure, Output, Record};

/// It is boxed so that an answer fits in registers.
pub(crate) type Outputs = Box<SmallVec<Staged, 1>>;

pub(crate) type Answer = Result<Option<Outputs>, Failure>;

pub(crate) trait Handler: Send + Sync + 'static {
    const TAKES_BATCHES: bool;
    const BLOCKS: bool;

    /// Takes the records out of `batch`.
    fn call(&self, batch: &mut Vec<Record>) -> impl Future<Output = Answer> + Send + use<Self>;
}

pub(crate) struct Single<F>(pub(crate) F);
pub(crate) struct Batch<F>(pub(crate) F);
pub(crate) struct Emitting<F>(pub(crate) F, pub(crate) Arc<Refusals>);
pub(crate) struct BlockingSingle<F>(pub(crate) F);
pub(crate) struct BlockingBatch<F>(pub(crate) F);

#[inline]
fn only(batch: &mut Vec<Record>) -> Record {
    batch.pop().expect("a call has a record")
}

#[inline]
fn no_outputs((): ()) -> Option<Outputs> {
    None
}

impl<F, Fut> Handler for Single<F>
where
    F: Fn(Record) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    const TAKES_BATCHES: bool = false;
    const BLOCKS: bool = false;

    #[inline]
    fn call(&self, batch: &mut Vec<Record>) -> impl Future<Output = Answer> + Send + use<F, Fut> {
        self.0(only(batch)).map_ok(no_outputs)
    }
}

impl<F, Fut> Handler for Batch<F>
where
    F: Fn(Vec<Record>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    const TAKES_BATCHES: bool = true;
    const BLOCKS: bool = false;

    #[inline]
    fn call(&self, batch: &mut Vec<Record>) -> impl Future<Output = Answer> + Send + use<F, Fut> {
        self.0(take(batch)).map_ok(no_outputs)
    }
}

impl<F, Fut, I> Handler for Emitting<F>
where
    F: Fn(Record) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<I, Failure>> + Send,
    I: IntoIterator<Item = Output>,
{
    const TAKES_BATCHES: bool = false;
    const BLOCKS: bool = false;

    #[inline]
    fn call(
        &self,
        batch: &mut Vec<Record>,
    ) -> impl Future<Output = Answer> + Send + use<F, Fut, I> {
        let (record, refusals) = (only(batch), self.1.clone());
        self.0(record.clone()).and_then(move |outputs| {
            let stage = |output| {
                refusals.check(&record, &output).map_err(Failure::reject)?;
                Ok(Staged::new(&record, output))
            };
            ready(outputs.into_iter().map(stage).collect::<Result<_, _>>().map(Box::new).map(Some))
        })
    }
}

impl<F> Handler for BlockingSingle<F>
where
    F: Fn(Record) -> Result<(), Failure> + Send + Sync + 'static,
{
    const TAKES_BATCHES: bool = false;
    const BLOCKS: bool = true;

    fn call(&self, batch: &mut Vec<Record>) -> impl Future<Output = Answer> + Send + use<F> {
        ready(self.0(only(batch)).map(no_outputs))
    }
}

impl<F> Handler for BlockingBatch<F>
where
    F: Fn(Vec<Record>) -> Result<(), Failure> + Send + Sync + 'static,
{
    const TAKES_BATCHES: bool = true;
    const BLOCKS: bool = true;

    fn call(&self, batch: &mut Vec<Record>) -> impl Future<Output = Answer> + Send + use<F> {
        ready(self.0(take(batch)).map(no_outputs))
    }
}
