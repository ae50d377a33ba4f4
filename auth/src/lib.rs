//! Who is calling, and what they may do. Tokens and grants are rows of the store.

mod caller;
pub mod grants;
pub mod pipeline_grants;
mod roles;
pub mod tokens;

pub use caller::Caller;
pub use grants::Resource;
pub use roles::{ROLES, Role};
pub use tusk_proto::auth::Permission;

pub const ROOT: &str = "pach:root";
/// Stands for every robot in a grant.
pub const EVERYONE: &str = "allClusterUsers";
