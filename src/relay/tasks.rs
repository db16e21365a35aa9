//! Tasks. The id that a client sees is sealed: it names the server, and opens only for its caller.

use std::sync::Arc;

use rmcp::model::SealOptions;

use super::job::{Handled, RequestContext, text_param};
use super::paths::Mount;
use super::{Relay, caller};
use crate::backend::{CallerId, ServerMessage, ServerRequest};
use crate::catalog::Server;
use crate::wire::meta::TASK_ID;
use crate::wire::{Json, Object, Reply, era, meta};

const PURPOSE: &str = "task";

impl Relay {
    fn seal_task(&self, server: &str, owner: &CallerId, holder: &mut Object) {
        let Some(own_id) = holder.str(TASK_ID) else {
            return;
        };
        let (payload, binding) = (Json::of(&(server, own_id)), caller::binding(owner, PURPOSE));
        let options = SealOptions::new().associated_data(binding.as_bytes());
        holder.set(
            TASK_ID,
            self.sealer
                .seal_with(payload.text().as_bytes(), &options)
                .as_str(),
        );
    }

    fn seal_related_task(&self, server: &str, owner: &CallerId, payload: &mut Object) {
        if let Some(related) = payload
            .object_mut(meta::META)
            .and_then(|meta| meta.object_mut(meta::RELATED_TASK))
        {
            self.seal_task(server, owner, related);
        }
    }

    pub(super) fn rewrite_tasks_in(
        &self,
        server: &str,
        owner: &CallerId,
        interim: &mut ServerMessage,
    ) {
        let (ServerMessage::Notification(_, params)
        | ServerMessage::Request(ServerRequest { params, .. })) = interim;
        self.seal_task(server, owner, params);
        self.seal_related_task(server, owner, params);
    }
}

impl RequestContext {
    fn seal_task(&self, server: &Server, holder: &mut Object) {
        self.relay.seal_task(server.name(), &self.caller.id, holder);
    }

    /// The task's server, and its id there.
    pub fn open_task(&self, sealed: &str) -> Result<(Arc<Server>, String), Reply> {
        let open = || {
            let payload = self
                .relay
                .sealer
                .open_with(sealed, caller::binding(&self.caller.id, PURPOSE).as_bytes())
                .ok()?;
            let (name, own_id): (String, String) = serde_json::from_slice(&payload).ok()?;
            Some((
                self.view()
                    .servers
                    .iter()
                    .find(|server| server.name() == name)?
                    .clone(),
                own_id,
            ))
        };
        open().ok_or_else(|| Reply::invalid_params("Task not found."))
    }

    /// If a tool's result is a task, in either era's form, gives it the id that routes back.
    pub fn rewrite_task(&self, server: &Server, result: &mut Object) {
        if result.str(era::RESULT_TYPE).as_deref() == Some("task") {
            self.seal_task(server, result);
        } else if let Some(task) = result
            .object_mut("task")
            .filter(|_| server.features().tasks)
        {
            self.seal_task(server, task);
        }
        self.relay
            .seal_related_task(server.name(), &self.caller.id, result);
    }

    pub async fn follow_task(&self, mut params: Object) -> Handled {
        let (server, own_id) = self.open_task(&text_param(&params, TASK_ID)?)?;
        params.set(TASK_ID, own_id.as_str());
        let mut reply = self.forward(&server, params).await?;
        if let Reply::Result(result) = &mut reply {
            if result.str(era::RESULT_TYPE).as_deref() != Some("task") {
                self.seal_task(&server, result);
            }
            self.rewrite_task(&server, result);
            // A modern task holds its tool's result, where a legacy one answers with it.
            let mount = Mount::new(self, &server);
            match result.object_mut("result") {
                Some(finished) => self.rewrite_content(&server, mount, finished).await,
                None => self.rewrite_content(&server, mount, result).await,
            }
        }
        Ok(reply)
    }
}
