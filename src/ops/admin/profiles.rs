//! The routes about the profiles that are added at run time, each with servers of its own.

use std::sync::Arc;

use http::StatusCode;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::servers::is_usable_name;
use super::{
    ApiRequest, ApiResult, Error, Query, bad_request, conflict, json_response, not_found, ok,
};
use crate::catalog::StoredProfile;
use crate::config::{AddedProfile, Globs, Profile, RateLimit};
use crate::http::server;
use crate::ops::Ops;
use crate::ops::report::ServerReport;

const MAX_NAME_BYTES: usize = 128;

#[derive(Serialize, schemars::JsonSchema)]
pub struct ProfileName {
    name: Arc<str>,
    tenant: Option<Arc<str>>,
}

#[derive(Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Profile")]
pub struct ProfileReport<'a> {
    name: &'a str,
    tenant: Option<&'a str>,
    servers: Option<&'a [String]>,
    allow_tools: Option<&'a [String]>,
    deny_tools: &'a [String],
    rate_limit: Option<RateLimit>,
    read_only: bool,
    max_result_chars: Option<usize>,
    search: bool,
    always_list: &'a [String],
    read_only_calls: bool,
    /// A profile starts with its first request, and stops when it has long been idle.
    running: bool,
    /// Each of its own: a `Server` while it is running, and otherwise only how that is reached.
    mcp_servers: Map<String, Value>,
}

fn no_such_profile(name: &str) -> Error {
    not_found(format!("there is no added profile {name:?}"))
}

impl Ops {
    pub(super) async fn list_profiles(&self, request: &ApiRequest) -> ApiResult {
        let wanted = request.query(Query::Tenant);
        let mut profiles = self.catalog.added_profile_names();
        profiles.retain(|(_, tenant)| wanted.is_none() || tenant.as_deref() == wanted);
        profiles.sort();
        let names = profiles
            .into_iter()
            .map(|(name, tenant)| ProfileName { name, tenant });
        ok(&Vec::from_iter(names))
    }

    pub(super) async fn show_profile(&self, request: &ApiRequest) -> ApiResult {
        self.report_profile(StatusCode::OK, request.segment("name"))
            .await
    }

    /// This starts nothing, so a server's state is shown only while its profile is in use.
    async fn report_profile(&self, status: StatusCode, name: &str) -> ApiResult {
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
        let report = ProfileReport {
            name,
            tenant: profile.tenant.as_deref(),
            servers: profile.servers.as_ref().map(Globs::patterns),
            allow_tools: profile.allow_tools.as_ref().map(Globs::patterns),
            deny_tools: profile.deny_tools.patterns(),
            rate_limit: profile.rate_limit,
            read_only: profile.read_only,
            max_result_chars: profile.max_result_chars,
            search: profile.search,
            always_list: profile.always_list.patterns(),
            read_only_calls: profile.read_only_calls,
            running: snapshot.is_some(),
            mcp_servers: server_reports,
        };
        Ok(json_response(status, &report))
    }

    pub(super) async fn put_profile(&self, request: &ApiRequest) -> ApiResult {
        let (name, keys) = (request.segment("name"), request.object()?);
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
        self.report_profile(status, name).await
    }

    pub(super) async fn delete_profile(&self, request: &ApiRequest) -> ApiResult {
        let name = request.segment("name");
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
