//! An OpenTelemetry span around each call.

use futures_util::TryFutureExt;
use opentelemetry::context::FutureExt;
use opentelemetry::global::{self, BoxedTracer};
use opentelemetry::propagation::Extractor;
use opentelemetry::trace::{Link, SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue};

use super::handler::{Answer, Handler};
use crate::Record;

/// The most that an exporter keeps by default.
const MOST_LINKS: usize = 128;

pub(crate) struct Traced<H> {
    handler: H,
    tracer: BoxedTracer,
    group: String,
}

struct Headers<'a>(&'a Record);

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.0.header(name)?).ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.headers().filter_map(|header| str::from_utf8(header.name).ok()).collect()
    }
}

fn sender_of(record: &Record) -> Context {
    global::get_text_map_propagator(|reader| {
        reader.extract_with_context(&Context::new(), &Headers(record))
    })
}

impl<H> Traced<H> {
    pub(crate) fn new(handler: H, group: &str) -> Self {
        Self { handler, tracer: global::tracer("weirline"), group: group.into() }
    }

    fn start(&self, batch: &[Record]) -> Context {
        let first = &batch[0];
        let (parent, linked) =
            if batch.len() == 1 { (sender_of(first), &[][..]) } else { (Context::new(), batch) };
        let senders = linked.iter().map(|record| sender_of(record).span().span_context().clone());
        let links =
            senders.filter(|sender| sender.is_valid()).take(MOST_LINKS).map(Link::with_context);
        let span = self.tracer.span_builder(format!("process {}", first.topic()));
        let span =
            span.with_kind(SpanKind::Consumer).with_links(links.collect()).with_attributes([
                KeyValue::new("messaging.system", "kafka"),
                KeyValue::new("messaging.operation.type", "process"),
                KeyValue::new("messaging.consumer.group.name", self.group.clone()),
                KeyValue::new("messaging.destination.name", first.topic().to_owned()),
                KeyValue::new("messaging.destination.partition.id", first.partition().to_string()),
                KeyValue::new("messaging.kafka.offset", first.offset()),
                KeyValue::new("messaging.batch.message_count", batch.len() as i64),
                KeyValue::new("weirline.attempt", i64::from(first.attempt())),
            ]);
        parent.with_span(span.start_with_context(&self.tracer, &parent))
    }
}

impl<H: Handler> Handler for Traced<H> {
    const TAKES_BATCHES: bool = H::TAKES_BATCHES;
    const BLOCKS: bool = H::BLOCKS;

    fn call(&self, batch: &mut Vec<Record>) -> impl Future<Output = Answer> + Send + use<H> {
        let context = self.start(batch);
        let _entered = context.clone().attach();
        // A failure's own words may quote a payload.
        self.handler.call(batch).with_context(context.clone()).inspect_err(move |failure| {
            context.span().set_status(Status::error(format!("{:?}", failure.kind())))
        })
    }
}
