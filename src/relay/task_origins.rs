//! Remembers which call began each task, for the steps that its result goes through.

use std::sync::Arc;

use parking_lot::Mutex;

use super::changed_files::Baseline;
use crate::caller::{Owner, UserData, Users};
use crate::catalog::Item;
use crate::fairness::FairCache;
use crate::wire::Json;

const MAX_BYTES: usize = 8 << 20;
const ENTRY_OVERHEAD: usize = 1024;

/// The call that a result comes from.
#[derive(Clone)]
pub struct OriginatingCall {
    pub tool: Arc<Item>,
    pub arguments: Json,
    /// Kept only for the hooks on results.
    pub meta: Option<Json>,
    /// Set if the files that the call changes are to be named.
    pub baseline: Option<Baseline>,
}

/// By the task's id as its caller knows it.
pub struct TaskOrigins(Mutex<FairCache<String, OriginatingCall>>);

impl Default for TaskOrigins {
    fn default() -> Self {
        Self(Mutex::new(FairCache::new(MAX_BYTES)))
    }
}

impl TaskOrigins {
    pub fn remember(&self, owner: &Owner, task_id: String, mut origin: OriginatingCall) {
        origin.arguments = origin.arguments.detached();
        origin.meta = origin.meta.as_ref().map(Json::detached);
        let texts = origin.meta.iter().chain([&origin.arguments]);
        let size = ENTRY_OVERHEAD + task_id.len() + texts.map(|it| it.text().len()).sum::<usize>();
        self.0.lock().insert(owner, task_id, origin, size);
    }

    pub fn find(&self, owner: &Owner, task_id: &str) -> Option<OriginatingCall> {
        self.0.lock().get(owner, task_id).cloned()
    }
}

impl UserData for TaskOrigins {
    fn forget(&self, users: &Users) {
        self.0.lock().forget(users);
    }
}
