//! The parameter `search`, which narrows a list.

/// Words that must all occur, in any letter case.
pub struct Search(Vec<String>);

impl Search {
    pub fn new(given: Option<&str>) -> Self {
        let given = given.unwrap_or_default();
        Self(given.split_whitespace().map(str::to_lowercase).collect())
    }

    /// `text` is called only if there are words to look for.
    pub fn matches(&self, text: impl FnOnce() -> String) -> bool {
        if self.0.is_empty() {
            return true;
        }
        let text = text().to_lowercase();
        self.0.iter().all(|word| text.contains(word))
    }
}
