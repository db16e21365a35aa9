//! Task ids. The id that a client sees is sealed: it names the server, and it opens only for the
//! caller who began the task.

use std::sync::Arc;

use rmcp::model::SealOptions;
use serde::{Deserialize, Serialize};

use crate::backend::{Features, ServerMessage};
use crate::caller::CallerId;
use crate::relay::sealer::Sealer;
use crate::wire::meta::{self, TASK_ID};
use crate::wire::{Json, Object, era};

const PURPOSE: &str = "task";

pub struct TaskIds {
    sealer: Arc<Sealer>,
}

/// What an id holds: the server's name, the task's id there, and the connection that began it.
#[derive(Serialize, Deserialize)]
pub struct OpenedTaskId(
    pub String,
    pub String,
    #[serde(default, skip_serializing_if = "Option::is_none")] pub Option<u64>,
);

/// Seals the ids in what one session has sent for one caller.
pub struct TaskSeal<'a> {
    sealer: &'a Sealer,
    server: &'a str,
    home: Option<u64>,
    owner: &'a CallerId,
}

impl TaskIds {
    pub fn new(sealer: Arc<Sealer>) -> Self {
        Self { sealer }
    }

    pub fn open(&self, sealed: &str, owner: &CallerId) -> Option<OpenedTaskId> {
        let binding = owner.binding(PURPOSE);
        let payload = self.sealer.open(sealed, binding.as_bytes())?;
        serde_json::from_slice(&payload).ok()
    }

    pub fn seal_for<'a>(
        &'a self,
        server: &'a str,
        home: Option<u64>,
        owner: &'a CallerId,
    ) -> TaskSeal<'a> {
        TaskSeal {
            sealer: &self.sealer,
            server,
            home,
            owner,
        }
    }
}

impl TaskSeal<'_> {
    /// Seals the ids in a notification or a server request.
    pub fn rewrite_message(&self, message: &mut ServerMessage) {
        let params = match message {
            ServerMessage::Notification(_, params) => params,
            ServerMessage::Request(request) => &mut request.params,
        };
        self.seal(params);
        self.seal_related(params);
    }

    /// Seals the ids in a result that may announce a new task, in either era's form.
    pub fn rewrite_result(&self, features: &Features, result: &mut Object) {
        if announces_modern_task(result) {
            self.seal(result);
        } else if features.tasks
            && let Some(task) = result.object_mut("task")
        {
            self.seal(task);
        }
        self.seal_related(result);
    }

    /// Seals the ids in the result of a `tasks/*` request, which may be the task itself.
    pub fn rewrite_task(&self, features: &Features, result: &mut Object) {
        if !announces_modern_task(result) {
            self.seal(result);
        }
        self.rewrite_result(features, result);
    }

    /// Seals the `taskId` of `holder`, if it has one.
    fn seal(&self, holder: &mut Object) {
        let Some(own_id) = holder.str(TASK_ID) else {
            return;
        };
        let payload = Json::of(&OpenedTaskId(self.server.into(), own_id.into(), self.home));
        let binding = self.owner.binding(PURPOSE);
        let options = SealOptions::new().associated_data(binding.as_bytes());
        let sealed = self.sealer.seal(payload.text().as_bytes(), &options);
        holder.set(TASK_ID, sealed.as_str());
    }

    /// Seals the id of the task that `_meta` says a message belongs to.
    fn seal_related(&self, payload: &mut Object) {
        let metadata = payload.object_mut(meta::META);
        if let Some(related) = metadata.and_then(|metadata| metadata.object_mut(meta::RELATED_TASK))
        {
            self.seal(related);
        }
    }
}

fn announces_modern_task(result: &Object) -> bool {
    result.str(era::RESULT_TYPE).as_deref() == Some("task")
}
