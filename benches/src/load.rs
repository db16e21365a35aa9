//! Keeps a proxy busy with one kind of work, and measures what that costs it.

use std::fmt;
use std::time::{Duration, Instant};

use crate::client::{Client, Era, Work};
use crate::statistics::Latencies;
use crate::subject::Subject;

pub const ROUND: Duration = Duration::from_millis(700);

#[derive(Clone, Copy)]
pub struct Load {
    pub era: Era,
    pub work: Work,
    pub connections: usize,
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub cpu_micros: f64,
    pub per_second: f64,
    pub p50: Duration,
    pub p99: Duration,
}

/// Writes four cells of a table.
impl fmt::Display for Sample {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{:.1} µs | {:.0} | {:.1?} | {:.1?}",
            self.cpu_micros, self.per_second, self.p50, self.p99
        )
    }
}

impl Load {
    pub const fn legacy(work: Work, connections: usize) -> Self {
        Self {
            era: Era::Legacy,
            work,
            connections,
        }
    }

    pub fn measure(self, subject: &Subject, duration: Duration) -> Result<Sample, String> {
        // The connections outlast the reading of the CPU, so that closing them doesn't count.
        let mut clients: Vec<Client> = (0..self.connections)
            .map(|_| Client::connect_to(subject, self.era, self.work.profile()))
            .collect::<Result<_, _>>()?;
        let cpu_before = subject.cpu();
        let began = Instant::now();
        let times = self.drive_all(&mut clients, began + duration)?;
        let cpu = subject.cpu() - cpu_before;
        let elapsed = began.elapsed();

        let latencies = Latencies::new(times);
        let replies = latencies.count() as f64;
        Ok(Sample {
            cpu_micros: cpu.as_secs_f64() * 1e6 / replies,
            per_second: replies / elapsed.as_secs_f64(),
            p50: latencies.percentile(50),
            p99: latencies.percentile(99),
        })
    }

    fn drive_all(self, clients: &mut [Client], end: Instant) -> Result<Vec<Duration>, String> {
        std::thread::scope(|scope| {
            let threads: Vec<_> = clients
                .iter_mut()
                .map(|client| scope.spawn(move || self.drive(client, end)))
                .collect();
            let mut times = Vec::new();
            for thread in threads {
                times.extend(thread.join().expect("a client does not panic")?);
            }
            Ok(times)
        })
    }

    fn drive(self, client: &mut Client, end: Instant) -> Result<Vec<Duration>, String> {
        let mut times = Vec::new();
        while Instant::now() < end {
            times.push(client.exchange(self.work)?);
        }
        Ok(times)
    }
}
