//! The cost of work that the other proxies don't do: keyed calls and tool search.

use std::time::Duration;

use crate::client::Work;
use crate::load::{Load, ROUND};
use crate::statistics;
use crate::subject::{Backend, Subject};

/// Each call has a new key, and waits for the disk twice. The keys pile up from one row to the next.
pub fn report_keyed_calls() {
    let long_run = statistics::number_from_env("BENCH_KEYED_SECONDS", 30);
    println!(
        "\n| Keyed calls | CPU for each reply | Replies a second | p50 | p99 | Memory after |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    let subject = Subject::sidecar(&[Backend::Stdio], 0);
    for (name, connections, seconds) in [
        ("1 connection", 1, 2),
        ("64 connections", 64, long_run),
        ("64 connections, after that", 64, 10),
    ] {
        let sample = Load::legacy(Work::Keyed, connections)
            .measure(&subject, Duration::from_secs(seconds))
            .expect("the replies are correct");
        let memory = subject.resident_mib();
        println!("| {name}, for {seconds} s | {sample} | {memory:.1} MiB |");
    }
}

/// Each word of the query is in every tool, which is the most work that a query can be.
pub fn report_search() {
    let subject = Subject::sidecar(&[Backend::Stdio], 10_000);
    let search = || {
        Load::legacy(Work::Search, 1)
            .measure(&subject, ROUND)
            .expect("the replies are correct")
    };
    // The first round builds the index.
    search();
    let sample = search();
    println!("\n| Search | p50 | p99 |\n|---|--:|--:|");
    println!(
        "| By words, over 10,000 tools | {:.1?} | {:.1?} |",
        sample.p50, sample.p99
    );
}
