//! Edits that make what a server names lead back to the same thing when the client sends it again.

mod links;
mod mount;
mod task_ids;

pub use self::links::{LinkRewriter, SeenLinks, Sighting};
pub use self::mount::Mount;
pub use self::task_ids::{OpenedTaskId, TaskIds};
