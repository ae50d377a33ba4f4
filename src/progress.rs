//! Progress on stderr. Nothing is drawn unless that is a terminal, nor for work that is quick.

use std::{
    cell::Cell,
    io::{IsTerminal, stderr},
    time::{Duration, Instant},
};

use indicatif::{BinaryBytes, ProgressBar, ProgressStyle};

const REDRAW: Duration = Duration::from_millis(150);

pub struct Meter {
    bar: Option<ProgressBar>,
    verb: &'static str,
    drawn: Cell<Instant>,
    done: Cell<(u64, u64)>,
}

impl Meter {
    pub fn new(verb: &'static str, is_wanted: bool) -> Self {
        let style = || {
            ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}")
                .expect("the template is valid")
        };
        let bar = (is_wanted && stderr().is_terminal())
            .then(|| ProgressBar::new_spinner().with_style(style()));
        Self { bar, verb, drawn: Instant::now().into(), done: Cell::default() }
    }

    /// Asks for the message only when it is time to draw one.
    pub fn show(&self, message: impl FnOnce() -> String) {
        if let Some(bar) = self.bar.as_ref().filter(|_| self.drawn.get().elapsed() >= REDRAW) {
            bar.set_message(message());
            bar.tick();
            self.drawn.set(Instant::now());
        }
    }

    pub fn add(&self, files: u64, bytes: u64) {
        self.done.update(|done| (done.0 + files, done.1 + bytes));
        let (files, bytes) = self.done.get();
        self.show(|| {
            format!("{} {}, {}", self.verb, crate::output::count(files, "file"), BinaryBytes(bytes))
        });
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
