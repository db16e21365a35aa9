//! The calls with no idempotency key that nobody is waiting for, kept for their callers' return.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::call::{SharedCall, Sharing};
use crate::caller::{Owner, UserData, Users};
use crate::fairness::FairCache;
use crate::relay::fingerprint::Fingerprint;
use crate::relay::idempotency::ImpliedKey;
use crate::store::CallKey;

/// Their results count against their users' memory.
const MAX_CALLS: usize = 4096;

/// How long the result of a detached call waits.
pub const RESULT_TTL: Duration = Duration::from_secs(600);
/// For how long the same call is taken for a retry of one that was abandoned.
const RETRY_WINDOW: Duration = Duration::from_secs(120);

/// Each key stands for a caller, a tool and its arguments. Equal calls are kept oldest first.
pub struct LeftCalls(Mutex<FairCache<CallKey, VecDeque<Claim>>>);

/// The right to one call's result. Either one request has it, or it is left here. When it is
/// dropped, nobody can want the call any more.
pub struct Claim {
    pub call: Arc<SharedCall>,
    pub key: ImpliedKey,
    /// Whether the store has a note of it.
    pub is_marked: bool,
    /// The other header values with which its user has last been told of it.
    pub warned: Option<Fingerprint>,
    /// Whether its caller has been told that the result is an old one.
    pub is_announced: bool,
    /// A client that has its server requests already, and the number of the last.
    pub asked: Option<(u128, u64)>,
    left_at: Instant,
    _wanted: DropGuard,
}

impl Claim {
    /// The token is cancelled when the claim is dropped.
    pub fn new(call: Arc<SharedCall>, key: ImpliedKey) -> (Self, CancellationToken) {
        let unwanted = CancellationToken::new();
        let claim = Self {
            call,
            key,
            is_marked: false,
            warned: None,
            is_announced: false,
            asked: None,
            left_at: Instant::now(),
            _wanted: unwanted.clone().drop_guard(),
        };
        (claim, unwanted)
    }

    /// A call that is still running is always better joined than run again.
    fn is_live(&self) -> bool {
        let call = &self.call;
        match call.ended_at() {
            _ if self.left_at.elapsed() < RETRY_WINDOW => true,
            _ if call.cancelled.is_cancelled() => false,
            Some(end) => call.sharing == Sharing::Detachable && end.elapsed() < RESULT_TTL,
            None => true,
        }
    }
}

impl Default for LeftCalls {
    fn default() -> Self {
        Self(Mutex::new(FairCache::new(MAX_CALLS)))
    }
}

impl LeftCalls {
    pub fn has_any_of(&self, owner: &Owner) -> bool {
        self.0.lock().values_of(owner).next().is_some()
    }

    pub fn leave(&self, mut claim: Claim) {
        claim.left_at = Instant::now();
        let (owner, key) = (claim.key.owner.clone(), claim.key.id);
        self.edit(&owner, key, |claims| {
            claims.push_back(claim);
            // The cache would drop them all at once.
            if claims.len() > MAX_CALLS / 2 {
                claims.pop_front();
            }
        });
    }

    /// Takes the oldest claim with this key that `fits`.
    pub fn take(
        &self,
        owner: &Owner,
        key: CallKey,
        fits: impl Fn(&Claim) -> bool,
    ) -> Option<Claim> {
        self.edit(owner, key, |claims| {
            claims.remove(claims.iter().position(fits)?)
        })
    }

    /// Changes the live claims that have one key.
    fn edit<T>(
        &self,
        owner: &Owner,
        key: CallKey,
        change: impl FnOnce(&mut VecDeque<Claim>) -> T,
    ) -> T {
        let mut cache = self.0.lock();
        let mut claims = cache.remove(owner, &key).unwrap_or_default();
        while claims.pop_front_if(|it| !it.is_live()).is_some() {}
        let output = change(&mut claims);
        let count = claims.len();
        if count > 0 {
            cache.insert(owner, key, claims, count);
        }
        output
    }

    /// Drops the calls that only this client could have come back for.
    pub fn lose_client(&self, client: u128) {
        let is_its_own = |claim: &Claim| {
            let caller = &claim.call.caller;
            caller.client == Some(client) && !caller.is_named()
        };
        self.0
            .lock()
            .retain(|_, claims| !claims.iter().any(is_its_own));
    }
}

impl UserData for LeftCalls {
    fn forget(&self, users: &Users) {
        self.0.lock().forget(users);
    }

    fn sweep(&self) {
        self.0
            .lock()
            .retain(|_, claims| claims.iter().any(Claim::is_live));
    }
}
