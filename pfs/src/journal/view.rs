use std::{collections::BTreeMap, ops::Bound};

use bytes::Bytes;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::index::Index;
use crate::{Error, Result};

/// Changes to rows. `None` deletes.
pub type Rows = BTreeMap<String, Option<Bytes>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Ascending,
    Descending,
}

/// The rows at one moment: the durable ones, under any changes that are not durable yet.
pub struct View<'a> {
    index: &'a Index,
    /// Newest first.
    queued: [Option<&'a Rows>; 2],
    pub(super) own: Rows,
}

pub fn parse<T: DeserializeOwned>(key: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| Error::Damaged(format!("row {key}: {error}")))
}

/// Returns the upper bound of exactly those keys that start with `prefix`.
fn get_prefix_end(prefix: &str) -> Bound<String> {
    let mut end = prefix.to_owned();
    while let Some(last_char) = end.pop() {
        if let Some(next_char) = (last_char..=char::MAX).nth(1) {
            end.push(next_char);
            return Bound::Excluded(end);
        }
    }
    Bound::Unbounded
}

impl<'a> View<'a> {
    pub(super) fn new(index: &'a Index, queued: [Option<&'a Rows>; 2]) -> Self {
        Self { index, queued, own: Rows::new() }
    }

    fn layers(&self) -> impl DoubleEndedIterator<Item = &Rows> {
        [&self.own].into_iter().chain(self.queued.into_iter().flatten())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        match self.layers().find_map(|rows| rows.get(key)) {
            Some(changed) => changed.as_ref().map(|json| parse(key, json)).transpose(),
            None => self.index.get(key)?.map(|json| parse(key, &json)).transpose(),
        }
    }

    /// Up to `limit` rows below `prefix` that come after the key `after` in the given order. Keys are
    /// given and returned without the prefix.
    pub fn page<T: DeserializeOwned>(
        &self,
        prefix: &str,
        after: Option<&str>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<(String, T)>> {
        let (start, end) = (Bound::Included(prefix.to_owned()), get_prefix_end(prefix));
        let range = match (after.map(|after| format!("{prefix}{after}")), order) {
            (None, _) => (start, end),
            (Some(after), Order::Ascending) => (Bound::Excluded(after), end),
            (Some(after), Order::Descending) => (start, Bound::Excluded(after)),
        };
        let changes: Vec<_> =
            self.layers().rev().flat_map(|rows| rows.range(range.clone())).collect();
        let mut rows = self.index.range(range, order, limit.saturating_add(changes.len()))?;
        for (key, value) in changes {
            match value {
                Some(value) => rows.insert(key.clone(), value.clone()),
                None => rows.remove(key),
            };
        }
        let parse =
            |(key, json): (String, Bytes)| Ok((key[prefix.len()..].into(), parse(&key, &json)?));
        match order {
            Order::Ascending => rows.into_iter().take(limit).map(parse).collect(),
            Order::Descending => rows.into_iter().rev().take(limit).map(parse).collect(),
        }
    }

    pub fn all<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<(String, T)>> {
        self.page(prefix, None, Order::Ascending, usize::MAX)
    }

    pub fn values<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<T>> {
        Ok(self.all(prefix)?.into_iter().map(|(_, value)| value).collect())
    }

    pub fn keys(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.all::<IgnoredAny>(prefix)?.into_iter().map(|(key, _)| key).collect())
    }

    pub fn first<T: DeserializeOwned>(&self, prefix: &str, order: Order) -> Result<Option<T>> {
        Ok(self.page(prefix, None, order, 1)?.pop().map(|(_, value)| value))
    }
}

impl super::Journal {
    /// The durable rows below `prefix`, read a page at a time, so that writers go on in between.
    pub fn scan<T: DeserializeOwned>(
        &self,
        prefix: String,
        mut after: Option<String>,
        order: Order,
    ) -> impl Iterator<Item = Result<(String, T)>> {
        // Pages grow, so that a caller who wants few rows pays for few.
        let mut size = Some(8);
        let pages = std::iter::from_fn(move || {
            let limit = size.take()?;
            let page = self.read(|view| view.page::<T>(&prefix, after.as_deref(), order, limit));
            if let Ok(Some((key, _))) = page.as_ref().map(|page| page.get(limit - 1)) {
                (after, size) = (Some(key.clone()), Some(256.min(limit * 4)));
            }
            Some(page)
        });
        itertools::Itertools::flatten_ok(pages)
    }
}
