use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;

type Notify = Box<dyn Fn() + Send + Sync>;

#[derive(Default)]
pub struct Watchers {
    by_key: Mutex<HashMap<String, HashMap<u64, Notify>>>,
    next_id: AtomicU64,
}

/// Notifications end when this is dropped.
#[must_use]
pub struct Watch {
    watchers: Arc<Watchers>,
    key: String,
    id: u64,
}

impl Watchers {
    pub fn add(self: &Arc<Self>, key: String, notify: Notify) -> Watch {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.by_key.lock().entry(key.clone()).or_default().insert(id, notify);
        Watch { watchers: self.clone(), key, id }
    }

    pub fn notify<'a>(&self, changed: impl Iterator<Item = &'a str>) {
        let by_key = self.by_key.lock();
        let watched: HashSet<_> = changed
            .flat_map(|key| key.match_indices('/').map(|(at, _)| &key[..=at]).chain([key]))
            .filter(|key| by_key.contains_key(*key))
            .collect();
        watched.into_iter().flat_map(|key| by_key[key].values()).for_each(|notify| notify());
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut by_key = self.watchers.by_key.lock();
        if let Some(watchers) = by_key.get_mut(&self.key) {
            watchers.remove(&self.id);
            if watchers.is_empty() {
                by_key.remove(&self.key);
            }
        }
    }
}
