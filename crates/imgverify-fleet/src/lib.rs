//! Looks after many nodes: a [`Watch`] runs on each, and a [`Summary`] judges their reports.
//! Depend on the `imgverify` crate instead: only its API is stable.

mod summary;
mod watch;

#[cfg(feature = "events")]
pub use self::watch::{api_server::ApiError, events::Events};
pub use self::{
    summary::{Summary, read::Reports},
    watch::{
        Watch, follower::Follower, host_mount::HostMount, journal::Update, task::Task,
        triggers::Trigger,
    },
};
