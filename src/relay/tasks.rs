//! Tasks. The id that a client sees is sealed: it names the server, and opens only for its caller.

use std::sync::Arc;

use rmcp::model::SealOptions;

use super::job::{Handled, Job, text_param};
use crate::catalog::Server;
use crate::wire::meta::TASK_ID;
use crate::wire::{Json, Object, Reply, era, meta};

impl Job {
    fn seal_task(&self, server: &Server, holder: &mut Object) {
        let Some(own_id) = holder.str(TASK_ID) else { return };
        let (payload, binding) = (Json::of(&(server.name(), own_id)), self.caller.binding("task"));
        let sealed = self
            .relay
            .sealer
            .seal_with(payload.text().as_bytes(), &SealOptions::new().associated_data(binding.as_bytes()));
        holder.set(TASK_ID, sealed.as_str());
    }

    /// The task's server, and its id there.
    pub fn open_task(&self, sealed: &str) -> Result<(Arc<Server>, String), Reply> {
        let open = || {
            let payload = self.relay.sealer.open_with(sealed, self.caller.binding("task").as_bytes()).ok()?;
            let (name, own_id): (String, String) = serde_json::from_slice(&payload).ok()?;
            Some((self.view().servers.iter().find(|server| server.name() == name)?.clone(), own_id))
        };
        open().ok_or_else(|| Reply::invalid_params("Task not found."))
    }

    /// If a tool's result is a task, in either era's form, gives it the id that routes back.
    pub fn show_task(&self, server: &Server, result: &mut Object) {
        if result.str(era::RESULT_TYPE).as_deref() == Some("task") {
            self.seal_task(server, result);
        } else if let Some(task) = result.object_mut("task").filter(|_| server.features().tasks) {
            self.seal_task(server, task);
        }
        self.show_related_task(server, result);
    }

    /// For the params of a note or a question.
    pub fn show_tasks_in(&self, server: &Server, params: &mut Object) {
        self.seal_task(server, params);
        self.show_related_task(server, params);
    }

    fn show_related_task(&self, server: &Server, payload: &mut Object) {
        if let Some(related) = payload.object_mut(meta::META).and_then(|meta| meta.object_mut(meta::RELATED_TASK)) {
            self.seal_task(server, related);
        }
    }

    pub async fn follow_task(&self, mut params: Object) -> Handled {
        let (server, own_id) = self.open_task(&text_param(&params, TASK_ID)?)?;
        params.set(TASK_ID, own_id.as_str());
        let mut reply = self.forward(&server, params).await?;
        if let Reply::Result(result) = &mut reply {
            if result.str(era::RESULT_TYPE).as_deref() != Some("task") {
                self.seal_task(&server, result);
            }
            self.show_task(&server, result);
            self.show_links(&server, result);
            if let Some(finished) = result.object_mut("result") {
                self.show_links(&server, finished);
            }
        }
        Ok(reply)
    }
}
