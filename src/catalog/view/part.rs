//! What one profile is served of a section. It takes a byte for each item.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use super::section::Section;
use super::{Route, ToolFilter};
use crate::catalog::OwnTool;
use crate::catalog::served::LeftOut;
use crate::config::Profile;
use crate::wire::ListKind;

pub struct Part {
    /// A hidden tool is in it too, and still holds its name.
    pub section: Arc<Section>,
    /// For each of the section's items.
    hidden: Box<[Option<Hidden>]>,
    digest: OnceLock<Option<u64>>,
}

/// Why a profile isn't served a tool.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
enum Hidden {
    #[strum(serialize = "the profile hides it")]
    Filtered,
    #[strum(serialize = "the profile is read-only, and it has no readOnlyHint")]
    MayWrite,
    #[strum(serialize = "one of the proxy's own tools has this name")]
    NameTaken,
}

impl Part {
    pub fn new(section: Arc<Section>, kind: ListKind, profile: &Profile) -> Arc<Self> {
        let hide = |route| match kind {
            ListKind::Tools => reason_to_hide(route, profile),
            _ => None,
        };
        Arc::new(Self {
            hidden: section.routes.iter().map(hide).collect(),
            section,
            digest: OnceLock::new(),
        })
    }

    pub fn is_served(&self, position: usize) -> bool {
        self.hidden[position].is_none()
    }

    pub fn find(&self, name: &str) -> Option<&Route> {
        let position = self.section.position(name)?;
        self.is_served(position)
            .then(|| &self.section.routes[position])
    }

    /// The served items that pass a filter, each with its position in the section.
    pub fn matching<'a>(
        &'a self,
        filter: Option<&'a ToolFilter>,
    ) -> impl Iterator<Item = (usize, &'a Route)> + Clone {
        let routes = self.section.routes.iter().enumerate();
        routes.filter(move |(position, route)| {
            self.is_served(*position) && filter.is_none_or(|filter| route.passes(filter))
        })
    }

    pub fn routes(&self) -> impl Iterator<Item = &Route> + Clone {
        self.matching(None).map(|(_, route)| route)
    }

    pub fn left_out(&self) -> impl Iterator<Item = LeftOut> {
        let tools = self.section.routes.iter().zip(&self.hidden);
        let hidden = tools.filter_map(|(route, why)| {
            why.map(|why| LeftOut {
                name: route.item.own_name.clone(),
                reason: <&str>::from(why).into(),
                is_fault: why == Hidden::NameTaken,
            })
        });
        self.section.left_out.iter().cloned().chain(hidden)
    }

    /// A hash of the definitions, or `None` if there are none.
    pub fn digest(&self) -> Option<u64> {
        *self.digest.get_or_init(|| self.digest_of_matching(None))
    }

    pub fn digest_of_matching(&self, filter: Option<&ToolFilter>) -> Option<u64> {
        let mut hasher = None;
        for (_, route) in self.matching(filter) {
            let hasher = hasher.get_or_insert_with(DefaultHasher::new);
            route.item.definition.hash(hasher);
        }
        hasher.map(|hasher| hasher.finish())
    }
}

fn reason_to_hide(tool: &Route, profile: &Profile) -> Option<Hidden> {
    let allowed = profile.allow_tools.as_ref();
    if allowed.is_some_and(|globs| !tool.is_allowed_by(globs)) || tool.matches(&profile.deny_tools)
    {
        Some(Hidden::Filtered)
    } else if profile.read_only && !tool.is_read_only() {
        Some(Hidden::MayWrite)
    } else if !profile.search && OwnTool::named(profile, &tool.item.name).is_some() {
        Some(Hidden::NameTaken)
    } else {
        None
    }
}
