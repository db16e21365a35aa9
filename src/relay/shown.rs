//! Remembers which definition of each tool a scope was last shown, so that a call that was made
//! from another one than its server has now can be refused.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::RandomState;
use parking_lot::Mutex;

use crate::caller::{CallerId, DEFAULT, Owner, UserData, Users};
use crate::catalog::{Item, Signature, Signatures, View};
use crate::fairness::FairCache;
use crate::scope::Scope;

/// Each record counts in full, although scopes with equal lists share their signatures.
const MAX_BYTES: usize = 32 << 20;
const RECORD_OVERHEAD: usize = 2048;

pub struct ShownTools {
    /// By a hash of the rest of the scope.
    records: Mutex<FairCache<u64, Record>>,
    hasher: RandomState,
}

#[derive(Clone, Default)]
struct Record {
    listed: Arc<Signatures>,
    /// Those that were shown one by one since then, by a search or a refusal.
    told: Signatures,
}

impl Default for ShownTools {
    fn default() -> Self {
        Self {
            records: Mutex::new(FairCache::new(MAX_BYTES)),
            hasher: RandomState::default(),
        }
    }
}

impl ShownTools {
    /// Notes that the caller has been listed all the tools of a view.
    pub fn listed(&self, caller: &CallerId, view: &View) {
        self.update(caller, |record| {
            record.listed = view.signatures();
            record.told.clear();
        });
    }

    pub fn told<'a>(&self, caller: &CallerId, tools: impl Iterator<Item = &'a Item>) {
        let told: Signatures = tools
            .map(|it| (it.signature.tool, it.signature.shape))
            .collect();
        self.update(caller, |record| record.told.extend(&told));
    }

    fn update(&self, caller: &CallerId, change: impl Fn(&mut Record)) {
        let owner = caller.owner();
        let mut records = self.records.lock();
        for key in self.keys(caller, &caller.thread) {
            let mut record = records.get(&owner, &key).cloned().unwrap_or_default();
            change(&mut record);
            let tools = record.listed.len() + record.told.len();
            let size = RECORD_OVERHEAD + tools * size_of::<Signature>();
            records.insert(&owner, key, record, size);
        }
    }

    /// The shape of the tool as the caller was last shown it.
    ///
    /// Many frameworks list once, and then call from threads and for users that have never listed.
    /// So a scope with no record goes by that of the next wider one.
    pub fn shape_of(&self, caller: &CallerId, tool: Signature) -> Option<u64> {
        let mut records = self.records.lock();
        let mut find = |owner: &Owner, thread: &str| {
            self.keys(caller, thread).find_map(|key| {
                let Record { listed, told } = records.get(owner, &key)?;
                told.get(&tool.tool).or(listed.get(&tool.tool)).copied()
            })
        };
        let mut owner = caller.owner();
        let mut shape = find(&owner, &caller.thread);
        if shape.is_none() && &*caller.thread != DEFAULT {
            shape = find(&owner, DEFAULT);
        }
        if shape.is_none() && owner.is_named() {
            owner.user = Scope::default_name();
            shape = find(&owner, DEFAULT);
        }
        shape
    }

    /// The client's own key, and then that of its scope, since some frameworks have a new client for
    /// each call. Windows share nothing.
    fn keys(&self, caller: &CallerId, thread: &str) -> impl Iterator<Item = u64> {
        let of_scope = caller.window.is_none().then_some(None);
        let clients = caller.client.map(Some).into_iter().chain(of_scope);
        let scope = (&caller.profile, &caller.only_server, thread);
        clients.map(move |client| self.hasher.hash_one((scope, client)))
    }
}

impl UserData for ShownTools {
    fn forget(&self, users: &Users) {
        self.records.lock().forget(users);
    }
}
