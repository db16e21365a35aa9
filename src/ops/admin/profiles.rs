//! The routes about the profiles that are added at run time, each with servers of its own.

use std::sync::Arc;

use http::StatusCode;
use serde_json::{Map, Value, json};

use super::servers::is_usable_name;
use super::{ApiResult, Error, bad_request, conflict, json_response, not_found, ok, read_query};
use crate::catalog::StoredProfile;
use crate::config::{AddedProfile, Globs, Profile};
use crate::http::server;
use crate::ops::Ops;
use crate::ops::report::ServerReport;

const MAX_NAME_BYTES: usize = 128;

fn no_such_profile(name: &str) -> Error {
    not_found(format!("there is no added profile {name:?}"))
}

impl Ops {
    pub(super) fn list_profiles(&self, query: Option<&str>) -> ApiResult {
        let [wanted] = read_query(query, ["tenant"])?;
        let mut profiles = self.catalog.added_profile_names();
        profiles.retain(|(_, tenant)| wanted.is_none() || tenant.as_deref() == wanted.as_deref());
        profiles.sort();
        let reports = profiles
            .iter()
            .map(|(name, tenant)| json!({"name": name, "tenant": tenant}));
        ok(&reports.collect::<Vec<_>>())
    }

    /// This starts nothing, so a server's state is shown only while its profile is in use.
    pub(super) async fn show_profile(&self, status: StatusCode, name: &str) -> ApiResult {
        let (stored, snapshot) = self
            .catalog
            .added_profile(name)
            .ok_or_else(|| no_such_profile(name))?;
        let (AddedProfile { profile, servers }, _) =
            AddedProfile::from_api(name, &stored.keys, &self.catalog.settings());
        let mut server_reports = Map::new();
        let mut reports = Vec::new();
        if let Some(snapshot) = &snapshot {
            reports.extend(ServerReport::all(snapshot, &*snapshot.shared_view().await));
        }
        for config in servers {
            let running = reports.iter().find(|report| report.name == config.name);
            let report = running.map_or_else(|| json!(config.summary), |report| json!(report));
            server_reports.insert(config.name.clone(), report);
        }
        let report = json!({
            "name": name,
            "tenant": profile.tenant,
            "servers": profile.servers.as_ref().map(Globs::patterns),
            "allowTools": profile.allow_tools.as_ref().map(Globs::patterns),
            "denyTools": profile.deny_tools.patterns(),
            "rateLimit": profile.rate_limit,
            "readOnly": profile.read_only,
            "maxResultChars": profile.max_result_chars,
            "search": profile.search,
            "alwaysList": profile.always_list.patterns(),
            "readOnlyCalls": profile.read_only_calls,
            "running": snapshot.is_some(),
            "mcpServers": server_reports,
        });
        Ok(json_response(status, &report))
    }

    pub(super) async fn put_profile(&self, name: &str, keys: Map<String, Value>) -> ApiResult {
        if !Profile::is_valid_name(name) || name.len() > MAX_NAME_BYTES {
            return Err(bad_request(format!(
                "name: expected up to {MAX_NAME_BYTES} letters, digits, _ and -"
            )));
        }
        self.check_not_a_profile_of_the_file(name)?;
        let keys = Arc::new(Value::Object(keys));
        let (added, error) = AddedProfile::from_api(name, &keys, &self.catalog.settings());
        if let Some(error) = error {
            return Err(error.into());
        }
        for server in &added.servers {
            let key = format!("mcpServers.{}", server.name.escape_debug());
            if !is_usable_name(&server.name) {
                return Err(bad_request(format!("{key}: this can't be a server's name")));
            }
            if self
                .mcp_address
                .is_some_and(|address| server.points_at(address))
            {
                return Err(bad_request(format!(
                    "{key}: url: this is the proxy's own address"
                )));
            }
        }
        let stored = StoredProfile {
            tenant: added.profile.tenant,
            keys,
        };
        let is_new = self.catalog.put_profile(name, stored).await?;
        self.publish().await?;
        let status = match is_new {
            true => StatusCode::CREATED,
            false => StatusCode::OK,
        };
        self.show_profile(status, name).await
    }

    pub(super) async fn delete_profile(&self, name: &str) -> ApiResult {
        self.check_not_a_profile_of_the_file(name)?;
        if !self.catalog.remove_profile(name).await? {
            return Err(no_such_profile(name));
        }
        self.publish().await?;
        Ok(server::empty(StatusCode::NO_CONTENT))
    }

    fn check_not_a_profile_of_the_file(&self, name: &str) -> Result<(), Error> {
        if self.catalog.settings().profiles.contains_key(name) {
            return Err(conflict(format!(
                "name: {name:?} is a profile of the config file; change it there"
            )));
        }
        Ok(())
    }
}
