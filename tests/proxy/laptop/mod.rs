//! The commands, the background proxy and `import`.

mod background;
mod cli;
mod import;
mod import_undo;
mod projects;
mod restart;
mod windows;
mod wrapped;
