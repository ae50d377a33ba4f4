//! How many workers a pipeline has needed lately.

use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Demand {
    need: u64,
    /// Greater needs, each with the time that it ended. Older ones are greater.
    past: Vec<(u64, Instant)>,
}

impl Demand {
    pub fn set(&mut self, need: u64, now: Instant) {
        if need < self.need {
            self.past.push((self.need, now));
        }
        self.past.retain(|(past, _)| *past > need);
        self.need = need;
    }

    /// The greatest need of the last `window`, and when it will have left that window.
    pub fn peak(&mut self, window: Duration, now: Instant) -> (u64, Option<Instant>) {
        self.past.retain(|(_, ended)| now.duration_since(*ended) < window);
        self.past
            .first()
            .map_or((self.need, None), |(need, ended)| (*need, ended.checked_add(window)))
    }
}

#[test]
fn the_peak_is_the_greatest_need_within_the_window() {
    use rand::{RngExt, SeedableRng};
    let (start, mut random) = (Instant::now(), rand::rngs::StdRng::seed_from_u64(1));
    let at = |second: usize| start + Duration::from_secs(second as u64);
    let (mut demand, mut needs) = (Demand::default(), Vec::new());
    for second in 0..2000 {
        needs.push(random.random_range(0..12u64));
        demand.set(needs[second], at(second));
        let (peak, until) = demand.peak(Duration::from_secs(5), at(second));
        assert_eq!(Some(&peak), needs[second.saturating_sub(5)..].iter().max());
        assert_eq!(until.is_some_and(|until| until > at(second)), peak > needs[second]);
    }
}
