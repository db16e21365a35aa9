//! Tells which of a tool's parameters are for paths: by name, by schema, or by `pathParameters`.

use std::cell::OnceCell;

use serde_json::Value;

use crate::catalog::Route;
use crate::wire::Json;

/// A name or a description that ends in one of these is that of a path.
const PATH_WORDS: [&str; 13] = [
    "cwd",
    "dir",
    "directories",
    "directory",
    "dirname",
    "filename",
    "filepath",
    "folder",
    "path",
    "pathname",
    "uri",
    "url",
    "workdir",
];
/// These stand for a path only in a name.
const PATH_NAMES: [&str; 9] = [
    "dest",
    "destination",
    "dst",
    "file",
    "repo",
    "repository",
    "root",
    "source",
    "src",
];
/// A description's subject ends at one of these, as in "Path to the file".
const LINKING_WORDS: [&str; 12] = [
    "at", "for", "from", "in", "into", "of", "on", "that", "to", "where", "which", "with",
];

/// These bound the work on a schema that refers to itself.
const MAX_DEPTH: usize = 16;
const MAX_ALTERNATIVES: usize = 64;

pub struct PathParameters<'a> {
    tool: &'a Route,
    /// Most parameters are known by their names, so the schema is seldom parsed.
    definition: OnceCell<Value>,
}

impl<'a> PathParameters<'a> {
    pub fn of(tool: &'a Route) -> Self {
        Self {
            tool,
            definition: OnceCell::new(),
        }
    }

    /// `keys` lead from the arguments to a value. An array's elements count as the array does.
    pub fn contains(&self, keys: &[Json]) -> bool {
        let Some(name) = keys.last().and_then(Json::as_str) else {
            return false;
        };
        is_path_name(&name) || self.is_configured(&name) || self.is_path_in_schema(keys)
    }

    fn is_configured(&self, name: &str) -> bool {
        let globs = &self.tool.server.config.path_parameters;
        globs.matches(name) || globs.matches(&format!("{}.{name}", self.tool.item.own_name))
    }

    fn is_path_in_schema(&self, keys: &[Json]) -> bool {
        if keys.len() > MAX_DEPTH {
            return false;
        }
        let parse = || self.tool.item.definition.decode().unwrap_or_default();
        let root = &self.definition.get_or_init(parse)["inputSchema"];
        let mut schemas = with_alternatives(vec![root], root);
        for key in keys {
            let key = key.as_str().unwrap_or_default();
            let members = schemas.iter().filter_map(|it| it["properties"].get(&*key));
            schemas = with_alternatives(members.collect(), root);
        }
        schemas.into_iter().any(describes_path)
    }
}

/// Adds the schemas that these refer to or combine, and those of their elements.
fn with_alternatives<'a>(mut schemas: Vec<&'a Value>, root: &'a Value) -> Vec<&'a Value> {
    let mut visited = 0;
    while let Some(&schema) = schemas.get(visited) {
        let pointer = schema["$ref"].as_str().and_then(|it| it.strip_prefix('#'));
        schemas.extend(pointer.and_then(|pointer| root.pointer(pointer)));
        schemas.extend(schema.get("items"));
        for keyword in ["allOf", "anyOf", "oneOf"] {
            schemas.extend(schema[keyword].as_array().into_iter().flatten());
        }
        schemas.truncate(MAX_ALTERNATIVES);
        visited += 1;
    }
    schemas
}

fn describes_path(schema: &Value) -> bool {
    let format = schema["format"].as_str().unwrap_or_default();
    let description = schema["description"].as_str().unwrap_or_default();
    let clause = description.split(['.', ',', ':', ';', '(', '\n']).next();
    let mut subject = words(clause.unwrap_or_default());
    if let Some(end) = subject.iter().position(|it| LINKING_WORDS.contains(&&**it)) {
        subject.truncate(end);
    }
    ends_in(&words(format), &PATH_WORDS) || ends_in(&subject, &PATH_WORDS)
}

/// The last word decides: `file_path` is a path, and `file_text` is not.
fn is_path_name(name: &str) -> bool {
    let words = words(name);
    ends_in(&words, &PATH_WORDS) || ends_in(&words, &PATH_NAMES)
}

/// Whether the last word, or the last two joined, are one of `known` or its plural.
fn ends_in(words: &[String], known: &[&str]) -> bool {
    [1, 2].into_iter().any(|count| {
        let end = words[words.len().saturating_sub(count)..].concat();
        known.contains(&&*end) || end.strip_suffix('s').is_some_and(|it| known.contains(&it))
    })
}

/// The words of a sentence, or of a name in snake, kebab or camel case, in lower case.
fn words(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut previous = ' ';
    for letter in text.chars() {
        if letter.is_uppercase() && previous.is_lowercase() {
            spaced.push(' ');
        }
        spaced.push(letter.to_ascii_lowercase());
        previous = letter;
    }
    let words = spaced.split(|letter: char| !letter.is_alphabetic());
    words.filter(|it| !it.is_empty()).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{describes_path, is_path_name};

    #[test]
    fn a_name_is_a_paths_by_its_last_word() {
        let names = "path paths2 outputDir FILE_NAME repo-path baseURL source directories";
        for name in names.split(' ') {
            assert!(is_path_name(name), "{name}");
        }
        for name in "content file_text oldText sourceCode xpath profile name ".split(' ') {
            assert!(!is_path_name(name), "{name}");
        }
    }

    #[test]
    fn a_description_is_a_paths_by_its_subject() {
        let is_path = |text: &str| describes_path(&json!({"description": text}));
        assert!(is_path("Absolute path to the image."));
        assert!(is_path("The output directory (optional)"));
        assert!(!is_path("Text to write to the path"));
        assert!(!is_path("File content"));
    }
}
