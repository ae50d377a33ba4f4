//! Lets only a few sessions move bulk data at a time. A thousand at once would all be slow, hold a
//! buffer each, and leave no CPU for the pulses that keep them alive.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

/// Less than this is moved without a turn.
pub const BULK_BYTES: u64 = 256 << 10;
/// A turn runs out, so that a worker that is not reading holds up no other.
const TURN: Duration = Duration::from_millis(250);

pub struct Turns {
    at_once: usize,
    /// Held by the one that is next.
    queue: Mutex<()>,
    /// When each turn runs out, earliest first.
    taken: Mutex<VecDeque<Instant>>,
    freed: Condvar,
}

pub struct Turn<'a> {
    turns: &'a Turns,
    end: Instant,
}

impl Default for Turns {
    fn default() -> Self {
        let (queue, taken, freed) = Default::default();
        Self {
            at_once: 16.max(4 * std::thread::available_parallelism().map_or(1, usize::from)),
            queue,
            taken,
            freed,
        }
    }
}

impl Turns {
    pub fn take(&self) -> Turn<'_> {
        let (_next, mut taken) = (self.queue.lock(), self.taken.lock());
        while taken.len() >= self.at_once {
            let first_end = taken[0];
            self.freed.wait_until(&mut taken, first_end);
            taken.retain(|end| *end > Instant::now());
        }
        let end = Instant::now() + TURN;
        taken.push_back(end);
        Turn { turns: self, end }
    }
}

impl Turn<'_> {
    /// Waits for another turn if this one has run out.
    pub fn renew(&mut self) {
        if Instant::now() >= self.end {
            *self = self.turns.take();
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut taken = self.turns.taken.lock();
        if let Some(own) = taken.iter().position(|end| *end == self.end) {
            taken.remove(own);
            self.turns.freed.notify_one();
        }
    }
}
