//! What the puppet answers. It is strict about its era.

use std::collections::HashMap;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::net::{AddressFamily, SocketType, listen, socket};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{Outlet, Puppet};

const MODERN: &str = "2026-07-28";
const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";

/// Whether the latest `initialize` has declared sampling.
static CAN_SAMPLE: AtomicBool = AtomicBool::new(false);

pub fn outline(text: &str) -> Value {
    let members: HashMap<String, &RawValue> = serde_json::from_str(text).unwrap();
    let member = |key: &str| serde_json::from_str::<Value>(members[key].get()).unwrap();
    let params: HashMap<String, &RawValue> = serde_json::from_str(members["params"].get()).unwrap();
    json!({"id": member("id"), "method": member("method"), "params": {"_meta": params.get("_meta")}})
}

pub fn take_memory(mebibytes: u64) {
    std::hint::black_box(vec![1_u8; (mebibytes << 20) as usize].leak());
}

fn note(method: &str, params: &Value) -> String {
    json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string()
}

fn error(code: i64) -> Value {
    json!({"code": code, "message": "refused"})
}

impl Puppet {
    /// The result as text, or the error.
    pub async fn serve(
        &self,
        method: &str,
        message: &Value,
        headers: &Value,
        outlet: &Outlet,
    ) -> Result<String, Value> {
        let (params, script) = (&message["params"], self.script());
        if self.is_modern()
            != (params["_meta"]["io.modelcontextprotocol/protocolVersion"] == MODERN)
        {
            return Err(error(-32601));
        }
        self.pass(&script["gates"][method]).await;
        if script["diesOf"] == method {
            std::process::exit(9);
        }
        if let Some(code) = script["errors"][method].as_i64() {
            return Err(error(code));
        }
        let listening = json!({"listChanged": true, "subscribe": true});
        let capabilities = json!({"tools": listening, "prompts": {}, "resources": listening, "logging": {}, "tasks": {}});
        let mut result = match method {
            _ if script["results"][method].is_object() => script["results"][method].clone(),
            "initialize" => {
                let can_sample = params["capabilities"]["sampling"].is_object();
                CAN_SAMPLE.store(can_sample, Ordering::Relaxed);
                json!({"protocolVersion": "2025-11-25", "capabilities": capabilities, "instructions": script["instructions"]})
            }
            "server/discover" => {
                json!({"supportedVersions": [MODERN], "capabilities": capabilities, "instructions": script["instructions"]})
            }
            "tools/list" => tools_page(&self.with_current_tools(script.clone(), outlet), params),
            "tools/call" => match params["arguments"]["raw"].as_str() {
                Some(raw) => return Ok(raw.into()),
                None => self.call(params, headers, outlet).await?,
            },
            "prompts/list" => json!({"prompts": [{"name": "greet"}]}),
            "resources/list" => {
                json!({"resources": [{"uri": "note://a", "name": std::process::id().to_string()}]})
            }
            "resources/templates/list" => {
                json!({"resourceTemplates": [{"uriTemplate": "note://day/{n}", "name": "day"}]})
            }
            "resources/read" => {
                json!({"contents": [{"uri": params["uri"], "text": format!("{} {}", script["name"], params["uri"])}]})
            }
            "subscriptions/listen" => {
                let acknowledgement = json!({"_meta": {SUBSCRIPTION: message["id"]}, "notifications": params["notifications"]});
                let _ = outlet.send(note(
                    "notifications/subscriptions/acknowledged",
                    &acknowledgement,
                ));
                self.listeners
                    .lock()
                    .push((outlet.clone(), message["id"].clone()));
                std::future::pending().await
            }
            "tasks/get" | "tasks/cancel" => {
                json!({"taskId": params["taskId"], "status": "working", "seen": params["taskId"]})
            }
            _ => json!({"server": script["name"], "params": params}),
        };
        if self.is_modern() && result.get("resultType").is_none() {
            result["resultType"] = "complete".into();
        }
        Ok(result.to_string())
    }

    /// With `laterTools`, its first listing announces that those are its tools from then on.
    /// `samplingTools` are its tools for a client that can sample.
    fn with_current_tools(&self, mut script: Value, outlet: &Outlet) -> Value {
        static HAS_LISTED: AtomicBool = AtomicBool::new(false);
        if script["samplingTools"].is_array() && CAN_SAMPLE.load(Ordering::Relaxed) {
            script["tools"] = script["samplingTools"].take();
        }
        if script["laterTools"].is_array() {
            match HAS_LISTED.swap(true, Ordering::Relaxed) {
                true => script["tools"] = script["laterTools"].take(),
                false => drop(outlet.send(note("notifications/tools/list_changed", &json!({})))),
            }
        }
        script
    }

    /// Does what the arguments say, in this order. By default the result's text is all that the puppet knows.
    async fn call(&self, params: &Value, headers: &Value, outlet: &Outlet) -> Result<Value, Value> {
        let (orders, script) = (&params["arguments"], self.script());
        for (step, gate) in orders["progress"]
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
        {
            self.pass(gate).await;
            let _ = outlet.send(note(
                "notifications/progress",
                &json!({"progressToken": params["_meta"]["progressToken"], "progress": step}),
            ));
        }
        take_memory(orders["grow"].as_u64().unwrap_or(0));
        let browser = orders["browser"].as_u64().map(|mebibytes| {
            let mut browser = std::process::Command::new(std::env::current_exe().unwrap());
            browser
                .arg(&self.folder)
                .env("ONLY_TAKE", mebibytes.to_string());
            let browser = browser.process_group(0).stdout(Stdio::null()).spawn();
            browser.unwrap().id()
        });
        self.pass(&orders["gate"]).await;
        for level in orders["log"].as_array().into_iter().flatten() {
            let _ = outlet.send(note(
                "notifications/message",
                &json!({"level": level, "data": "logged"}),
            ));
        }
        for _ in 0..orders["flood"].as_u64().unwrap_or(0) {
            let params = json!({"level": "error", "data": "x".repeat(15_000)});
            let _ = outlet.send(note("notifications/message", &params));
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        if let Some(method) = orders["announce"].as_str() {
            for (listener, id) in self.listeners.lock().iter() {
                let meta = if id.is_null() {
                    json!({})
                } else {
                    json!({SUBSCRIPTION: id})
                };
                let mut params = json!({"uri": "note://a", "taskId": "own-id", "_meta": meta});
                if let Some(result) = orders["announced"].get("result") {
                    params["result"] = result.clone();
                }
                let _ = listener.send(note(method, &params));
            }
        }
        if orders["tell"].is_object() {
            self.listeners
                .lock()
                .iter()
                .for_each(|(listener, _)| drop(listener.send(orders["tell"].to_string())));
        }
        let answer = match &orders["ask"] {
            Value::Null => Value::Null,
            _ if params["requestState"] == "asked" => {
                json!({"result": params["inputResponses"]["q"]})
            }
            question if self.is_modern() => {
                return Ok(
                    json!({"resultType": "input_required", "inputRequests": {"q": question}, "requestState": "asked"}),
                );
            }
            question => self.ask(question.clone(), outlet).await,
        };
        if orders["exit"] == true {
            std::process::exit(9);
        }
        orders["write"]
            .as_str()
            .inspect(|path| std::fs::write(path, "data").unwrap());
        let child = (orders["fork"] == true).then(|| {
            std::process::Command::new("sleep")
                .arg("120")
                .stdin(Stdio::null())
                .spawn()
                .unwrap()
                .id()
        });
        let reached: Vec<bool> = orders["reach"]
            .as_array()
            .into_iter()
            .flatten()
            .map(can_reach)
            .collect();
        let known = json!({
            "reached": reached, "browser": browser,
            "server": script["name"], "pid": std::process::id(), "child": child, "params": params, "headers": headers, "answer": answer, "roots": *self.roots.lock(), "cwd": std::env::current_dir().unwrap(), "env": std::env::vars().collect::<HashMap<_, _>>(),
        });
        match (
            &orders["error"],
            &orders["result"],
            orders["bytes"].as_u64(),
        ) {
            (error @ Value::Object(_), ..) => Err(error.clone()),
            (_, result @ Value::Object(_), _) => Ok(result.clone()),
            (.., bytes) => Ok(
                json!({"content": [{"type": "text", "text": bytes.map_or(known.to_string(), |count| "x".repeat(count as usize))}]}),
            ),
        }
    }

    pub async fn ask(&self, mut question: Value, outlet: &Outlet) -> Value {
        let (answer, answered) = oneshot::channel();
        let id = {
            // Small, so that they overlap the proxy's own ids.
            let mut questions = self.questions.lock();
            let id = (1..).find(|id| !questions.contains_key(id)).unwrap();
            questions.insert(id, answer);
            id
        };
        (question["id"], question["jsonrpc"]) = (id.into(), "2.0".into());
        let _ = outlet.send(question.to_string());
        answered.await.unwrap()
    }
}

/// Tries an order such as `["read", "/etc/hosts"]`.
fn can_reach(order: &Value) -> bool {
    let (verb, target) = (order[0].as_str().unwrap(), order[1].as_str().unwrap());
    match verb {
        "read" => std::fs::read(target).is_ok(),
        "write" => std::fs::write(target, "data").is_ok(),
        "connect" => std::net::TcpStream::connect(target).is_ok(),
        "listen" => socket(AddressFamily::INET, SocketType::STREAM, None)
            .and_then(|socket| listen(socket, 1))
            .is_ok(),
        #[cfg(target_os = "linux")]
        "multipath" | "fast-open" => connect_indirectly(verb, target.parse().unwrap()).is_ok(),
        "listen-locally" => std::os::unix::net::UnixListener::bind(target).is_ok(),
        "allocate" => std::hint::black_box(Vec::<u8>::new())
            .try_reserve(target.parse().unwrap())
            .is_ok(),
        "run" => std::process::Command::new("sh")
            .args(["-c", target])
            .stdin(Stdio::null())
            .output()
            .is_ok_and(|output| output.status.success()),
        _ => panic!("the order {order}"),
    }
}

/// Opens a connection in a way that Landlock doesn't check.
#[cfg(target_os = "linux")]
fn connect_indirectly(how: &str, address: std::net::SocketAddr) -> rustix::io::Result<()> {
    use rustix::net::{SendFlags, connect, ipproto, sendto};

    let protocol = (how == "multipath").then_some(ipproto::MPTCP);
    let socket = socket(AddressFamily::INET, SocketType::STREAM, protocol)?;
    let fast_open = SendFlags::from_bits_retain(libc::MSG_FASTOPEN as u32);
    match protocol {
        Some(_) => connect(socket, &address),
        None => sendto(socket, b"\n", fast_open, &address).map(drop),
    }
}

fn tools_page(script: &Value, params: &Value) -> Value {
    let whole = |tool: &Value| {
        if tool.is_string() {
            json!({"name": tool, "inputSchema": {"type": "object"}})
        } else {
            tool.clone()
        }
    };
    let tools: Vec<Value> = script["tools"]
        .as_array()
        .unwrap()
        .iter()
        .map(whole)
        .collect();
    let start = params["cursor"]
        .as_str()
        .and_then(|cursor| cursor.parse().ok())
        .unwrap_or(0);
    let end = script["pageSize"]
        .as_u64()
        .map_or(tools.len(), |size| tools.len().min(start + size as usize));
    let next = script["endlessCursor"]
        .as_str()
        .map(String::from)
        .or((end < tools.len()).then(|| end.to_string()));
    json!({"tools": tools[start..end], "nextCursor": next})
}
