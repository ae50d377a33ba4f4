//! The server's async runtimes. They differ in what a panic does: see [`crate::panics`].

use std::io;

use tokio::runtime::{Builder, Runtime};

use crate::panics;

/// Each open upload or download has a thread, mostly asleep.
const MAX_BLOCKING_THREADS: usize = 8192;

pub struct Runtimes {
    /// Runs connections and request handlers. A panic fails one request.
    pub requests: Runtime,
    /// Runs the tasks that last as long as the server. A panic ends the process.
    pub background: Runtime,
}

impl Runtimes {
    pub fn new() -> io::Result<Self> {
        let requests = Builder::new_multi_thread()
            .thread_name("request")
            .on_thread_start(panics::mark_request_thread)
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .enable_all()
            .build()?;
        let background = Builder::new_multi_thread()
            .thread_name("background")
            .worker_threads(1)
            .enable_all()
            .build()?;
        Ok(Self { requests, background })
    }

    /// Runs `accept_loop` on the request runtime, where it spawns its connections. A panic in the
    /// loop itself ends the process.
    pub fn spawn_listener(&self, accept_loop: impl Future<Output = ()> + Send + 'static) {
        let task = self.requests.spawn(accept_loop);
        self.background.spawn(async move {
            if let Err(error) = task.await {
                assert!(error.is_cancelled(), "a listener has ended: {error}");
            }
        });
    }

    /// Cancels all tasks, without waiting for blocking ones.
    pub fn shut_down(self) {
        self.requests.shutdown_background();
        self.background.shutdown_background();
    }
}
