//! Table tests of each check, on a small inventory. They need no root and no disk.

mod containers;
mod images;
mod snapshots;
mod starts;
mod store;
mod table;
