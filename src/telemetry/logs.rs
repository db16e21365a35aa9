//! Structured logs on stderr.

use std::io;

use tracing_subscriber::filter::{EnvFilter, FilterExt, filter_fn};
use tracing_subscriber::prelude::*;

use super::sink::Sink;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Flushes the logs on drop.
pub struct Logs(Sink);

pub fn init(format: LogFormat, default_level: &str) -> Logs {
    let sink = Sink::new(io::stderr(), 4096, || {});
    let writer = sink.clone();
    let layer = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(move || Line(writer.clone()));
    let layer = match format {
        LogFormat::Text => layer.with_ansi(console::colors_enabled_stderr()).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    // The default stands unless it is overridden, so a value that is empty or meant for another program hides nothing.
    let wanted = EnvFilter::new(format!(
        "{default_level},{}",
        std::env::var("RUST_LOG").unwrap_or_default()
    ));
    // Libraries log URLs, headers and tokens, whatever the level that the operator asks for.
    let own = filter_fn(|event| event.target().starts_with(env!("CARGO_CRATE_NAME")));
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(layer.with_filter(wanted.and(own))),
    );
    Logs(sink)
}

impl Drop for Logs {
    fn drop(&mut self) {
        self.0.flush();
    }
}

/// Text from outside with its control characters spelt out, so it can't forge a log line or drive a terminal.
pub fn printable(text: &str) -> String {
    let spell = |letter: char| {
        if letter.is_control() {
            letter.escape_default().to_string()
        } else {
            letter.into()
        }
    };
    text.chars().map(spell).collect()
}

struct Line(Sink);

impl io::Write for Line {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.write(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
