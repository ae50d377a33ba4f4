//! What running reads and writes keep from being collected.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;

use super::PackId;
use crate::Root;

#[derive(Default)]
struct Held {
    packs: HashSet<PackId>,
    roots: HashSet<Root>,
    /// A writer may count on any blob in the tail.
    is_writer: bool,
}

#[derive(Default)]
struct Registry {
    next_id: u64,
    open: HashMap<u64, Held>,
    /// While a collection runs: all that was let go since it began, which newer rows may name.
    released: Option<Held>,
}

#[derive(Clone, Default)]
pub(crate) struct Holds(Arc<Mutex<Registry>>);

/// Keeps stored structures readable until it is dropped, even if the rows that name them go.
pub struct Hold {
    holds: Holds,
    id: u64,
}

/// While it lives, nothing that is or was held counts as let go.
pub(crate) struct Cycle(Holds);

impl Registry {
    fn all(&mut self) -> impl Iterator<Item = &mut Held> {
        self.open.values_mut().chain(&mut self.released)
    }
}

impl Holds {
    pub fn open(&self, is_writer: bool) -> Hold {
        let mut registry = self.0.lock();
        registry.next_id += 1;
        let id = registry.next_id;
        registry.open.insert(id, Held { is_writer, ..Held::default() });
        Hold { holds: self.clone(), id }
    }

    /// Called once the tail has moved into these packs.
    pub fn give_to_writers(&self, packs: &[PackId]) {
        self.0.lock().all().filter(|held| held.is_writer).for_each(|held| held.packs.extend(packs));
    }

    pub fn begin_cycle(&self) -> Cycle {
        self.0.lock().released = Some(Held::default());
        Cycle(self.clone())
    }
}

impl Cycle {
    pub fn roots(&self) -> HashSet<Root> {
        self.0.0.lock().all().flat_map(|held| &held.roots).copied().collect()
    }

    pub fn packs(&self) -> HashSet<PackId> {
        self.0.0.lock().all().flat_map(|held| &held.packs).copied().collect()
    }
}

impl Drop for Cycle {
    fn drop(&mut self) {
        self.0.0.lock().released = None;
    }
}

impl Hold {
    fn change<T>(&self, change: impl FnOnce(&mut Held) -> T) -> T {
        change(self.holds.0.lock().open.get_mut(&self.id).expect("only drop takes the entry"))
    }

    /// Call it inside the read of the row that names the root, or while another hold has the root.
    pub fn keep(&self, root: Root) {
        self.change(|held| held.roots.insert(root));
    }

    pub(super) fn keep_pack(&self, pack: PackId) {
        self.change(|held| held.packs.insert(pack));
    }

    pub(super) fn has_pack(&self, pack: PackId) -> bool {
        self.change(|held| held.packs.contains(&pack))
    }

    /// Lets go so that not even the running collection remembers it.
    pub(crate) fn renounce(&self) {
        self.change(std::mem::take);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut registry = self.holds.0.lock();
        if let (Some(held), Some(released)) =
            (registry.open.remove(&self.id), &mut registry.released)
        {
            released.packs.extend(held.packs);
            released.roots.extend(held.roots);
            released.is_writer |= held.is_writer;
        }
    }
}
