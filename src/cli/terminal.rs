//! Output for people. Colour and progress appear only on a terminal, and a closed pipe is no error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use console::{Alignment, Term};

use crate::telemetry::logs::printable;

pub fn say(text: impl Display) {
    let _ = writeln!(io::stdout(), "{text}");
}

pub fn tell(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// A server's text with its lines kept, but nothing in it that could drive the terminal.
pub fn harmless(text: &str) -> String {
    text.lines()
        .map(|line| printable(&line.replace('\t', "    ")))
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// A line on stderr that the next one replaces. An empty text clears it.
pub fn show_progress(text: &str) {
    let terminal = Term::stderr();
    if terminal.is_term() {
        let width = usize::from(terminal.size().1).saturating_sub(1);
        let _ = terminal.clear_line().and_then(|()| {
            terminal.write_str(&console::truncate_str(&printable(text), width, "…"))
        });
    }
}

/// `None` at the end of input.
pub async fn prompt(question: &str) -> Option<String> {
    let _ = write!(io::stderr(), "{question} ");
    let line = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await;
    Some(line.ok()??.ok()?.trim().to_owned())
}

pub async fn confirm(question: &str) -> bool {
    prompt(&format!("{question} [y/N]"))
        .await
        .is_some_and(|answer| matches!(&*answer.to_lowercase(), "y" | "yes"))
}

/// Lines up columns, under a bold first row.
pub fn table<const N: usize>(header: [&str; N], rows: &[[String; N]]) -> String {
    let header = header.map(|title| console::style(title).bold().to_string());
    let rows = || [&header].into_iter().chain(rows);
    let widths: [usize; N] = std::array::from_fn(|at| {
        rows()
            .map(|row| console::measure_text_width(&row[at]))
            .max()
            .unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| console::pad_str(cell, width, Alignment::Left, None));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows().map(line).collect::<Vec<_>>().join("\n")
}
