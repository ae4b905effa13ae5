//! Exports a span of each call over OTLP/HTTP, as OpenTelemetry's environment variables say.

use opentelemetry::global;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use weirline::Builder;

use crate::exit::Exit;

/// Sends what is left when it is dropped.
pub(crate) struct Exporter(SdkTracerProvider);

impl Drop for Exporter {
    fn drop(&mut self) {
        // Spans are not worth a failed exit.
        let _ = self.0.shutdown();
    }
}

pub(crate) fn export(engine: Builder) -> Result<(Builder, Option<Exporter>), Exit> {
    let is_set = |name: &str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    if !is_set("OTEL_EXPORTER_OTLP_ENDPOINT") && !is_set("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") {
        return Ok((engine, None));
    }
    let exporter = SpanExporter::builder().with_http().build().map_err(Exit::usage)?;
    let mut resource = Resource::builder();
    if !is_set("OTEL_SERVICE_NAME") {
        resource = resource.with_service_name("weirline");
    }
    let provider = SdkTracerProvider::builder()
        .with_resource(resource.build())
        .with_batch_exporter(exporter)
        .build();
    global::set_text_map_propagator(TraceContextPropagator::new());
    global::set_tracer_provider(provider.clone());
    Ok((engine.traces(), Some(Exporter(provider))))
}
