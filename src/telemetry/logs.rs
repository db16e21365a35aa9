//! Structured logs on stderr.

use std::io;
use std::time::{Duration, Instant};

use tracing_subscriber::filter::{EnvFilter, FilterExt, filter_fn};
use tracing_subscriber::prelude::*;

use super::sink::Sink;

/// How many lines may wait to be written before new ones are dropped.
const QUEUE_CAPACITY: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// A guard that flushes the logs when it is dropped.
pub struct Logs(Sink);

/// Installs the global logger. `RUST_LOG` can override `default_level`.
pub fn init(format: LogFormat, default_level: &str) -> io::Result<Logs> {
    let sink = Sink::new(io::stderr(), QUEUE_CAPACITY, || {})?;
    let writer = sink.clone();
    let layer = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(move || SinkWriter(writer.clone()));
    let layer = match format {
        LogFormat::Text => layer.with_ansi(console::colors_enabled_stderr()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    // `RUST_LOG` is added to the default level instead of replacing it, so a value that is empty or
    // meant for another program hides nothing.
    let overrides = std::env::var("RUST_LOG").unwrap_or_default();
    let level_filter = EnvFilter::new(format!("{default_level},{overrides}"));
    // Libraries log URLs, headers and tokens, so their events are left out at every level.
    let this_crate_only = filter_fn(|event| event.target().starts_with(env!("CARGO_CRATE_NAME")));
    let subscriber =
        tracing_subscriber::registry().with(layer.with_filter(level_filter.and(this_crate_only)));
    let _ = tracing::subscriber::set_global_default(subscriber);
    Ok(Logs(sink))
}

impl Drop for Logs {
    fn drop(&mut self) {
        self.0.flush();
    }
}

/// Escapes the control characters in untrusted text, so that the text can't forge a log line or
/// control a terminal.
pub fn printable(text: &str) -> String {
    let escape = |character: char| {
        if character.is_control() {
            character.escape_default().to_string()
        } else {
            character.into()
        }
    };
    text.chars().map(escape).collect()
}

/// Keeps one source of lines from crowding everything else out of the log.
pub struct LogRate {
    limit: usize,
    second_began: Instant,
    lines: usize,
}

impl LogRate {
    pub fn per_second(limit: usize) -> Self {
        Self {
            limit,
            second_began: Instant::now(),
            lines: 0,
        }
    }

    /// Whether one more line may be logged. `on_excess` runs for the first in each second that may not.
    pub fn admit(&mut self, on_excess: impl FnOnce()) -> bool {
        if self.second_began.elapsed() >= Duration::from_secs(1) {
            *self = Self::per_second(self.limit);
        }
        self.lines += 1;
        if self.lines == self.limit + 1 {
            on_excess();
        }
        self.lines <= self.limit
    }
}

/// Adapts a `Sink` to `io::Write`. Each write is queued as one line.
struct SinkWriter(Sink);

impl io::Write for SinkWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.write(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
