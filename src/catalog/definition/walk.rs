//! A walk through a JSON value that drops invalid parts, and notes where they were.

use std::fmt::Write;

use crate::wire::Json;

/// Anything deeper counts as invalid, so that neither this walk nor a client's runs out of stack.
const MAX_DEPTH: usize = 128;

#[derive(Default)]
pub struct Walk {
    /// The JSON Pointer of the value that is being looked at.
    pub path: String,
    pub removed: Vec<String>,
    depth: usize,
}

/// What to put in the place of an invalid member or element.
#[derive(Clone, Copy)]
pub enum Gap {
    Nothing,
    /// The schema that allows anything. Its name or position keeps its meaning that way.
    EmptySchema,
}

impl Walk {
    /// Mends each member of an object. Like `mend`, it returns `None` for an invalid value.
    pub fn members(
        &mut self,
        json: &Json,
        gap: Gap,
        mut mend: impl FnMut(&mut Self, &str, &Json) -> Option<Json>,
    ) -> Option<Json> {
        let mut object = json.object()?;
        let removed_before = self.removed.len();
        object.filter_map(|key, value| self.enter(key, gap, |walk| mend(walk, key, &value)));
        let is_changed = self.removed.len() > removed_before;
        Some(if is_changed {
            object.to_json()
        } else {
            json.clone()
        })
    }

    /// Mends each element of an array.
    pub fn elements(
        &mut self,
        json: &Json,
        gap: Gap,
        mut mend: impl FnMut(&mut Self, &Json) -> Option<Json>,
    ) -> Option<Json> {
        let removed_before = self.removed.len();
        let mut kept = Vec::new();
        for (index, element) in json.elements()?.iter().enumerate() {
            kept.extend(self.enter(&index.to_string(), gap, |walk| mend(walk, element)));
        }
        let is_changed = self.removed.len() > removed_before;
        Some(if is_changed {
            Json::array(&kept)
        } else {
            json.clone()
        })
    }

    /// Looks at one part. If the whole part is invalid, only that is noted, and not what was wrong
    /// inside it.
    fn enter(
        &mut self,
        key: &str,
        gap: Gap,
        mend: impl FnOnce(&mut Self) -> Option<Json>,
    ) -> Option<Json> {
        let parent_length = self.path.len();
        let removed_before = self.removed.len();
        if key.contains(['~', '/']) {
            let _ = write!(self.path, "/{}", key.replace('~', "~0").replace('/', "~1"));
        } else {
            self.path.extend(["/", key]);
        }

        self.depth += 1;
        let mended = (self.depth <= MAX_DEPTH).then(|| mend(self)).flatten();
        self.depth -= 1;

        if mended.is_none() {
            self.removed.truncate(removed_before);
            self.removed.push(self.path.clone());
        }
        self.path.truncate(parent_length);
        match gap {
            Gap::Nothing => mended,
            Gap::EmptySchema => mended.or(Some(Json::EMPTY_OBJECT)),
        }
    }
}
