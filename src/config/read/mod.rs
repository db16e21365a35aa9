//! From a file's text to typed values, whatever the keys are: syntax, variables, secrets and problems.

pub mod invalid;
pub mod node;
pub mod problem;
pub mod reader;
pub mod secret;
pub mod sources;
pub mod syntax;
pub mod template;
pub mod values;
pub mod variables;
