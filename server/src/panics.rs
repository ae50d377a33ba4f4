//! Decides what a panic does.
//!
//! A panic ends the process, because other threads may wait forever for the one that panicked. The
//! exception is a thread that handles requests: there only the request fails, so that one bad request
//! cannot stop the server. Its transaction is discarded, and its locks are released.

use std::cell::Cell;

/// The status with which Rust exits after a panic in the main thread.
const PANIC_EXIT_STATUS: i32 = 101;

thread_local! {
    static IS_PANIC_FATAL: Cell<bool> = const { Cell::new(true) };
}

/// Makes a panic on any thread but a request thread end the process.
pub fn install_panic_hook() {
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        print_panic(info);

        let thread = std::thread::current();
        let thread_name = thread.name().unwrap_or("unnamed");
        let location = info.location().map(ToString::to_string);
        let error = info.payload_as_str();
        if IS_PANIC_FATAL.get() {
            tracing::error!(thread_name, location, error, "exiting because a thread has panicked");
            std::process::exit(PANIC_EXIT_STATUS);
        }
        tracing::error!(location, error, "a request has failed because its handler panicked");
    }));
}

/// Marks the calling thread as one that handles requests.
pub(crate) fn mark_request_thread() {
    IS_PANIC_FATAL.set(false);
}

/// Runs `work` so that a panic in it ends the process, even on a request thread. It is for work that
/// changes shared state outside a transaction.
pub fn run_with_fatal_panics<T>(work: impl FnOnce() -> T) -> T {
    let was_fatal = IS_PANIC_FATAL.replace(true);
    let result = work();
    IS_PANIC_FATAL.set(was_fatal);
    result
}
