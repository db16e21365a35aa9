//! A Streamable HTTP client that shows the bytes, for either era.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, Method};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Era {
    Legacy,
    Modern,
}

pub const ERAS: [Era; 2] = [Legacy, Modern];
const MODERN: &str = "2026-07-28";

pub fn web() -> reqwest::Client {
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()
        .unwrap()
}

#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub headers: HeaderMap,
    version: &'static str,
    capabilities: Value,
    /// What it says to every question.
    answer: Value,
    heard: Arc<Mutex<Vec<Value>>>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub raw: String,
    pub json: Value,
}

impl Reply {
    pub fn result(&self) -> &Value {
        self.json
            .get("result")
            .unwrap_or_else(|| panic!("no result: {self:?}"))
    }

    pub fn code(&self) -> i64 {
        self.json["error"]["code"]
            .as_i64()
            .unwrap_or_else(|| panic!("no error: {self:?}"))
    }

    pub fn text(&self) -> &str {
        self.result()["content"][0]["text"].as_str().unwrap()
    }

    /// What a puppet knew of the call.
    pub fn seen(&self) -> Value {
        serde_json::from_str(self.text()).unwrap_or_else(|_| panic!("the call failed: {self:?}"))
    }

    pub fn sign_in_url(&self) -> &str {
        self.result()["_meta"]["mcp-sidecar/error"]["signInUrl"]
            .as_str()
            .expect(&self.raw)
    }

    /// How the caller is told that her session was lost: `notice`, `refusal`, or not at all.
    pub fn reset(&self) -> &'static str {
        let last = self.result()["content"].as_array().unwrap().last();
        let is_said =
            last.is_some_and(|it| it["text"].as_str().unwrap().contains("MCP_SESSION_RESET"));
        match &self.result()["_meta"]["mcp-sidecar/notices"] {
            codes if is_said && *codes == json!(["MCP_SESSION_RESET"]) => "notice",
            _ if is_said && self.failure() == "MCP_SESSION_RESET not_sent" => "refusal",
            _ => "",
        }
    }

    /// The code and outcome of the proxy's own failure, as in `MCP_DENIED not_sent`. Empty if there was none.
    pub fn failure(&self) -> String {
        let detail = &self.result()["_meta"]["mcp-sidecar/error"];
        ["code", "outcome"]
            .iter()
            .filter_map(|key| detail[key].as_str())
            .collect::<Vec<_>>()
            .join(" ")
    }
}

impl Client {
    pub fn new(url: &str) -> Self {
        Self {
            url: url.into(),
            headers: HeaderMap::new(),
            version: MODERN,
            capabilities: json!({}),
            answer: Value::Null,
            heard: Arc::default(),
        }
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers
            .insert(HeaderName::from_static(name), value.parse().unwrap());
        self
    }

    /// The same client, with the same session, at another replica.
    pub fn via(&self, proxy: &Proxy) -> Self {
        Self {
            url: proxy.url.clone(),
            ..self.clone()
        }
    }

    pub fn profile(self, name: &str) -> Self {
        Self {
            url: format!("{}/{name}", self.url),
            ..self
        }
    }

    pub fn answering(self, answer: Value) -> Self {
        Self {
            capabilities: json!({"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}}),
            answer,
            ..self
        }
    }

    pub async fn in_era(self, era: Era) -> Self {
        if era == Legacy {
            self.greet("2025-11-25").await
        } else {
            self
        }
    }

    pub async fn greet(self, version: &'static str) -> Self {
        self.greet_as("test", version).await
    }

    pub async fn greet_as(mut self, name: &str, version: &'static str) -> Self {
        self.version = version;
        let greeting = self.message("initialize", json!({"protocolVersion": version, "capabilities": self.capabilities, "clientInfo": {"name": name}}));
        let response = self
            .open(Method::POST, &greeting, greeting.to_string())
            .await;
        self.headers.insert(
            "mcp-session-id",
            response.headers()["mcp-session-id"].clone(),
        );
        self.notify("notifications/initialized", json!({})).await;
        self
    }

    pub fn message(&self, method: &str, mut params: Value) -> Value {
        if self.version == MODERN {
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = MODERN.into();
            params["_meta"]["io.modelcontextprotocol/clientCapabilities"] =
                self.capabilities.clone();
        }
        // Always the same id: the proxy must keep requests apart by itself.
        json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
    }

    /// The headers mirror `message`, whatever `body` is.
    pub async fn open(&self, verb: Method, message: &Value, body: String) -> reqwest::Response {
        let params = &message["params"];
        let mut request = web()
            .request(verb, &self.url)
            .header("content-type", "application/json");
        request = request
            .header("accept", "application/json, text/event-stream")
            .header("mcp-protocol-version", self.version);
        for (name, value) in [
            ("mcp-method", &message["method"]),
            ("mcp-name", &params["name"]),
            ("mcp-name", &params["uri"]),
            ("mcp-name", &params["taskId"]),
        ] {
            if let Some(value) = value.as_str() {
                request = request.header(name, value);
            }
        }
        request
            .headers(self.headers.clone())
            .body(body)
            .send()
            .await
            .unwrap()
    }

    pub async fn post(&self, message: &Value, body: String) -> Reply {
        self.read(self.open(Method::POST, message, body).await)
            .await
    }

    async fn read(&self, mut response: reqwest::Response) -> Reply {
        let status = response.status().as_u16();
        let reply = |raw: &str| Reply {
            status,
            json: serde_json::from_str(raw).unwrap_or_default(),
            raw: raw.into(),
        };
        if response
            .headers()
            .get("content-type")
            .is_none_or(|kind| kind != "text/event-stream")
        {
            return reply(&response.text().await.unwrap());
        }
        let mut unread = String::new();
        while let Ok(Some(chunk)) = response.chunk().await {
            unread.push_str(&String::from_utf8_lossy(&chunk));
            let whole: String = unread
                .drain(..unread.rfind('\n').map_or(0, |end| end + 1))
                .collect();
            for message in whole
                .lines()
                .filter_map(|line| line.strip_prefix("data: "))
                .map(reply)
            {
                if message.json.get("method").is_none() {
                    return message;
                }
                self.heard.lock().push(message.json.clone());
                if let Some(id) = message.json.get("id").filter(|_| !self.answer.is_null()) {
                    self.open(
                        Method::POST,
                        &Value::Null,
                        json!({"jsonrpc": "2.0", "id": id, "result": self.answer}).to_string(),
                    )
                    .await;
                }
            }
        }
        reply("")
    }

    pub async fn notify(&self, method: &str, params: Value) {
        let body = json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string();
        assert_eq!(self.post(&Value::Null, body).await.status, 202);
    }

    /// One request, with no further rounds.
    pub async fn request(&self, method: &str, params: Value) -> Reply {
        let message = self.message(method, params);
        self.post(&message, message.to_string()).await
    }

    pub async fn call(&self, name: &str, arguments: Value) -> Reply {
        self.call_with(name, arguments, json!({})).await
    }

    pub async fn call_with(&self, name: &str, arguments: Value, meta: Value) -> Reply {
        let mut params = json!({"name": name, "arguments": arguments, "_meta": meta});
        loop {
            let reply = self.request("tools/call", params.clone()).await;
            let Some(questions) = reply.json["result"]["inputRequests"].as_object() else {
                return reply;
            };
            self.heard.lock().extend(questions.values().cloned());
            params["inputResponses"] = questions
                .keys()
                .map(|key| (key.clone(), self.answer.clone()))
                .collect();
            params["requestState"] = reply.result()["requestState"].clone();
        }
    }

    /// Makes a call, and returns its response without reading the body.
    pub async fn call_unread(&self, name: &str, arguments: Value) -> reqwest::Response {
        let message = self.message("tools/call", json!({"name": name, "arguments": arguments}));
        self.open(Method::POST, &message, message.to_string()).await
    }

    /// Aborting the handle hangs up.
    pub fn start_call(&self, name: &str, arguments: Value) -> JoinHandle<Reply> {
        let (client, name) = (self.clone(), name.to_owned());
        tokio::spawn(async move { client.call(&name, arguments).await })
    }

    /// See [`Reply::reset`].
    pub async fn reset(&self, tool: &str) -> &'static str {
        self.call(tool, json!({})).await.reset()
    }

    pub async fn pid(&self, tool: &str) -> Value {
        self.call(tool, json!({})).await.seen()["pid"].clone()
    }

    pub async fn listed(&self, method: &str, list: &str, key: &str) -> Vec<String> {
        let reply = self.request(method, json!({})).await;
        reply.result()[list]
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item[key].as_str().unwrap().into())
            .collect()
    }

    pub async fn names(&self) -> Vec<String> {
        self.listed("tools/list", "tools", "name").await
    }

    pub async fn tools(&self) -> Value {
        self.request("tools/list", json!({})).await.result()["tools"].clone()
    }

    pub async fn until_names(&self, names: &[&str]) {
        until(&format!("the list {names:?}"), async || {
            self.names().await == names
        })
        .await;
    }

    /// The params of the notes and questions with this method so far.
    pub fn heard(&self, method: &str) -> Vec<Value> {
        self.heard
            .lock()
            .iter()
            .filter(|message| message["method"] == method)
            .map(|message| message["params"].clone())
            .collect()
    }

    /// Starts to hear of changes to the tools, and of what else `filter` names in the modern era's words.
    pub async fn listen(&self, filter: Value) -> JoinHandle<Reply> {
        let client = self.clone();
        if self.version == MODERN {
            let params = json!({"notifications": with(json!({"toolsListChanged": true}), filter)});
            let stream =
                tokio::spawn(async move { client.request("subscriptions/listen", params).await });
            until("an acknowledgement", async || {
                !self
                    .heard("notifications/subscriptions/acknowledged")
                    .is_empty()
            })
            .await;
            return stream;
        }
        let response = self.open(Method::GET, &Value::Null, String::new()).await;
        for uri in filter["resourceSubscriptions"]
            .as_array()
            .into_iter()
            .flatten()
        {
            self.request("resources/subscribe", json!({"uri": uri}))
                .await
                .result();
        }
        tokio::spawn(async move { client.read(response).await })
    }
}

/// A client that posts to the address that the stream names, and that stream.
pub async fn open_sse(proxy: &Proxy, user: &str) -> (Client, reqwest::Response) {
    let origin = proxy.url.trim_end_matches("/mcp");
    let mut stream = web()
        .get(format!("{origin}/sse"))
        .header("x-mcp-user", user)
        .send()
        .await
        .unwrap();
    let endpoint = next_event(&mut stream).await;
    (
        Client::new(&format!(
            "{origin}{}",
            endpoint.split_once("data: ").unwrap().1.trim()
        )),
        stream,
    )
}

pub async fn next_event(stream: &mut reqwest::Response) -> String {
    let mut event = String::new();
    while !event.ends_with("\n\n") {
        event += str::from_utf8(&stream.chunk().await.unwrap().unwrap()).unwrap();
    }
    event
}
