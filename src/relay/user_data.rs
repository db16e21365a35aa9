//! Everything that holds a user's data, for forgetting her and for dropping what has expired.

use super::Relay;
use crate::caller::{UserData, Users};

impl Relay {
    /// The pattern names every field, so that a new one must be considered here.
    pub(super) fn user_data(&self) -> [&dyn UserData; 14] {
        let Self {
            services,
            left_calls,
            confirmations,
            held_calls,
            calls,
            long_results,
            task_origins,
            seen_links,
            shown_tools,
            resets,
            catalog,
            // Its sessions are closed in `forget`, and it expires them by itself.
            pool: _,
            // Their records are among `calls`, and their keys' rows take no result.
            running_calls: _,
            // These are in the store alone.
            detached_calls: _,
            // These hold no more of a user than her name.
            audit: _,
            change_feed: _,
            clients: _,
            identifier: _,
            late_replies: _,
            rates: _,
            recent_changes: _,
            sealer: _,
            task_ids: _,
            tracer: _,
            work: _,
        } = self;
        [
            &services.sign_in_links,
            &services.user_secrets,
            &services.user_tokens,
            &*services.store.calls,
            left_calls,
            confirmations,
            held_calls,
            calls,
            long_results,
            task_origins,
            seen_links,
            shown_tools,
            resets,
            &**catalog,
        ]
    }

    /// Drops all that this process has of these users, and closes their sessions.
    pub fn forget(&self, users: &Users) {
        for holder in self.user_data() {
            holder.forget(users);
        }
        self.pool
            .close_scopes(|scope| users.include(&scope.owner()));
    }
}
