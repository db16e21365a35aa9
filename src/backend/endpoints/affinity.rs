//! Sends what follows from a modern call back to the replica that answered it. A task, or the key
//! to a `requestState`, is often only in that replica's memory.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use memchr::memmem;
use parking_lot::Mutex;

use super::endpoint::Endpoint;
use crate::backend::Credentials;
use crate::fairness::FairCache;
use crate::wire::era::{self, REQUEST_STATE};
use crate::wire::{Frame, Message, Method, Reply, Request, meta};

/// A request whose handle has been dropped is balanced like any other.
const MAX_HANDLES: usize = 10_000;

pub struct Affinity {
    /// By the hash of a handle: a task's id, or a `requestState`.
    endpoints: Mutex<FairCache<u64, Arc<Endpoint>>>,
    hasher: RandomState,
}

impl Default for Affinity {
    fn default() -> Self {
        Self {
            endpoints: Mutex::new(FairCache::new(MAX_HANDLES)),
            hasher: RandomState::new(),
        }
    }
}

impl Affinity {
    /// Remembers the handle in a reply from this endpoint, if it has one.
    pub fn note(&self, frame: &Frame, credentials: &Credentials, endpoint: &Arc<Endpoint>) {
        if let Some(handle) = handle_in_reply(frame) {
            let (owner, key) = (credentials.owner(), self.hasher.hash_one(handle));
            let mut endpoints = self.endpoints.lock();
            endpoints.insert(&owner, key, endpoint.clone(), 1);
        }
    }

    pub fn of(&self, request: &Request, credentials: &Credentials) -> Option<Arc<Endpoint>> {
        let key = self.hasher.hash_one(handle_in_request(request)?);
        let mut endpoints = self.endpoints.lock();
        endpoints.get(&credentials.owner(), &key).cloned()
    }
}

fn handle_in_reply(frame: &Frame) -> Option<String> {
    // Few replies have one, and the rest needn't be parsed twice.
    let Frame::Whole(bytes) = frame else {
        return None;
    };
    let is_mentioned = |key: &str| memmem::find(bytes, key.as_bytes()).is_some();
    if !is_mentioned(REQUEST_STATE) && !is_mentioned(meta::TASK_ID) {
        return None;
    }
    let Ok(Message::Response {
        reply: Reply::Result(result),
        ..
    }) = frame.parse()
    else {
        return None;
    };
    era::created_task(&result).or_else(|| result.decode(REQUEST_STATE))
}

fn handle_in_request(Request { method, params, .. }: &Request) -> Option<String> {
    match method {
        Method::GetTask | Method::UpdateTask | Method::CancelTask => params.decode(meta::TASK_ID),
        Method::Listen => {
            let ids: Vec<String> = params.object("notifications")?.decode("taskIds")?;
            ids.into_iter().next()
        }
        _ => params.decode(REQUEST_STATE),
    }
}
