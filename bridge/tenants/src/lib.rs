//! What each tenant may do, and how tenants share the memory and the threads of one process.
//! The scheduler shares the engines' slots.

mod budget;
mod file;
mod keys;
mod policy;
mod threads;

pub use budget::{Budget, Share};
pub use file::PolicyError;
pub use keys::{KeyHash, Keys};
pub use policy::{CurrentPolicy, Policy, Rules};
pub use threads::Threads;
