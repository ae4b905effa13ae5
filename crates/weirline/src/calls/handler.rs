//! The forms of handler, behind one trait. A single record is a batch of one.

use std::sync::Arc;

use crate::engine::stage::{Refusals, Staged};
use crate::{Failure, Output, Record};

/// The records of one call.
pub(crate) type Records = smallvec::SmallVec<[Record; 1]>;

/// The outputs of one call. It is boxed to keep the workers of other forms small.
pub(crate) type Emitted = Option<Box<Vec<Staged>>>;

pub(crate) trait Handler: Send + Sync + 'static {
    const TAKES_BATCHES: bool;
    const BLOCKS: bool;

    /// Takes the records out of `batch`.
    fn call(
        &self,
        batch: &mut Records,
        emitted: &mut Emitted,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

pub(crate) struct Single<F>(pub(crate) F);
pub(crate) struct Batch<F>(pub(crate) F);
pub(crate) struct Emitting<F>(pub(crate) F, pub(crate) Arc<Refusals>);
pub(crate) struct BlockingSingle<F>(pub(crate) F);
pub(crate) struct BlockingBatch<F>(pub(crate) F);

#[inline]
fn only(batch: &mut Records) -> Record {
    batch.pop().expect("a call has a record")
}

impl<F, Fut> Handler for Single<F>
where
    F: Fn(Record) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    const TAKES_BATCHES: bool = false;
    const BLOCKS: bool = false;

    fn call(
        &self,
        batch: &mut Records,
        _: &mut Emitted,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        self.0(only(batch))
    }
}

impl<F, Fut> Handler for Batch<F>
where
    F: Fn(Vec<Record>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    const TAKES_BATCHES: bool = true;
    const BLOCKS: bool = false;

    fn call(
        &self,
        batch: &mut Records,
        _: &mut Emitted,
    ) -> impl Future<Output = Result<(), Failure>> + Send {
        self.0(std::mem::take(batch).into_vec())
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

    async fn call(&self, batch: &mut Records, emitted: &mut Emitted) -> Result<(), Failure> {
        let record = only(batch);
        for output in self.0(record.clone()).await? {
            self.1.check(&record, &output).map_err(Failure::reject)?;
            emitted.get_or_insert_default().push(Staged::new(&record, output));
        }
        Ok(())
    }
}

impl<F> Handler for BlockingSingle<F>
where
    F: Fn(Record) -> Result<(), Failure> + Send + Sync + 'static,
{
    const TAKES_BATCHES: bool = false;
    const BLOCKS: bool = true;

    async fn call(&self, batch: &mut Records, _: &mut Emitted) -> Result<(), Failure> {
        self.0(only(batch))
    }
}

impl<F> Handler for BlockingBatch<F>
where
    F: Fn(Vec<Record>) -> Result<(), Failure> + Send + Sync + 'static,
{
    const TAKES_BATCHES: bool = true;
    const BLOCKS: bool = true;

    async fn call(&self, batch: &mut Records, _: &mut Emitted) -> Result<(), Failure> {
        self.0(std::mem::take(batch).into_vec())
    }
}
