//! How much a busy neighbour slows a small call.
//!
//! The small calls go to server 0 and the neighbour's to others, so that they share only the proxy and the cores.
//! As a control, the same calls are also timed through a second proxy, which shares only the cores.

use std::thread;
use std::time::{Duration, Instant};

use crate::client::{Client, Era, Work};
use crate::server;
use crate::statistics::{self, Latencies, median};
use crate::subject::{Backend, Kind, Subject};

/// How long the small calls are timed in each part of a round.
const WINDOW: Duration = Duration::from_millis(1200);
/// Without a pause between the small calls, most would fall into the gaps in the neighbour's work.
const PACE: Duration = Duration::from_millis(2);
/// Lets what the neighbour has left behind, such as processes that are ending, finish before the next round.
const REST: Duration = Duration::from_millis(200);

const BURST_THREADS: usize = 300;
const LISTED_SERVERS: usize = 20;
const LISTED_TOOLS: usize = 10_000;
const STREAMS: usize = 5_000;

#[derive(Clone, Copy)]
enum Neighbour {
    LargeResults,
    Burst(Backend),
    ListChanges,
}

const ROWS: [(&str, Neighbour); 4] = [
    ("beside 10 MiB results", Neighbour::LargeResults),
    (
        "beside a burst of 300 new threads, stdio server",
        Neighbour::Burst(Backend::Stdio),
    ),
    (
        "beside a burst of 300 new threads, HTTP server",
        Neighbour::Burst(Backend::Http),
    ),
    (
        "beside list changes, with 10,000 tools and 5,000 streams",
        Neighbour::ListChanges,
    ),
];

pub fn report(is_chosen: impl Fn(&str) -> bool) {
    let rows: Vec<_> = ROWS.iter().filter(|(name, _)| is_chosen(name)).collect();
    if rows.is_empty() {
        return;
    }
    println!(
        "\n| A small call | Proxy | p99 alone | p99 beside | Ratio | p99 through a second proxy | Slowest beside | Calls beside | The neighbour's turn takes |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|--:|");
    for &(name, neighbour) in rows {
        match neighbour {
            Neighbour::LargeResults => beside_large_results(name),
            Neighbour::Burst(backend) => beside_bursts(name, backend),
            Neighbour::ListChanges => beside_list_changes(name),
        }
    }
}

fn beside_large_results(name: &str) {
    for kind in [Kind::Sidecar, Kind::Peer] {
        let Some(subject) = Subject::start(kind, &[Backend::Stdio; 2], 0) else {
            continue;
        };
        let mut client = connect(&subject, Era::Legacy).of_server(1);
        compare(name, &subject, || {
            client
                .exchange(Work::Huge)
                .expect("the large reply is correct");
        });
    }
}

/// A burst is more than the default pool holds, so each new session also closes an old one.
fn beside_bursts(name: &str, backend: Backend) {
    let subject = Subject::sidecar(&[Backend::Stdio, backend], 0);
    let mut clients: Vec<Client> = (0..BURST_THREADS)
        .map(|_| connect(&subject, Era::Legacy).of_server(1))
        .collect();
    let mut threads = 0;
    compare(name, &subject, || {
        // One thread sends every call before it reads a reply, since 300 threads would crowd the cores themselves.
        let mut calls = Vec::new();
        for client in &mut clients {
            threads += 1;
            client.act_as("neighbour", &format!("t{threads}"));
            calls.push(client.send(Work::Small).expect("the proxy works"));
        }
        for (client, call) in clients.iter_mut().zip(calls) {
            client.receive(call).expect("the first reply is correct");
        }
    });
}

/// The servers change in turn, since the proxy would slow down one that changed all the time.
fn beside_list_changes(name: &str) {
    let extra_tools = LISTED_TOOLS / LISTED_SERVERS - server::TOOLS.len();
    let subject = Subject::sidecar(&[Backend::Stdio; LISTED_SERVERS], extra_tools);
    let listed = connect(&subject, Era::Legacy).count_tools();
    assert_eq!(listed, Ok(LISTED_TOOLS));

    let eras = [Era::Legacy, Era::Modern].into_iter().cycle();
    let mut streams: Vec<_> = eras
        .take(STREAMS)
        .map(|era| connect(&subject, era).listen().expect("the stream opens"))
        .collect();
    let mut changers: Vec<Client> = (1..LISTED_SERVERS)
        .map(|server| connect(&subject, Era::Legacy).of_server(server))
        .collect();
    compare(name, &subject, || {
        changers.rotate_left(1);
        changers[0]
            .exchange(Work::ChangeList)
            .expect("the server changes its list");
        for stream in &mut streams {
            stream.await_list_change().expect("each stream is told");
        }
    });
}

fn connect(subject: &Subject, era: Era) -> Client {
    Client::connect(subject, era).expect("the proxy works")
}

struct Round {
    alone: Latencies,
    beside: Latencies,
    control: Latencies,
    mean_turn: Duration,
}

/// Prints the medians of the rounds. `take_turn` does the neighbour's work once, and returns when that has ended.
fn compare(name: &str, subject: &Subject, mut take_turn: impl FnMut() + Send) {
    let mut client = connect(subject, Era::Legacy);
    let second = Subject::start(subject.kind, &[Backend::Stdio], 0).expect("it has started before");
    let mut control = connect(&second, Era::Legacy);
    // The first calls start the servers, so they are not timed.
    client.exchange(Work::Small).expect("the proxy works");
    control.exchange(Work::Small).expect("the proxy works");
    take_turn();
    let rounds: Vec<Round> = (0..statistics::rounds())
        .map(|_| measure_round(&mut client, &mut control, &mut take_turn))
        .collect();

    let proxy = subject.kind.name();
    let alone = median(rounds.iter().map(|round| round.alone.percentile(99)));
    let beside = median(rounds.iter().map(|round| round.beside.percentile(99)));
    let ratio = beside.div_duration_f64(alone);
    let control = median(rounds.iter().map(|round| round.control.percentile(99)));
    // A long stall delays only the one call that is in flight, so a p99 can hide it.
    let slowest = median(rounds.iter().map(|round| round.beside.slowest()));
    let calls: usize = rounds.iter().map(|round| round.beside.count()).sum();
    let turn = median(rounds.iter().map(|round| round.mean_turn));
    println!(
        "| {name} | {proxy} | {alone:.1?} | {beside:.1?} | {ratio:.1} | {control:.1?} | {slowest:.1?} | {calls} | {turn:.1?} |"
    );
}

fn measure_round(
    client: &mut Client,
    control: &mut Client,
    take_turn: &mut (impl FnMut() + Send),
) -> Round {
    thread::sleep(REST);
    let began = Instant::now();
    let alone = time_small_calls(client, || began.elapsed() >= WINDOW);
    let (beside, mean_turn) = time_beside_neighbour(client, take_turn);
    let (control, _) = time_beside_neighbour(control, take_turn);
    Round {
        alone,
        beside,
        control,
        mean_turn,
    }
}

/// Also returns the mean length of the neighbour's turns.
fn time_beside_neighbour(
    client: &mut Client,
    take_turn: &mut (impl FnMut() + Send),
) -> (Latencies, Duration) {
    thread::scope(|scope| {
        let neighbour = scope.spawn(|| fill_window(take_turn));
        let latencies = time_small_calls(client, || neighbour.is_finished());
        (
            latencies,
            neighbour.join().expect("the neighbour is served"),
        )
    })
}

/// One turn is too short for a p99, so turns follow each other with no pause. Returns their mean length.
fn fill_window(take_turn: &mut impl FnMut()) -> Duration {
    let began = Instant::now();
    let mut turns = 0;
    while began.elapsed() < WINDOW {
        take_turn();
        turns += 1;
    }
    began.elapsed() / turns
}

fn time_small_calls(client: &mut Client, is_over: impl Fn() -> bool) -> Latencies {
    let mut times = Vec::new();
    loop {
        thread::sleep(PACE);
        times.push(client.exchange(Work::Small).expect("the reply is correct"));
        if is_over() {
            return Latencies::new(times);
        }
    }
}
