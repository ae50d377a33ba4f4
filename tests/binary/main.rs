//! Tests of the real `tusk` binary, driven through a shell as a user would.

mod access;
mod bad_input;
mod cases;
mod commits;
mod cost;
mod faults;
mod files;
mod formats;
mod habits;
mod harness;
mod history;
mod inputs;
mod jobs;
mod leaks;
mod limits;
mod model;
mod operating;
mod pipelines;
mod projects;
mod restart;
mod rules;
mod run;
mod secrets;
mod upkeep;
mod urls;
mod workers;
