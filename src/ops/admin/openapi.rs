//! Describes the routes in OpenAPI 3.1. `docs/openapi.json` is a copy of this.

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::request::Query;
use super::router::{Route, Shape, shape_of};
use super::{ApiRequest, ApiResult, ErrorBody, PREFIX, ok, routes};
use crate::ops::Ops;

/// What each status means, on whichever route.
const REFUSALS: [(u16, &str, &str); 7] = [
    (
        400,
        "Invalid",
        "Bad input; the message names the field. Nothing was changed.",
    ),
    (
        403,
        "Forbidden",
        "An entry has a `command`, and `sidecar.adminMayRunCommands` is off.",
    ),
    (
        404,
        "NotFound",
        "What the request names is not there, or no longer.",
    ),
    (
        409,
        "Conflict",
        "It can't be done as things stand; the message says why.",
    ),
    (
        500,
        "Unfinished",
        "It was done in part; the message says what is left.",
    ),
    (
        502,
        "NoAnswer",
        "A replica did not answer. A change is stored all the same. Try again.",
    ),
    (
        503,
        "Unavailable",
        "The state store can't be used, or the proxy is shutting down.",
    ),
];
const ANY_REFUSAL: &str = "On any route: 401 for a missing or wrong token, 403 for a foreign Host or Origin, 404 while the API is off.";

/// A field that is optional in a request is always there in an answer, so each has its own.
struct Generators {
    requests: SchemaGenerator,
    answers: SchemaGenerator,
}

impl Ops {
    pub(super) async fn show_description(&self, _: &ApiRequest) -> ApiResult {
        ok(&describe(&routes::public()))
    }
}

fn describe(routes: &[Route]) -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let mut generators = Generators {
        requests: settings.clone().for_deserialize().into_generator(),
        answers: settings.for_serialize().into_generator(),
    };
    let mut paths = json!({});
    for route in routes {
        paths[route.path][route.method.as_str().to_lowercase()] = operation(route, &mut generators);
    }

    let refusals = REFUSALS.map(|(_, name, meaning)| (name, meaning));
    let mut responses = Map::new();
    for (name, meaning) in refusals.into_iter().chain([("Refused", ANY_REFUSAL)]) {
        let content = content(shape_of::<ErrorBody>, &mut generators.answers);
        responses.insert(
            name.into(),
            json!({"description": meaning, "content": content}),
        );
    }
    let mut schemas = generators.requests.take_definitions(true);
    schemas.extend(generators.answers.take_definitions(true));
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "mcp-sidecar admin API",
            "version": "1",
            "description": "Served on the ops listener once MCP_SIDECAR_ADMIN_TOKEN is set. Secrets are never returned.",
        },
        "servers": [{"url": PREFIX.trim_end_matches('/')}],
        "security": [{"adminToken": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"adminToken": {"type": "http", "scheme": "bearer"}},
            "responses": responses,
            "schemas": schemas,
        },
    })
}

fn operation(route: &Route, generators: &mut Generators) -> Value {
    let mut operation = json!({"operationId": route.name, "summary": route.summary});
    if let Some(notes) = route.notes {
        operation["description"] = notes.into();
    }
    let in_path = route.path.split(['{', '}']).skip(1).step_by(2);
    let in_path = in_path.map(
        |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}),
    );
    operation["parameters"] = in_path.chain(route.query.iter().map(parameter)).collect();
    if let Some(shape) = route.body {
        operation["requestBody"] = json!({"content": content(shape, &mut generators.requests)});
    }

    let responses = &mut operation["responses"];
    for (status, shape) in &route.answers {
        let response = &mut responses[status.to_string()];
        response["description"] = "Done.".into();
        if let Some(shape) = shape {
            response["content"] = content(*shape, &mut generators.answers);
        }
    }
    let reference = |name| json!({"$ref": format!("#/components/responses/{name}")});
    for (status, name, _) in REFUSALS {
        let has_input = route.body.is_some() || !route.query.is_empty();
        if route.refusals.contains(&status) || (status == 400 && has_input) {
            responses[status.to_string()] = reference(name);
        }
    }
    responses["default"] = reference("Refused");
    operation
}

fn content(shape: Shape, generator: &mut SchemaGenerator) -> Value {
    json!({"application/json": {"schema": shape(generator)}})
}

fn parameter(parameter: &Query) -> Value {
    let (kind, description) = match parameter {
        Query::Tenant | Query::User | Query::Thread | Query::Server | Query::Tool => {
            ("string", "An exact name.")
        }
        Query::Profile => (
            "string",
            "An exact name. Under `/servers`, the added profile whose own server is meant.",
        ),
        Query::Outcome => ("string", "A `CallOutcome`, `in_flight` or `failed`."),
        Query::Search => ("string", "Words that must all occur, in any letter case."),
        Query::After => ("string", "The last user of the page before."),
        Query::Offset => ("integer", "How many to skip."),
        Query::Limit => ("integer", "How many to list at most."),
        Query::Workspaces => (
            "boolean",
            "Also remove their workspaces, once their processes have ended.",
        ),
    };
    json!({"name": parameter.to_string(), "in": "query", "description": description, "schema": {"type": kind}})
}
