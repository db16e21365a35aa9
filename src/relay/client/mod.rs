//! Who is calling, and what is open with them.

mod caller;
pub mod held;
mod identify;
mod in_flight;
mod known;
mod order;
mod outbox;
mod registry;
mod state;
mod transport;

pub use self::caller::Caller;
pub use self::held::HeldCalls;
pub use self::identify::{Identifier, unsupported_version};
pub use self::in_flight::{InFlight, Output};
pub use self::order::CallOrder;
pub use self::outbox::Outbox;
pub use self::registry::ClientRegistry;
pub use self::state::{CancelHandle, Client, ListDigests};
pub use self::transport::TransportInfo;
