//! The calls that wait for an operator's decision, and the consent that a call carries from one of
//! its rounds to the next.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::fingerprint::Fingerprint;
use crate::caller::{Owner, UserData, Users};
use crate::fairness::{FairCache, Permit, Quota};
use crate::telemetry::id::CallId;
use crate::telemetry::record::{CallRecord, Consent};
use crate::wire::Json;

const MAX_WAITING: usize = 1024;
const MAX_NEXT_ROUNDS: usize = 4096;
const NEXT_ROUND_TTL: Duration = Duration::from_secs(600);

pub enum Decision {
    Yes(Consent),
    /// With the reason, if one was given.
    No(Option<String>),
}

/// What a person is asked to agree to.
pub struct ConfirmationRequest {
    pub record: Arc<CallRecord>,
    pub server: String,
    /// The tool's listed name.
    pub tool: String,
    /// They share the request's buffer, which counts against its user.
    pub arguments: Json,
    pub expires: Instant,
}

impl ConfirmationRequest {
    /// About the first `limit` bytes of the arguments, fit to be shown, and whether more follow.
    ///
    /// Characters that could hide or reorder what a person reads are escaped. The whole stays JSON
    /// of the same value.
    pub fn shown_arguments(&self, limit: usize) -> (String, bool) {
        let mut shown = String::new();
        for letter in self.arguments.text().chars() {
            if shown.len() >= limit {
                return (shown, true);
            }
            if is_invisible(letter) {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    let _ = write!(shown, "\\u{unit:04x}");
                }
            } else {
                shown.push(letter);
            }
        }
        (shown, false)
    }
}

/// Control and format characters, variation selectors, and the letters that are drawn as blanks.
fn is_invisible(letter: char) -> bool {
    matches!(letter,
        '\u{7f}'..='\u{9f}' | '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{180e}'
        | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{2800}'
        | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{ffa0}' | '\u{e0000}'..='\u{e01ef}')
}

pub struct Confirmations {
    has_operator: AtomicBool,
    quota: Quota,
    waiting: Mutex<HashMap<CallId, Waiting>>,
    next_rounds: Mutex<FairCache<Fingerprint, (Consent, Instant)>>,
}

struct Waiting {
    question: Arc<ConfirmationRequest>,
    decision: oneshot::Sender<Decision>,
    _permit: Permit,
}

#[derive(Debug, thiserror::Error)]
pub enum NotAsked {
    #[error("no operator can be asked, as the admin API is off")]
    NoOperator,
    #[error("too many calls are waiting for an operator")]
    Full,
    #[error(
        "the client returned the form unanswered; one that runs with no person needs `confirmBy: operator`"
    )]
    Unanswered,
}

/// A question that operators can see. Dropping this withdraws it.
pub struct Asked<'a> {
    confirmations: &'a Confirmations,
    id: CallId,
    pub decision: oneshot::Receiver<Decision>,
}

impl Drop for Asked<'_> {
    fn drop(&mut self) {
        self.confirmations.waiting.lock().remove(&self.id);
    }
}

impl Default for Confirmations {
    fn default() -> Self {
        Self {
            has_operator: AtomicBool::new(false),
            quota: Quota::default(),
            waiting: Mutex::default(),
            next_rounds: Mutex::new(FairCache::new(MAX_NEXT_ROUNDS)),
        }
    }
}

impl Confirmations {
    /// Until this is called, no call waits for an operator, since none could answer.
    pub fn open_to_operators(&self) {
        self.has_operator.store(true, Relaxed);
    }

    pub(super) fn ask_operator(
        &self,
        question: ConfirmationRequest,
    ) -> Result<Asked<'_>, NotAsked> {
        if !self.has_operator.load(Relaxed) {
            return Err(NotAsked::NoOperator);
        }
        let id = question.record.id;
        let permit = self
            .quota
            .try_acquire(question.record.owner.clone(), MAX_WAITING);
        let (sender, decision) = oneshot::channel();
        let waiting = Waiting {
            question: Arc::new(question),
            decision: sender,
            _permit: permit.ok_or(NotAsked::Full)?,
        };
        self.waiting.lock().insert(id, waiting);
        Ok(Asked {
            confirmations: self,
            id,
            decision,
        })
    }

    /// The oldest comes first.
    pub fn waiting(&self) -> Vec<Arc<ConfirmationRequest>> {
        let waiting = self.waiting.lock();
        let mut questions: Vec<_> = waiting.values().map(|call| call.question.clone()).collect();
        questions.sort_by_key(|question| question.record.began);
        questions
    }

    /// Returns whether the call was still waiting.
    pub fn decide(&self, id: CallId, decision: Decision) -> bool {
        let waiting = self.waiting.lock().remove(&id);
        waiting.is_some_and(|waiting| waiting.decision.send(decision).is_ok())
    }

    pub(super) fn allow_next_round(&self, owner: &Owner, round: Fingerprint, consent: Consent) {
        let expires = Instant::now() + NEXT_ROUND_TTL;
        self.next_rounds
            .lock()
            .insert(owner, round, (consent, expires), 1);
    }

    /// Each consent is given out once.
    pub(super) fn take_next_round(&self, owner: &Owner, round: &Fingerprint) -> Option<Consent> {
        let mut next_rounds = self.next_rounds.lock();
        let (consent, expires) = next_rounds.get(owner, round)?.clone();
        next_rounds.remove(owner, round);
        (Instant::now() < expires).then_some(consent)
    }
}

impl UserData for Confirmations {
    /// Denies a user's waiting calls, and takes back the consent that her others carry.
    fn forget(&self, users: &Users) {
        let mut waiting = self.waiting.lock();
        for (_, call) in waiting.extract_if(|_, call| users.include(&call.question.record.owner)) {
            let _ = call
                .decision
                .send(Decision::No(Some("the user was removed".into())));
        }
        self.next_rounds.lock().forget(users);
    }
}
