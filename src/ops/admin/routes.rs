//! Every route of the admin API. The router, the replicas and the OpenAPI file all go by this.

use std::sync::LazyLock;

use schemars::{Schema, SchemaGenerator, json_schema};

use super::calls::{CallAnswer, CapturedCall, TryRequest};
use super::confirmations::Confirmation;
use super::overview::Status;
use super::profiles::{ProfileName, ProfileReport};
use super::request::Query::{self, *};
use super::router::{Merge, Reach, Route, Router, shape_of};
use super::servers::{ApproveRequest, Approved, Changes, Paused, Reloaded, ServerCheck};
use super::sessions::{Closed, OpenRequest, Opening};
use super::sign_ins::{SignInLink, SignInRequest};
use super::users::UserReport;
use crate::ops::Ops;
use crate::ops::report::{CallReport, ServerReport, SessionReport, ToolReport};
use crate::wire::Json;

pub static PUBLIC: LazyLock<Router> = LazyLock::new(|| Router::new(public()));

/// What one replica may ask of another.
pub static AMONG_REPLICAS: LazyLock<Router> =
    LazyLock::new(|| Router::new(public().into_iter().chain(syncing()).collect()));

/// A route whose handler is an `async fn(&self, &ApiRequest) -> ApiResult` of [`Ops`].
macro_rules! route {
    ($method:ident $path:literal => $handler:ident) => {
        Route::new(http::Method::$method, $path, |ops, request| {
            Box::pin(Ops::$handler(ops, request))
        })
    };
}

pub fn public() -> Vec<Route> {
    let groups = [
        overview,
        servers,
        sign_ins,
        profiles,
        sessions,
        calls,
        confirmations,
        users,
    ];
    groups.into_iter().flat_map(|group| group()).collect()
}

fn overview() -> Vec<Route> {
    vec![
        route!(GET "/status" => show_status)
            .named("getStatus", "Show what is wrong with the proxy as a whole")
            .answers::<Status>(200),
        route!(GET "/tools" => list_tools)
            .named(
                "listTools",
                "List the tools of all servers, whatever the profile",
            )
            .notes("The header `X-Total-Count` says how many match.")
            .query(&[Server, Search, Offset, Limit])
            .answers::<Vec<ToolReport>>(200),
        route!(POST "/reload" => reload)
            .named("reload", "Read the config file again now")
            .notes("A file that can't be used is a 400, and the last good config goes on serving.")
            .answers::<Reloaded>(200)
            .refuses(&[400, 503]),
        route!(GET "/openapi.json" => show_description)
            .named("getDescription", "Show this description")
            .answers::<Json>(200),
    ]
}

fn servers() -> Vec<Route> {
    vec![
        route!(GET "/servers" => list_servers)
            .named("listServers", "List the file's servers, then the added ones")
            .answers::<Vec<ServerReport>>(200),
        route!(POST "/servers" => add_server)
            .named("addServer", "Add a server, kept across restarts")
            .body(entry)
            .answers::<ServerReport>(201)
            .refuses(&[403, 409, 503]),
        route!(GET "/servers/{name}" => show_server)
            .named("getServer", "Show a server")
            .answers::<ServerReport>(200)
            .refuses(&[404]),
        route!(PATCH "/servers/{name}" => edit_server)
            .named("editServer", "Edit an added server")
            .notes(
                "JSON Merge Patch: an absent key is kept and null clears one, but `enabled` can't be null and \
                 `name` can't change. A URL on another origin clears the credentials for the old one.",
            )
            .body(entry)
            .answers::<ServerReport>(200)
            .refuses(&[403, 404, 409, 503]),
        route!(DELETE "/servers/{name}" => delete_server)
            .named("deleteServer", "Delete an added server, with its lists, pins and tokens")
            .answers_nothing()
            .refuses(&[404, 409, 503]),
        route!(POST "/servers/{name}/refresh" => refresh)
            .named("refreshServer", "Lift a server's cool-offs, and list it again")
            .reach(Reach::All(Merge::AllMustSucceed))
            .query(&[Profile])
            .answers::<ServerCheck>(200)
            .refuses(&[404, 502]),
        route!(GET "/servers/{name}/changes" => show_changes)
            .named("getChanges", "Show how a pinned server's tools differ from the approved")
            .query(&[Profile])
            .answers::<Changes>(200)
            .refuses(&[404]),
        route!(POST "/servers/{name}/approve" => approve)
            .named("approveServer", "Accept the changes to a pinned server's tools")
            .query(&[Profile])
            .body(shape_of::<ApproveRequest>)
            .answers::<Approved>(200)
            .refuses(&[404, 409, 503]),
        route!(POST "/servers/{name}/pause" => pause)
            .named("pauseServer", "Hold a server's new calls back, and wait for those under way")
            .notes("New calls wait within their `callTimeout`. A pause outlasts a restart, and holds on every replica.")
            .query(&[Profile])
            .answers::<Paused>(200)
            .refuses(&[404, 409, 502, 503]),
        route!(POST "/servers/{name}/resume" => resume)
            .named("resumeServer", "Let a paused server's calls go on")
            .query(&[Profile])
            .answers::<Paused>(200)
            .refuses(&[404, 503]),
        route!(POST "/test" => test)
            .named("testServer", "Connect to an entry and list it, without saving it")
            .body(entry)
            .answers::<ServerCheck>(200)
            .refuses(&[403]),
    ]
}

fn sign_ins() -> Vec<Route> {
    let routes = [
        route!(POST "/servers/{name}/login" => login)
            .named("login", "Make a link at which a person signs in to a server")
            .notes("The link works once, for ten minutes. Nothing takes effect until its code is confirmed.")
            .answers::<SignInLink>(200),
        route!(POST "/servers/{name}/login/confirm" => confirm_login)
            .named("confirmLogin", "Make a sign-in take effect")
            .notes("Name the user whose browser brought the code. Five wrong codes end the sign-in.")
            .answers_nothing(),
        route!(POST "/servers/{name}/logout" => logout)
            .named("logout", "Forget the tokens of a sign-in, and end its sessions")
            .notes("The tokens are not revoked at the provider.")
            .answers_nothing(),
    ];
    let alike = |route: Route| {
        route
            .reach(Reach::Home)
            .query(&[Profile, Tenant])
            .body(shape_of::<SignInRequest>)
            .refuses(&[404, 409, 502, 503])
    };
    routes.map(alike).into()
}

fn profiles() -> Vec<Route> {
    vec![
        route!(GET "/profiles" => list_profiles)
            .named("listProfiles", "List the added profiles")
            .query(&[Tenant])
            .answers::<Vec<ProfileName>>(200),
        route!(GET "/profiles/{name}" => show_profile)
            .named("getProfile", "Show an added profile, without its secrets")
            .answers::<ProfileReport>(200)
            .refuses(&[404]),
        route!(PUT "/profiles/{name}" => put_profile)
            .named(
                "putProfile",
                "Add or replace a profile, kept across restarts",
            )
            .notes("Only the servers whose connection has changed are restarted.")
            .body(profile)
            .answers::<ProfileReport>(200)
            .answers::<ProfileReport>(201)
            .refuses(&[403, 409, 503]),
        route!(DELETE "/profiles/{name}" => delete_profile)
            .named(
                "deleteProfile",
                "Remove a profile, with its sessions, lists and sign-ins",
            )
            .answers_nothing()
            .refuses(&[404, 409, 503]),
    ]
}

fn sessions() -> Vec<Route> {
    const FILTERS: &[Query] = &[Server, Tenant, Profile, User, Thread];
    vec![
        route!(GET "/sessions" => list_sessions)
            .named("listSessions", "List the pooled sessions that match every filter")
            .reach(Reach::All(Merge::SessionLists))
            .query(FILTERS)
            .answers::<Vec<SessionReport>>(200)
            .refuses(&[502]),
        route!(POST "/sessions" => open_sessions)
            .named("openSessions", "Open a scope's sessions ahead of its first call")
            .notes("They open in the background, under the same limits as for a call. A failure is only logged.")
            .reach(Reach::Home)
            .body(shape_of::<OpenRequest>)
            .answers::<Opening>(202)
            .refuses(&[404, 409, 502]),
        route!(DELETE "/sessions" => close_sessions)
            .named("closeSessions", "Close the sessions that match; with no filter, all")
            .reach(Reach::All(Merge::ClosedCounts))
            .query(FILTERS)
            .answers::<Closed>(200)
            .refuses(&[502]),
        route!(DELETE "/sessions/{id}" => close_session)
            .named("closeSession", "Close one session; its calls in flight fail")
            .reach(Reach::All(Merge::FromItsHolder))
            .answers_nothing()
            .refuses(&[404, 502]),
    ]
}

fn calls() -> Vec<Route> {
    vec![
        route!(GET "/calls" => list_calls)
            .named(
                "listCalls",
                "List the calls in flight and the last thousand, newest first",
            )
            .notes("A `search` for the text of a failure finds the call whose id is in it.")
            .reach(Reach::All(Merge::CallLists))
            .query(&[
                Tenant, Profile, User, Thread, Server, Tool, Outcome, Search, Limit,
            ])
            .answers::<Vec<CallReport>>(200)
            .refuses(&[502]),
        route!(POST "/calls" => try_tool)
            .named("tryTool", "Call a tool, with its side effects")
            .reach(Reach::CallAtHome)
            .body(shape_of::<TryRequest>)
            .answers::<CallAnswer>(200)
            .refuses(&[404]),
        route!(GET "/calls/{id}" => show_call)
            .named(
                "getCall",
                "Show one call, with what `captureCalls` has kept of it",
            )
            .reach(Reach::All(Merge::FromItsHolder))
            .answers::<CapturedCall>(200)
            .refuses(&[404, 502]),
    ]
}

fn confirmations() -> Vec<Route> {
    let of_one = |route: Route| {
        route
            .reach(Reach::All(Merge::FromItsHolder))
            .refuses(&[404, 502])
    };
    vec![
        route!(GET "/confirmations" => list_confirmations)
            .named(
                "listConfirmations",
                "List the calls that wait for an operator, oldest first",
            )
            .reach(Reach::All(Merge::ConfirmationLists))
            .answers::<Vec<Confirmation>>(200)
            .refuses(&[502]),
        of_one(route!(GET "/confirmations/{id}/arguments" => show_arguments))
            .named("getArguments", "Show the whole arguments of a waiting call")
            .answers::<Json>(200),
        of_one(route!(POST "/confirmations/{id}/approve" => approve_call))
            .named("approveCall", "Let a waiting call run")
            .body(|_| one_text("name", "Who agrees, for the record. It is not checked."))
            .answers_nothing(),
        of_one(route!(POST "/confirmations/{id}/deny" => deny_call))
            .named("denyCall", "Fail a waiting call with MCP_DENIED")
            .body(|_| one_text("reason", "The caller is told this."))
            .answers_nothing(),
    ]
}

fn users() -> Vec<Route> {
    vec![
        route!(GET "/users" => list_users)
            .named("listUsers", "List the users who have a secret, a sign-in or a used session")
            .notes("Without `tenant`, these are the users who have none. A page with fewer than `limit` is the last.")
            .query(&[Tenant, After, Limit])
            .answers::<Vec<UserReport>>(200)
            .refuses(&[503]),
        route!(DELETE "/users/{user}" => forget_user)
            .named("forgetUser", "Forget a user's secrets, sign-ins, results and sessions")
            .notes("Their idempotency keys stay, so that no call runs twice. It is safe to repeat.")
            .query(&[Tenant, Workspaces])
            .answers_nothing()
            .refuses(&[500, 502, 503]),
        route!(DELETE "/tenants/{tenant}" => forget_tenant)
            .named("forgetTenant", "Forget all of a tenant's users, and its added profiles")
            .query(&[Workspaces])
            .answers_nothing()
            .refuses(&[500, 502, 503]),
        route!(GET "/users/{user}/secrets" => list_secrets)
            .named("listSecrets", "List the names of a user's secrets")
            .query(&[Tenant])
            .answers::<Vec<String>>(200)
            .refuses(&[503]),
        route!(PUT "/users/{user}/secrets/{secret}" => put_secret)
            .named("putSecret", "Store a user's value for ${secret:NAME}")
            .notes("A new value ends that user's processes that have the old one, once their calls are over.")
            .query(&[Tenant])
            .body(|_| one_text("value", "White space around a value of one line is dropped."))
            .answers_nothing()
            .refuses(&[409, 503]),
        route!(DELETE "/users/{user}/secrets/{secret}" => delete_secret)
            .named("deleteSecret", "Delete a user's secret")
            .query(&[Tenant])
            .answers_nothing()
            .refuses(&[404, 503]),
    ]
}

fn syncing() -> Vec<Route> {
    let routes = [
        route!(POST "/sync" => sync),
        route!(POST "/sync/processes" => sync_processes),
        route!(POST "/sync/servers/{name}/pause" => sync_pause).query(&[Profile]),
    ];
    routes
        .map(|route| route.reach(Reach::All(Merge::AllMustSucceed)))
        .into()
}

fn entry(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "description": "A name, and the keys of a server in the config file, as proxy-config.schema.json has them, without `envFile` or `inheritEnv`.",
        "properties": {"name": {"type": "string"}},
    })
}

fn profile(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "description": "The keys of a profile in the config file, and servers of its own.",
        "properties": {"tenant": {"type": "string"}, "mcpServers": {"type": "object"}},
    })
}

fn one_text(key: &str, description: &str) -> Schema {
    json_schema!({
        "type": "object",
        "properties": {key: {"type": "string", "description": description}},
        "additionalProperties": false,
    })
}
