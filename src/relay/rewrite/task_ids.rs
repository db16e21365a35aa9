//! Task ids. The id that a client sees is sealed: it names the server, and it opens only for the
//! caller who began the task.

use std::sync::Arc;

use rmcp::model::SealOptions;

use crate::backend::ServerMessage;
use crate::caller::CallerId;
use crate::catalog::Server;
use crate::relay::sealer::Sealer;
use crate::wire::meta::{self, TASK_ID};
use crate::wire::{Json, Object, era};

const PURPOSE: &str = "task";

pub struct TaskIds {
    sealer: Arc<Sealer>,
}

impl TaskIds {
    pub fn new(sealer: Arc<Sealer>) -> Self {
        Self { sealer }
    }

    /// Returns the name of a task's server, and the task's id there.
    pub fn open(&self, sealed: &str, owner: &CallerId) -> Option<(String, String)> {
        let binding = owner.binding(PURPOSE);
        let payload = self.sealer.open(sealed, binding.as_bytes())?;
        serde_json::from_slice(&payload).ok()
    }

    /// Seals the ids in a notification or a server request.
    pub fn rewrite_message(&self, server: &str, owner: &CallerId, message: &mut ServerMessage) {
        let params = match message {
            ServerMessage::Notification(_, params) => params,
            ServerMessage::Request(request) => &mut request.params,
        };
        self.seal(server, owner, params);
        self.seal_related(server, owner, params);
    }

    /// Seals the ids in a result that may announce a new task, in either era's form.
    pub fn rewrite_result(&self, server: &Server, owner: &CallerId, result: &mut Object) {
        if announces_modern_task(result) {
            self.seal(server.name(), owner, result);
        } else if server.features().tasks
            && let Some(task) = result.object_mut("task")
        {
            self.seal(server.name(), owner, task);
        }
        self.seal_related(server.name(), owner, result);
    }

    /// Seals the ids in the result of a `tasks/*` request, which may be the task itself.
    pub fn rewrite_task(&self, server: &Server, owner: &CallerId, result: &mut Object) {
        if !announces_modern_task(result) {
            self.seal(server.name(), owner, result);
        }
        self.rewrite_result(server, owner, result);
    }

    /// Seals the `taskId` of `holder`, if it has one.
    fn seal(&self, server: &str, owner: &CallerId, holder: &mut Object) {
        let Some(own_id) = holder.str(TASK_ID) else {
            return;
        };
        let payload = Json::of(&(server, own_id));
        let binding = owner.binding(PURPOSE);
        let options = SealOptions::new().associated_data(binding.as_bytes());
        let sealed = self.sealer.seal(payload.text().as_bytes(), &options);
        holder.set(TASK_ID, sealed.as_str());
    }

    /// Seals the id of the task that `_meta` says a message belongs to.
    fn seal_related(&self, server: &str, owner: &CallerId, payload: &mut Object) {
        let metadata = payload.object_mut(meta::META);
        if let Some(related) = metadata.and_then(|metadata| metadata.object_mut(meta::RELATED_TASK))
        {
            self.seal(server, owner, related);
        }
    }
}

fn announces_modern_task(result: &Object) -> bool {
    result.str(era::RESULT_TYPE).as_deref() == Some("task")
}
