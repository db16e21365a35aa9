//! Mends a tool's JSON Schema. It knows the keywords of draft 7 and of 2020-12.
//!
//! A schema is only ever loosened, so that a client never refuses a value that the server allows.

use std::collections::HashSet;

use url::Url;

use super::keywords::{ANNOTATIONS, is_refused_by_ajv, is_valid_plain_keyword};
use super::pattern;
use super::references::{DEFAULT_BASE, References, without_fragment};
use super::walk::{Gap, Walk};
use crate::wire::{Json, Object};

/// Each removal can break references, which takes another pass. A schema that needs more is invalid.
const MAX_PASSES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Input,
    /// The TypeScript SDK compiles this schema with Ajv while it lists, so Ajv's rules apply too.
    Output,
}

/// Returns `None` if the value can't be made a schema for this role.
pub fn mend(walk: &mut Walk, role: Role, root: &Json) -> Option<Json> {
    let root_type = root.object()?.get("type");
    if role == Role::Input && root_type?.as_str()? != "object" {
        return None;
    }

    let mut mender = Mender {
        role,
        root: walk.path.clone(),
        has_references: root.text().contains("$ref"),
        references: References::default(),
        referred_to: HashSet::new(),
        broken: HashSet::new(),
    };
    let mut schema = root.clone();
    for _ in 0..MAX_PASSES {
        let removed_before = walk.removed.len();
        mender.references = References::default();
        schema = mender.schema(walk, &DEFAULT_BASE, &schema)?;
        let is_changed = walk.removed.len() > removed_before;
        if !mender.has_references || (!is_changed && mender.are_references_sound()) {
            return Some(schema);
        }
    }
    None
}

struct Mender {
    role: Role,
    /// The place of the whole schema.
    root: String,
    has_references: bool,
    /// What this pass has found.
    references: References,
    /// The places under unknown keywords that a `$ref` leads to, and that are therefore schemas.
    referred_to: HashSet<String>,
    /// The places of the schemas whose `$ref` is to be removed.
    broken: HashSet<String>,
}

/// The schema that a keyword stands in.
struct Parent<'a> {
    keywords: &'a Object,
    place: &'a str,
    base: &'a Url,
    has_valid_id: bool,
}

impl Mender {
    /// If they are not, it notes what the next pass must do.
    fn are_references_sound(&mut self) -> bool {
        let known = self.referred_to.len();
        self.referred_to.extend(self.references.unread_targets());
        if self.referred_to.len() > known {
            return false;
        }
        let may_leave_schema = self.role == Role::Input;
        self.broken = self.references.broken(may_leave_schema).cloned().collect();
        self.broken.is_empty()
    }

    fn schema(&mut self, walk: &mut Walk, base: &Url, json: &Json) -> Option<Json> {
        let keywords = match json.text() {
            "true" | "false" => None,
            _ => Some(json.object()?),
        };
        let place = walk.path.clone();
        if self.has_references {
            self.references.schemas.insert(place.clone());
        }
        let Some(keywords) = keywords else {
            return Some(json.clone());
        };

        let id = self.add_id(&keywords, &place, base);
        let own_base = id.as_ref().map(without_fragment);
        let parent = Parent {
            keywords: &keywords,
            place: &place,
            base: own_base.as_ref().unwrap_or(base),
            has_valid_id: id.is_some(),
        };
        if place == self.root {
            self.references.add_name(parent.base.clone(), &place);
        }
        walk.members(json, Gap::Nothing, |walk, keyword, value| {
            self.keyword(walk, &parent, keyword, value)
        })
    }

    fn keyword(
        &mut self,
        walk: &mut Walk,
        parent: &Parent,
        keyword: &str,
        value: &Json,
    ) -> Option<Json> {
        let base = parent.base;
        let keep_if = |is_valid: bool| is_valid.then(|| value.clone());
        match keyword {
            // The names that a dropped pattern allowed must not become additional ones.
            "additionalProperties" | "unevaluatedProperties" if self.loses_a_pattern(parent) => {
                None
            }
            "items" if value.is_array() => self.schema_list(walk, base, value),
            "items"
            | "additionalItems"
            | "unevaluatedItems"
            | "contains"
            | "additionalProperties"
            | "unevaluatedProperties"
            | "propertyNames"
            | "then"
            | "else"
            | "contentSchema" => self.schema(walk, base, value),
            "allOf" | "anyOf" | "prefixItems" => self.schema_list(walk, base, value),
            "not" | "if" => unless_loosened(walk, |walk| self.schema(walk, base, value)),
            "oneOf" => unless_loosened(walk, |walk| self.schema_list(walk, base, value)),
            // Ajv takes a member named `$id` for the id of these two maps themselves.
            "$defs" | "dependentSchemas" if self.role == Role::Output => {
                let others = walk.members(value, Gap::Nothing, |_, name, schema| {
                    (name != "$id").then(|| schema.clone())
                })?;
                self.schema_map(walk, base, &others)
            }
            "properties" | "$defs" | "definitions" | "dependentSchemas" => {
                self.schema_map(walk, base, value)
            }
            "patternProperties" => walk.members(value, Gap::Nothing, |walk, pattern, schema| {
                self.is_pattern(pattern)
                    .then(|| self.schema(walk, base, schema))?
            }),
            "dependencies" => walk.members(value, Gap::Nothing, |walk, _, dependency| {
                names(walk, dependency).or_else(|| self.schema(walk, base, dependency))
            }),
            "dependentRequired" => {
                walk.members(value, Gap::Nothing, |walk, _, list| names(walk, list))
            }
            "required" => names(walk, value),
            "pattern" => keep_if(self.is_pattern(&value.as_str()?)),
            "$id" => keep_if(parent.has_valid_id),
            "$anchor" | "$dynamicAnchor" => keep_if(self.add_anchor(parent, &value.as_str()?)),
            "$ref" => keep_if(self.add_reference(parent, &value.as_str()?)),
            _ if self.role == Role::Output
                && is_refused_by_ajv(parent.keywords, keyword, value) =>
            {
                None
            }
            _ => match is_valid_plain_keyword(keyword, value) {
                Some(is_valid) => keep_if(is_valid),
                None => self.unknown(walk, base, value),
            },
        }
    }

    fn schema_map(&mut self, walk: &mut Walk, base: &Url, json: &Json) -> Option<Json> {
        walk.members(json, Gap::EmptySchema, |walk, _, schema| {
            self.schema(walk, base, schema)
        })
    }

    fn schema_list(&mut self, walk: &mut Walk, base: &Url, json: &Json) -> Option<Json> {
        walk.elements(json, Gap::EmptySchema, |walk, schema| {
            self.schema(walk, base, schema)
        })
    }

    /// A value under an unknown keyword is kept, but it may hold schemas that a `$ref` leads to.
    /// Ajv also looks there for names.
    fn unknown(&mut self, walk: &mut Walk, base: &Url, json: &Json) -> Option<Json> {
        let is_named = |object: Object| {
            ["$id", "$anchor", "$dynamicAnchor"]
                .iter()
                .any(|key| object.has(key))
        };
        if self.referred_to.contains(&walk.path)
            || (self.role == Role::Output && json.object().is_some_and(is_named))
        {
            return self.schema(walk, base, json);
        }
        walk.members(json, Gap::Nothing, |walk, _, value| {
            self.unknown(walk, base, value)
        })
        .or_else(|| {
            walk.elements(json, Gap::Nothing, |walk, value| {
                self.unknown(walk, base, value)
            })
        })
        .or_else(|| Some(json.clone()))
    }

    fn is_pattern(&self, text: &str) -> bool {
        match self.role {
            Role::Input => pattern::is_valid(text),
            Role::Output => pattern::is_portable(text),
        }
    }

    fn loses_a_pattern(&self, parent: &Parent) -> bool {
        let Some(patterns) = parent.keywords.get("patternProperties") else {
            return false;
        };
        patterns.object().is_none_or(|patterns| {
            patterns.entries().any(|(pattern, schema)| {
                let is_schema = schema.is_object() || schema.decode::<bool>().is_some();
                !is_schema || !self.is_pattern(pattern)
            })
        })
    }

    /// Returns a schema's `$id`, if it has one that is valid and not taken.
    fn add_id(&mut self, keywords: &Object, place: &str, base: &Url) -> Option<Url> {
        let id = keywords.str("$id")?;
        let id = base.join(id.trim_end_matches('#')).ok()?;
        let is_bad_urn = id.scheme() == "urn" && !id.path().contains(':');
        let is_meta_schema = id.host_str() == Some("json-schema.org");
        let is_hidden = self.is_hidden_from_ajv(place) && place != self.root;
        let is_hidden_anchor = id.fragment().is_some() && self.is_hidden_from_ajv(place);
        let is_valid = !is_bad_urn && !is_meta_schema && !is_hidden && !is_hidden_anchor;
        (is_valid && self.references.add_name(id.clone(), place)).then_some(id)
    }

    fn add_anchor(&mut self, parent: &Parent, name: &str) -> bool {
        let is_valid = name
            .starts_with(|letter: char| letter.is_ascii_alphabetic() || letter == '_')
            && name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
        let mut anchor = parent.base.clone();
        anchor.set_fragment(Some(name));
        is_valid
            && (self.is_hidden_from_ajv(parent.place)
                || self.references.add_name(anchor, parent.place))
    }

    /// Whether a name that is given at this place can't be referred to.
    fn is_hidden_from_ajv(&self, place: &str) -> bool {
        self.role == Role::Output && (place == self.root || place.contains("/prefixItems/"))
    }

    fn add_reference(&mut self, parent: &Parent, target: &str) -> bool {
        // Ajv recurses without end on a subschema that has both.
        let is_beside_id =
            self.role == Role::Output && parent.has_valid_id && parent.place != self.root;
        let is_hex = |digits: &str| digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let is_well_escaped = target
            .split('%')
            .skip(1)
            .all(|rest| rest.get(..2).is_some_and(is_hex));
        let Ok(target) = parent.base.join(target) else {
            return false;
        };
        if is_beside_id || !is_well_escaped || self.broken.contains(parent.place) {
            return false;
        }
        self.references.add_reference(parent.place, target);
        true
    }
}

/// For `not`, `if` and `oneOf`, where a looser subschema can make the whole stricter. Such a keyword
/// is removed as a whole instead.
fn unless_loosened(walk: &mut Walk, mend: impl FnOnce(&mut Walk) -> Option<Json>) -> Option<Json> {
    let removed_before = walk.removed.len();
    let mended = mend(walk)?;
    let is_annotation = |place: &String| {
        place
            .rsplit('/')
            .next()
            .is_some_and(|keyword| ANNOTATIONS.contains(&keyword))
    };
    walk.removed[removed_before..]
        .iter()
        .all(is_annotation)
        .then_some(mended)
}

/// Mends a list of property names.
fn names(walk: &mut Walk, json: &Json) -> Option<Json> {
    walk.elements(json, Gap::Nothing, |_, name| {
        name.is_string().then(|| name.clone())
    })
}
