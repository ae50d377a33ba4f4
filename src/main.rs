//! The `tusk` binary: the CLI, the server and the worker.

mod auth;
mod branch;
mod cluster;
mod commit;
mod config;
mod datum;
mod debug;
mod defaults;
mod diff;
mod draw;
mod engine;
mod file;
mod grammar;
mod help;
mod hint;
mod ignore_flags;
mod job;
mod lineage;
mod local_path;
mod logs;
mod merge;
mod metadata;
mod output;
mod pipeline;
mod plan;
mod progress;
mod project;
mod put;
mod reference;
mod repo;
mod run;
mod run_outputs;
mod secret;
mod serve;
mod session;
mod spec_file;
mod specs;
mod stale_output;
mod transaction;
mod upkeep;
mod waiting;
mod worker;

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    tusk_server::install_panic_hook();
    let Err(error) = output::even_if_unread(grammar::run()) else { return ExitCode::SUCCESS };
    output::note(format_args!("{error:#}"));
    hint::for_error(&error).into_iter().for_each(output::note);
    ExitCode::FAILURE
}
