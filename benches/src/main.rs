//! Measures a proxy's own CPU for each correct reply, beside nginx and `mcp-proxy`. Linux only.

mod chart;
mod client;
mod http;
mod server;
mod subject;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use client::{Client, Era, Work};
use subject::{Backend, Kind, Subject};

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(700);

struct Row {
    name: &'static str,
    backend: Backend,
    era: Era,
    work: Work,
    connections: usize,
}

const fn row(
    name: &'static str,
    backend: Backend,
    era: Era,
    work: Work,
    connections: usize,
) -> Row {
    Row {
        name,
        backend,
        era,
        work,
        connections,
    }
}

const ROWS: [Row; 7] = [
    row(
        "Small call, stdio server, 1 connection",
        Backend::Stdio,
        Era::Legacy,
        Work::Small,
        1,
    ),
    row(
        "Small call, stdio server, 16 connections",
        Backend::Stdio,
        Era::Legacy,
        Work::Small,
        16,
    ),
    row(
        "Small call, HTTP server, legacy, 16 connections",
        Backend::Http,
        Era::Legacy,
        Work::Small,
        16,
    ),
    row(
        "Small call, HTTP server, modern, 16 connections",
        Backend::Http,
        Era::Modern,
        Work::Small,
        16,
    ),
    row(
        "1 MiB text result",
        Backend::Stdio,
        Era::Legacy,
        Work::Text,
        1,
    ),
    row(
        "Result of 10,000 small objects",
        Backend::Stdio,
        Era::Legacy,
        Work::Objects,
        1,
    ),
    row(
        "tools/list of 1,000 tools",
        Backend::Stdio,
        Era::Legacy,
        Work::List,
        1,
    ),
];

#[derive(Clone, Copy)]
struct Sample {
    cpu_micros: f64,
    per_second: f64,
    p50: Duration,
    p99: Duration,
}

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--serve-stdio", tools] => {
            return server::serve_stdio(tools.parse().expect("a number of tools"));
        }
        ["--serve-http", port] => return server::serve_http(port.parse().expect("a port")),
        _ => {}
    }
    let is_chosen = |name: &str| args.is_empty() || args.iter().any(|word| name.contains(word));
    println!("| Work | Proxy | CPU for each reply | Replies a second | p50 | p99 | Memory after |");
    println!("|---|---|--:|--:|--:|--:|--:|");
    let costs: Vec<_> = ROWS
        .iter()
        .filter(|row| is_chosen(row.name))
        .map(|row| (row.name, compare(row)))
        .collect();
    if is_chosen("idle") {
        report_idle_memory();
    }
    if is_chosen("beside") {
        report_small_beside_large();
    }
    if is_chosen("search") {
        report_search();
    }
    if is_chosen("keyed") {
        report_keyed_calls();
    }
    if let Some(path) = std::env::var_os("BENCH_CHART") {
        std::fs::write(path, chart::draw(&costs)).expect("the chart can be written");
    }
}

/// The rounds are interleaved, so that a slow spell of the machine hits every proxy. Gives each one's median CPU.
fn compare(row: &Row) -> Vec<(Kind, f64)> {
    let tools = if row.work == Work::List { 1000 } else { 0 };
    let kinds = Kind::ALL
        .into_iter()
        .filter(|&kind| kind != Kind::Nginx || row.backend == Backend::Http);
    let subjects: Vec<Subject> = kinds
        .filter_map(|kind| Subject::start(kind, &[row.backend], tools))
        .collect();
    let rounds: Vec<Vec<_>> = (0..=ROUNDS)
        .map(|_| {
            subjects
                .iter()
                .map(|subject| measure(subject, row, ROUND))
                .collect()
        })
        .collect();
    let mut costs = Vec::new();
    for (at, subject) in subjects.iter().enumerate() {
        let (title, proxy) = (if at == 0 { row.name } else { "" }, subject.kind.name());
        // The first round only warms up.
        match rounds[1..]
            .iter()
            .map(|round| round[at].clone())
            .collect::<Result<Vec<_>, _>>()
        {
            Ok(mut samples) => {
                samples.sort_by(|one, other| one.cpu_micros.total_cmp(&other.cpu_micros));
                let (
                    Sample {
                        cpu_micros,
                        per_second,
                        p50,
                        p99,
                    },
                    memory,
                ) = (samples[ROUNDS / 2], subject.resident_mib());
                println!(
                    "| {title} | {proxy} | {cpu_micros:.1} µs | {per_second:.0} | {p50:.1?} | {p99:.1?} | {memory:.1} MiB |"
                );
                costs.push((subject.kind, cpu_micros));
            }
            Err(error) => println!("| {title} | {proxy} | no correct reply: {error} | | | | |"),
        }
    }
    costs
}

fn measure(subject: &Subject, row: &Row, duration: Duration) -> Result<Sample, String> {
    let clients: Vec<Client> = (0..row.connections)
        .map(|_| Client::connect_to(subject, row.era, row.work.profile()))
        .collect::<Result<_, _>>()?;
    let (cpu, began) = (subject.cpu(), Instant::now());
    let drive = |mut client: Client| {
        let mut latencies = Vec::new();
        while began.elapsed() < duration {
            latencies.push(client.exchange(row.work)?);
        }
        // The connection stays open until the CPU has been read.
        Ok::<_, String>((latencies, client))
    };
    let driven: Result<Vec<_>, _> = std::thread::scope(|scope| {
        let threads: Vec<_> = clients
            .into_iter()
            .map(|client| scope.spawn(|| drive(client)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a client does not panic"))
            .collect()
    });
    let (cpu, elapsed) = (subject.cpu() - cpu, began.elapsed());
    let mut latencies: Vec<Duration> = driven?
        .into_iter()
        .flat_map(|(latencies, _)| latencies)
        .collect();
    latencies.sort();
    let count = latencies.len();
    let (cpu_micros, per_second) = (
        cpu.as_secs_f64() * 1e6 / count as f64,
        count as f64 / elapsed.as_secs_f64(),
    );
    Ok(Sample {
        cpu_micros,
        per_second,
        p50: latencies[count / 2],
        p99: latencies[count * 99 / 100],
    })
}

/// Each call has a new key, and waits for the disk twice. The keys pile up from one row to the next.
fn report_keyed_calls() {
    let seconds = std::env::var("BENCH_KEYED_SECONDS")
        .map_or(30, |text| text.parse().expect("a number of seconds"));
    println!(
        "\n| Keyed calls | CPU for each reply | Replies a second | p50 | p99 | Memory after |\n|---|--:|--:|--:|--:|--:|"
    );
    let subject = Subject::start(Kind::Sidecar, &[Backend::Stdio], 0).expect("the proxy starts");
    for (name, connections, seconds) in [
        ("1 connection", 1, 2),
        ("64 connections", 64, seconds),
        ("64 connections, after that", 64, 10),
    ] {
        let row = row(name, Backend::Stdio, Era::Legacy, Work::Keyed, connections);
        let Sample {
            cpu_micros,
            per_second,
            p50,
            p99,
        } = measure(&subject, &row, Duration::from_secs(seconds)).expect("the replies are correct");
        let memory = subject.resident_mib();
        println!(
            "| {name}, for {seconds} s | {cpu_micros:.1} µs | {per_second:.0} | {p50:.1?} | {p99:.1?} | {memory:.1} MiB |"
        );
    }
}

/// Each word of the query is in every tool, which is the most work that a query can be.
fn report_search() {
    let subject =
        Subject::start(Kind::Sidecar, &[Backend::Stdio], 10_000).expect("the proxy starts");
    let row = row("", Backend::Stdio, Era::Legacy, Work::Search, 1);
    let [_indexing, Sample { p50, p99, .. }] =
        [(); 2].map(|()| measure(&subject, &row, ROUND).expect("the replies are correct"));
    println!(
        "\n| Search | p50 | p99 |\n|---|--:|--:|\n| By words, over 10,000 tools | {p50:.1?} | {p99:.1?} |"
    );
}

fn report_idle_memory() {
    println!("\n| Proxy | Resident memory, idle with two servers |\n|---|--:|");
    for kind in [Kind::Sidecar, Kind::Peer] {
        let Some(subject) = Subject::start(kind, &[Backend::Stdio, Backend::Http], 0) else {
            continue;
        };
        Client::connect(&subject, Era::Legacy)
            .and_then(|mut it| it.exchange(Work::Small))
            .expect("the proxy works");
        std::thread::sleep(Duration::from_secs(2));
        println!("| {} | {:.1} MiB |", kind.name(), subject.resident_mib());
    }
}

/// The large results come from a second server, so that the only thing shared is the proxy.
fn report_small_beside_large() {
    println!(
        "\n| Proxy | Small call, p99 alone | Beside a stream of 10 MiB results |\n|---|--:|--:|"
    );
    for kind in [Kind::Sidecar, Kind::Peer] {
        let Some(subject) = Subject::start(kind, &[Backend::Stdio, Backend::Stdio], 0) else {
            continue;
        };
        let p99 = || {
            // Paced, or most calls would fall into the gaps between the large ones.
            let mut client = Client::connect(&subject, Era::Legacy).expect("the proxy works");
            let paced = |_| {
                (
                    std::thread::sleep(Duration::from_millis(2)),
                    client.exchange(Work::Small),
                )
                    .1
            };
            let mut latencies = (0..1000)
                .map(paced)
                .collect::<Result<Vec<_>, _>>()
                .expect("the replies are correct");
            *latencies.select_nth_unstable(990).1
        };
        let (alone, is_done) = (p99(), AtomicBool::new(false));
        let beside = std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut client = Client::connect(&subject, Era::Legacy)
                    .expect("the proxy works")
                    .of_server(1);
                while !is_done.load(Ordering::Relaxed) {
                    client
                        .exchange(Work::Huge)
                        .expect("the large reply is correct");
                }
            });
            (p99(), is_done.store(true, Ordering::Relaxed)).0
        });
        println!("| {} | {alone:.1?} | {beside:.1?} |", kind.name());
    }
}
