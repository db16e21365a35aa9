//! The proxy's own CPU for each correct reply, and its idle memory, against those of other proxies.

use std::time::Duration;

use crate::client::{Client, Era, Work};
use crate::load::{Load, ROUND, Sample};
use crate::subject::{Backend, Kind, Subject};
use crate::{chart, statistics};

struct Row {
    name: &'static str,
    backend: Backend,
    load: Load,
}

const ROWS: [Row; 7] = [
    Row {
        name: "Small call, stdio server, 1 connection",
        backend: Backend::Stdio,
        load: Load::legacy(Work::Small, 1),
    },
    Row {
        name: "Small call, stdio server, 16 connections",
        backend: Backend::Stdio,
        load: Load::legacy(Work::Small, 16),
    },
    Row {
        name: "Small call, HTTP server, legacy, 16 connections",
        backend: Backend::Http,
        load: Load::legacy(Work::Small, 16),
    },
    Row {
        name: "Small call, HTTP server, modern, 16 connections",
        backend: Backend::Http,
        load: Load {
            era: Era::Modern,
            work: Work::Small,
            connections: 16,
        },
    },
    Row {
        name: "1 MiB text result",
        backend: Backend::Stdio,
        load: Load::legacy(Work::Text, 1),
    },
    Row {
        name: "Result of 10,000 small objects",
        backend: Backend::Stdio,
        load: Load::legacy(Work::Objects, 1),
    },
    Row {
        name: "tools/list of 1,000 tools",
        backend: Backend::Stdio,
        load: Load::legacy(Work::List, 1),
    },
];

pub fn report_calls(is_chosen: impl Fn(&str) -> bool) {
    let rows: Vec<&Row> = ROWS.iter().filter(|row| is_chosen(row.name)).collect();
    if rows.is_empty() {
        return;
    }
    println!(
        "| Work | Proxy | CPU for each reply | Replies a second | p50 | p99 | Memory after | mcp-sidecar's CPU against it |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    let costs: Vec<_> = rows.iter().map(|row| (row.name, compare(row))).collect();
    if let Some(path) = std::env::var_os("BENCH_CHART") {
        std::fs::write(path, chart::draw(&costs)).expect("the chart can be written");
    }
}

/// Prints a line for each proxy, and returns each one's median CPU.
fn compare(row: &Row) -> Vec<(Kind, f64)> {
    let tools = if row.load.work == Work::List { 1000 } else { 0 };
    let subjects: Vec<Subject> = Kind::ALL
        .into_iter()
        .filter(|&kind| kind != Kind::Nginx || row.backend == Backend::Http)
        .filter_map(|kind| Subject::start(kind, &[row.backend], tools))
        .collect();
    let medians = median_samples(&subjects, row.load);

    let mut title = row.name;
    let mut own_cpu = None;
    let mut costs = Vec::new();
    for (subject, median) in subjects.iter().zip(medians) {
        let proxy = subject.kind.name();
        match median {
            Ok(sample) => {
                let memory = subject.resident_mib();
                let ratio = ratio(own_cpu, sample.cpu_micros);
                println!("| {title} | {proxy} | {sample} | {memory:.1} MiB | {ratio} |");
                costs.push((subject.kind, sample.cpu_micros));
                if subject.kind == Kind::Sidecar {
                    own_cpu = Some(sample.cpu_micros);
                }
            }
            Err(error) => println!("| {title} | {proxy} | no correct reply: {error} | | | | | |"),
        }
        title = "";
    }
    costs
}

/// The rounds are interleaved, so that a slow spell of the machine hits every proxy.
fn median_samples(subjects: &[Subject], load: Load) -> Vec<Result<Sample, String>> {
    let mut rounds_of_each = vec![Vec::new(); subjects.len()];
    for _ in 0..=statistics::rounds() {
        for (subject, rounds) in subjects.iter().zip(&mut rounds_of_each) {
            rounds.push(load.measure(subject, ROUND));
        }
    }
    rounds_of_each.into_iter().map(median_sample).collect()
}

fn median_sample(rounds: Vec<Result<Sample, String>>) -> Result<Sample, String> {
    // The first round only warms up.
    let mut samples: Vec<Sample> = rounds.into_iter().skip(1).collect::<Result<_, _>>()?;
    samples.sort_by(|one, other| one.cpu_micros.total_cmp(&other.cpu_micros));
    Ok(samples[samples.len() / 2])
}

/// Is empty on mcp-sidecar's own line, which comes first. A small ratio is easier to read as a fraction.
fn ratio(own: Option<f64>, other: f64) -> String {
    match own {
        None => String::new(),
        Some(own) if own < other => format!("{:.3} (1/{:.1})", own / other, other / own),
        Some(own) => format!("{:.2}", own / other),
    }
}

pub fn report_idle_memory() {
    println!("\n| Proxy | Resident memory, idle with two servers | mcp-sidecar's against it |");
    println!("|---|--:|--:|");
    let mut own_memory = None;
    for kind in [Kind::Sidecar, Kind::Peer] {
        let Some(subject) = Subject::start(kind, &[Backend::Stdio, Backend::Http], 0) else {
            continue;
        };
        Client::connect(&subject, Era::Legacy)
            .and_then(|mut client| client.exchange(Work::Small))
            .expect("the proxy works");
        std::thread::sleep(Duration::from_secs(2));
        let memory = subject.resident_mib();
        let ratio = ratio(own_memory, memory);
        println!("| {} | {memory:.1} MiB | {ratio} |", kind.name());
        if kind == Kind::Sidecar {
            own_memory = Some(memory);
        }
    }
}
