//! Runs jobs.
//!
//! Each pipeline has one [`Driver`] thread, which takes its jobs in order and alone writes its
//! state. Each connected worker has a [`Session`]. They meet only on the pipeline's [`Board`].

mod attempt;
mod board;
mod buckets;
mod collect;
mod crew;
mod demand;
mod desk;
mod dispatch;
mod driver;
mod gang;
mod layout;
mod residence;
mod resident;
mod roster;
mod session;
mod temporary_directories;
mod turns;
pub mod variables;
mod verify;
mod work;

pub use self::{
    board::{Board, Health, Tally},
    buckets::{JobBucket, Outlet},
    desk::{Desk, Desks},
    driver::Driver,
    roster::News,
    session::Session,
    turns::Turns,
    verify::Verified,
};
