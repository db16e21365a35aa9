//! The tools, prompts and resources whose answers are fixed.

use serde_json::{Value, json};

pub const TOOLS: [&str; 5] = [
    "test_simple_text",
    "test_image_content",
    "test_audio_content",
    "test_embedded_resource",
    "test_multiple_content_types",
];
pub const PROMPTS: [&str; 4] = [
    "test_simple_prompt",
    "test_prompt_with_arguments",
    "test_prompt_with_embedded_resource",
    "test_prompt_with_image",
];
pub const RESOURCES: [&str; 3] = [
    "test://static-text",
    "test://static-binary",
    "test://watched-resource",
];

const PIXEL: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC";
const SILENCE: &str = "UklGRiQAAABXQVZFZm10IBAAAAABAAEAQB8AAEAfAAABAAgAZGF0YQAAAAA=";

pub fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn image() -> Value {
    json!({"type": "image", "data": PIXEL, "mimeType": "image/png"})
}

fn embedded(uri: &Value) -> Value {
    json!({"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "Embedded text."}})
}

pub fn tool(name: &str) -> Option<Vec<Value>> {
    Some(match name {
        "test_simple_text" => vec![text("Plain text.")],
        "test_image_content" => vec![image()],
        "test_audio_content" => {
            vec![json!({"type": "audio", "data": SILENCE, "mimeType": "audio/wav"})]
        }
        "test_embedded_resource" => vec![embedded(&"test://embedded-resource".into())],
        "test_multiple_content_types" => {
            vec![
                text("Three kinds."),
                image(),
                embedded(&"test://mixed-content-resource".into()),
            ]
        }
        _ => return None,
    })
}

pub fn prompt(name: &str, arguments: &Value) -> Vec<Value> {
    match name {
        "test_prompt_with_embedded_resource" => {
            vec![embedded(&arguments["resourceUri"]), text("Read this.")]
        }
        "test_prompt_with_image" => vec![image(), text("Look at this.")],
        _ => vec![text(&format!("The arguments were {arguments}."))],
    }
}

pub fn resource(uri: &str) -> Option<Value> {
    let id = uri
        .strip_prefix("test://template/")
        .and_then(|rest| rest.strip_suffix("/data"));
    Some(match (uri, id) {
        (_, Some(id)) => {
            json!({"uri": uri, "mimeType": "application/json", "text": json!({"id": id}).to_string()})
        }
        ("test://static-binary", _) => json!({"uri": uri, "mimeType": "image/png", "blob": PIXEL}),
        _ if RESOURCES.contains(&uri) => {
            json!({"uri": uri, "mimeType": "text/plain", "text": "Static text."})
        }
        _ => return None,
    })
}
