//! Holds the source to the structure that `docs/architecture.md` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use syn::visit::{self, Visit};
use syn::{ItemUse, UseTree};

/// A path from the crate's root, such as `["relay", "call"]`.
type Path = Vec<String>;

/// What each module of the crate refers to.
struct Source {
    modules: BTreeMap<Path, Module>,
}

#[derive(Default)]
struct Module {
    path: Path,
    text: String,
    /// The full path of each name that a `use` brings in.
    imports: BTreeMap<String, Path>,
    references: BTreeSet<Path>,
}

impl Source {
    fn read() -> Self {
        let root = concat!(env!("CARGO_MANIFEST_DIR"), "/src/");
        let mut modules = BTreeMap::new();
        for entry in walkdir::WalkDir::new(root).into_iter().flatten() {
            let file = &entry.path().to_string_lossy()[root.len()..];
            let Some(stem) = file.strip_suffix(".rs").filter(|stem| *stem != "main") else {
                continue;
            };
            let parts = stem
                .split('/')
                .filter(|part| !["mod", "lib"].contains(part));
            let mut module = Module {
                path: parts.map(String::from).collect(),
                text: fs::read_to_string(entry.path()).expect("the file is readable"),
                ..Module::default()
            };
            module.visit_file(&syn::parse_file(&module.text).expect("the file is valid Rust"));
            modules.insert(module.path.clone(), module);
        }
        Self { modules }
    }

    /// Finds the module that defines an item, by following re-exports.
    fn home_of(&self, item: &[String]) -> Path {
        let is_module = |&length: &usize| self.modules.contains_key(&item[..length]);
        let length = (0..=item.len()).rfind(is_module).unwrap_or(0);
        let module = &self.modules[&item[..length]];
        match item.get(length).and_then(|name| module.imports.get(name)) {
            Some(original) => self.home_of(original),
            None => module.path.clone(),
        }
    }

    /// For each child of `parent`, the other children that it or anything inside it uses.
    fn dependencies_within(&self, parent: &[String]) -> BTreeMap<String, BTreeSet<String>> {
        let child_of = |path: &Path| path.strip_prefix(parent)?.first().cloned();
        let mut dependencies: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for module in self.modules.values() {
            let Some(user) = child_of(&module.path) else {
                continue;
            };
            let homes = module.references.iter().map(|item| self.home_of(item));
            let used = homes.filter_map(|home| child_of(&home));
            let others: Vec<_> = used.filter(|name| *name != user).collect();
            dependencies.entry(user).or_default().extend(others);
        }
        dependencies
    }
}

impl Module {
    /// `None` for a path that doesn't begin with `crate`, `super` or `self`.
    fn absolute(&self, path: &[String]) -> Option<Path> {
        let levels_up = path.iter().take_while(|part| *part == "super").count();
        match path.first()?.as_str() {
            "crate" => Some(path[1..].to_vec()),
            "self" => Some([&self.path, &path[1..]].concat()),
            "super" => Some(
                [
                    &self.path[..self.path.len() - levels_up],
                    &path[levels_up..],
                ]
                .concat(),
            ),
            child if self.text.contains(&format!("mod {child};")) => {
                Some([&self.path, path].concat())
            }
            _ => None,
        }
    }

    fn add_imports(&mut self, mut prefix: Path, tree: &UseTree) {
        match tree {
            UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                self.add_imports(prefix, &path.tree);
            }
            UseTree::Group(group) => {
                for item in &group.items {
                    self.add_imports(prefix.clone(), item);
                }
            }
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => {
                prefix.push(ident.to_string());
                if let Some(item) = self.absolute(&prefix) {
                    self.references.insert(item.clone());
                    if ident != "self" {
                        self.imports.insert(ident.to_string(), item);
                    }
                }
            }
            UseTree::Glob(_) => {}
        }
    }
}

impl Visit<'_> for Module {
    /// The only inline modules are unit tests, which may use anything.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_imports(Path::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let parts: Path = path
            .segments
            .iter()
            .map(|part| part.ident.to_string())
            .collect();
        if parts.len() > 1 {
            self.references.extend(self.absolute(&parts));
        }
        visit::visit_path(self, path);
    }
}

/// A layer is a paragraph of `mod` lines. They are written from the top down.
#[test]
fn a_module_imports_only_from_the_layers_below_it() {
    let source = Source::read();
    for parent in [vec![], vec!["relay".to_owned()]] {
        let layers: Vec<&str> = source.modules[&parent].text.split("\n\n").collect();
        let depth = |name: &str| {
            layers
                .iter()
                .position(|layer| layer.contains(&format!("mod {name};")))
        };
        for (user, used) in source.dependencies_within(&parent) {
            let above: Vec<_> = used
                .iter()
                .filter(|name| depth(name) <= depth(&user))
                .collect();
            assert!(above.is_empty(), "{user} imports from {above:?}");
        }
    }
}

#[test]
fn no_sibling_modules_import_each_other_in_a_circle() {
    let source = Source::read();
    let mut circles = BTreeMap::new();
    for parent in source.modules.keys() {
        // Only a circle is left when the modules at either end of the graph are peeled off.
        let mut left = source.dependencies_within(parent);
        loop {
            let before = left.clone();
            left.retain(|name, used| {
                used.retain(|other| before.contains_key(other));
                !used.is_empty() && before.values().any(|others| others.contains(name))
            });
            if left == before {
                break;
            }
        }
        if !left.is_empty() {
            circles.insert(parent.join("::"), left);
        }
    }
    assert!(circles.is_empty(), "{circles:?}");
}

#[test]
fn only_platform_uses_unix_or_launches_a_process() {
    for module in Source::read().modules.values() {
        if module.path.first().is_some_and(|top| top == "platform") {
            continue;
        }
        for word in ["rustix", "::unix", "process::Command"] {
            assert!(!module.text.contains(word), "{:?} uses {word}", module.path);
        }
    }
}
