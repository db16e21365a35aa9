//! Adds processes to a stateless server while its queue doesn't drain.

use std::sync::Weak;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::max_processes;
use crate::pool::queue::Shortage;
use crate::pool::table::room::Claimant;
use crate::pool::table::{Checkout, Table};
use crate::pool::{Dial, Pool, SessionRequest};
use crate::scope::SessionKey;

const REVIEW_INTERVAL: Duration = Duration::from_millis(5);
/// A queue that would drain within this time is not worth a process.
const PERIOD: Duration = Duration::from_millis(200);

/// How a group is keeping up with the calls that wait for it.
pub struct Demand {
    began: Instant,
    period_began: Instant,
    /// The calls that have been given a process in this period.
    served: usize,
    last_served: Instant,
    /// Whether the group needed a process, and got none.
    pub(super) is_stunted: bool,
    _reviews: AbortOnDropHandle<()>,
}

impl Demand {
    pub(super) fn count_served(&mut self) {
        self.served += 1;
        self.last_served = Instant::now();
    }
}

impl<D: Dial> Table<D> {
    /// Reviews a group for as long as calls wait for it.
    pub(super) fn watch_demand(&mut self, key: &SessionKey) {
        let Some(group) = self.groups.get_mut(key) else {
            return;
        };
        group.demand.get_or_insert_with(|| {
            let reviews = tokio::spawn(review_again_and_again(self.pool.clone(), key.clone()));
            Box::new(Demand {
                began: Instant::now(),
                period_began: Instant::now(),
                served: 0,
                is_stunted: false,
                last_served: Instant::now(),
                _reviews: AbortOnDropHandle::new(reviews),
            })
        });
    }

    /// Whether a queue for processes has moved within `time`, or is about to.
    pub fn has_moved(&self, shortage: &Shortage, time: Duration) -> bool {
        let Shortage::Processes(key) = shortage else {
            return false;
        };
        self.groups.get(&**key).is_some_and(|group| {
            let has_served = group
                .demand
                .iter()
                .any(|it| it.last_served.elapsed() < time);
            has_served || group.members.iter().any(|it| !it.is_open())
        })
    }

    fn review(&mut self, key: &SessionKey) -> Option<()> {
        let shortage = Shortage::Processes(key.clone().into());
        let Some(next) = self.queues.peek(&shortage, 0) else {
            self.groups.get_mut(key)?.demand = None;
            return None;
        };
        let server = &*next.session.server;
        for process in &self.groups.get(key)?.members {
            self.find_out_if_blocked(process, server.concurrency()?);
        }
        let missing = self.missing_processes(key, self.queues.len(&shortage), server)?;
        self.queues.recheck(shortage);
        if missing > 0 {
            let added = (0..missing)
                .take_while(|_| self.add_process(&next.session))
                .count();
            self.groups.get_mut(key)?.demand.as_mut()?.is_stunted = added == 0;
        }
        Some(())
    }

    fn add_process(&mut self, request: &SessionRequest<D>) -> bool {
        // A start that fails beside a running process has the cool-off of a warm one.
        request.server.check(None).is_ok()
            && matches!(
                self.open(request, &Claimant::Growth),
                Ok(Checkout::Granted(_))
            )
    }

    /// At the end of a period, one for each call that the next would leave waiting. The group at
    /// most doubles, since the new processes may serve more than one call each.
    fn missing_processes(&mut self, key: &SessionKey, waiting: usize, server: &D) -> Option<usize> {
        let group = self.groups.get_mut(key)?;
        let demand = group.demand.as_mut()?;
        let total = group.members.len();
        let open = group.members.iter().filter(|it| it.is_open()).count();
        // Until the first is open, nothing is known of how many calls one can take.
        if open > 0 && demand.period_began.elapsed() < PERIOD {
            return Some(0);
        }
        demand.period_began = Instant::now();
        let served = std::mem::take(&mut demand.served);
        // A burst that would be over before a new process has started needs none either.
        let horizon = server.start_time().saturating_sub(demand.began.elapsed());
        let periods = horizon.div_duration_f64(PERIOD).max(1.0);
        let served_by_all = (served * total).checked_div(open)?;
        let expected = (served_by_all as f64 * periods) as usize + (total - open);
        let limit = max_processes(server, &group.members);
        Some(
            waiting
                .saturating_sub(expected)
                .min(total)
                .min(limit.saturating_sub(total)),
        )
    }
}

/// It is ended by the drop of its group's [`Demand`].
async fn review_again_and_again<D: Dial>(pool: Weak<Pool<D>>, key: SessionKey) {
    loop {
        sleep(REVIEW_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.change(|table| table.review(&key));
    }
}
