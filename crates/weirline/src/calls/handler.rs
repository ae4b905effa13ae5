//! The four forms of handler, behind one trait. A single record is a batch of one.

use crate::{Failure, Record};

/// The records of one call.
pub(crate) type Records = smallvec::SmallVec<[Record; 1]>;

pub(crate) trait Handler: Send + Sync + 'static {
    const TAKES_BATCHES: bool;
    const BLOCKS: bool;

    /// Takes the records out of `batch`.
    fn call(&self, batch: &mut Records) -> impl Future<Output = Result<(), Failure>> + Send;
}

pub(crate) struct Single<F>(pub(crate) F);
pub(crate) struct Batch<F>(pub(crate) F);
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

    fn call(&self, batch: &mut Records) -> impl Future<Output = Result<(), Failure>> + Send {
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

    fn call(&self, batch: &mut Records) -> impl Future<Output = Result<(), Failure>> + Send {
        self.0(std::mem::take(batch).into_vec())
    }
}

impl<F> Handler for BlockingSingle<F>
where
    F: Fn(Record) -> Result<(), Failure> + Send + Sync + 'static,
{
    const TAKES_BATCHES: bool = false;
    const BLOCKS: bool = true;

    async fn call(&self, batch: &mut Records) -> Result<(), Failure> {
        self.0(only(batch))
    }
}

impl<F> Handler for BlockingBatch<F>
where
    F: Fn(Vec<Record>) -> Result<(), Failure> + Send + Sync + 'static,
{
    const TAKES_BATCHES: bool = true;
    const BLOCKS: bool = true;

    async fn call(&self, batch: &mut Records) -> Result<(), Failure> {
        self.0(std::mem::take(batch).into_vec())
    }
}
