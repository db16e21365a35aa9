//! What one schema's `$id`s and anchors name, and where its `$ref`s lead.
//!
//! A place in the schema is known by its JSON Pointer from the tool's definition.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use url::Url;

/// The base URI of a schema that has no `$id`. Nothing is ever fetched from any such URI.
pub static DEFAULT_BASE: LazyLock<Url> =
    LazyLock::new(|| Url::parse("schema://tool/").expect("this is a URL"));

#[derive(Default)]
pub struct References {
    /// The place of each valid schema.
    pub schemas: HashSet<String>,
    /// The place that each `$id` or anchor names.
    named: HashMap<Url, String>,
    /// The target of each `$ref`, by the place of the schema that has it.
    targets: HashMap<String, Url>,
}

impl References {
    /// Returns false if the name is taken.
    pub fn add_name(&mut self, name: Url, place: &str) -> bool {
        let is_free = !self.named.contains_key(&name);
        self.named.entry(name).or_insert_with(|| place.into());
        is_free
    }

    pub fn add_reference(&mut self, place: &str, target: Url) {
        self.targets.insert(place.into(), target);
    }

    /// The places that are referred to, but were not read as schemas.
    pub fn unread_targets(&self) -> impl Iterator<Item = String> {
        let places = self
            .targets
            .values()
            .filter_map(|target| self.locate(target));
        places.filter(|place| !self.schemas.contains(place))
    }

    /// The places of the schemas whose `$ref` leads nowhere, or only round in a circle.
    pub fn broken(&self, may_leave_schema: bool) -> impl Iterator<Item = &String> {
        let is_broken = move |source: &str, target: &Url| {
            if !self.named.contains_key(&without_fragment(target)) {
                return !may_leave_schema;
            }
            let leads_to_schema = self
                .locate(target)
                .is_some_and(|place| self.schemas.contains(&place));
            !leads_to_schema || self.is_endless(source)
        };
        let broken = self
            .targets
            .iter()
            .filter(move |(source, target)| is_broken(source, target));
        broken.map(|(source, _)| source)
    }

    fn locate(&self, target: &Url) -> Option<String> {
        let fragment = percent_decode_str(target.fragment().unwrap_or_default())
            .decode_utf8()
            .ok()?;
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.named.get(target).cloned();
        }
        let resource = self.named.get(&without_fragment(target))?;
        Some(format!("{resource}{fragment}"))
    }

    /// Whether one `$ref` leads to another without end, starting from `source`.
    fn is_endless(&self, source: &str) -> bool {
        const MAX_STEPS: usize = 32;

        let mut place = source.to_owned();
        for _ in 0..MAX_STEPS {
            match self
                .targets
                .get(&place)
                .and_then(|target| self.locate(target))
            {
                Some(next) => place = next,
                None => return false,
            }
        }
        true
    }
}

pub fn without_fragment(uri: &Url) -> Url {
    let mut uri = uri.clone();
    uri.set_fragment(None);
    uri
}
