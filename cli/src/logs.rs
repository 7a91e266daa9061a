//! The servers' log, on standard error.

use std::fmt;

use postern_os::clock::now;
use postern_os::text::time;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::output::Format;

struct JsonLines;

struct Fields(Map<String, Value>);

pub fn start(level: Level, format: Format) {
    let text = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false);
    let layer = if format == Format::Json {
        text.event_format(JsonLines).boxed()
    } else {
        text.boxed()
    };
    // Only Postern's own events are logged, since a library's events may contain a secret.
    tracing_subscriber::registry()
        .with(layer)
        .with(Targets::new().with_target("postern", level))
        .init();
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for JsonLines
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let head = [
            ("time", time(now())),
            ("level", event.metadata().level().as_str().to_lowercase()),
        ];
        let mut fields = Fields(
            head.into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        );
        event.record(&mut fields);
        writeln!(line, "{}", Value::Object(fields.0))
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
