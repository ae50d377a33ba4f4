//! Glob patterns with capture groups, translated to a regular expression.

use std::ops::Bound;

use fancy_regex::Regex;

use crate::{
    Error, Result,
    blobs::Source,
    path,
    tree::{self, Change, Item, Tree},
};

const MAX_BYTES: usize = 4096;
const MAX_NESTING: usize = 16;
const SPECIAL: &[char] = &['*', '?', '[', '{', '(', '\\', '!', '@', '+'];

pub struct Glob {
    /// Cleaned, so the root's is empty.
    pattern: String,
    regex: Regex,
    /// The most slashes that a match can have, which tells where a walk can stop.
    max_depth: usize,
}

impl Glob {
    pub fn new(pattern: &str) -> Result<Self> {
        if pattern.len() > MAX_BYTES {
            return Err(Error::Invalid(format!("a glob can be at most {MAX_BYTES} bytes long")));
        }
        let invalid = |why: String| Error::Invalid(format!("glob {pattern:?} is invalid: {why}"));
        let cleaned = path::clean(pattern);
        let mut parser = Parser { rest: &cleaned, regex: "(?s)^".into() };
        let max_depth = parser.sequence(&[], 0).map_err(invalid)?;
        let regex =
            Regex::new(&(parser.regex + "$")).map_err(|error| invalid(error.to_string()))?;
        Ok(Self { pattern: cleaned, regex, max_depth })
    }

    /// The pattern in its clean form.
    pub fn as_str(&self) -> &str {
        if self.pattern.is_empty() { "/" } else { &self.pattern }
    }

    fn gave_up(&self, path: &str) -> Error {
        Error::Invalid(format!(
            "glob {:?} takes too long to match {path}; simplify it",
            self.pattern
        ))
    }

    pub fn matches(&self, path: &str) -> Result<bool> {
        self.regex.is_match(path.trim_end_matches('/')).map_err(|_| self.gave_up(path))
    }

    /// Fills in `$1`, `${1}` and `$$` from the match on `path`.
    pub fn expand(&self, template: &str, path: &str) -> Result<String> {
        if template.is_empty() {
            return Ok(String::new());
        }
        let subject = path.trim_end_matches('/');
        let captures = self.regex.captures(subject).map_err(|_| self.gave_up(path))?;
        let mut expanded = String::new();
        let mut rest = template;
        while let Some((before, after)) = rest.split_once('$') {
            expanded.push_str(before);
            rest = match group_number(after) {
                Some((group, after)) => {
                    expanded
                        .extend(captures.as_ref().and_then(|all| Some(all.get(group)?.as_str())));
                    after
                }
                None => {
                    expanded.push('$');
                    after.strip_prefix('$').unwrap_or(after)
                }
            };
        }
        Ok(expanded + rest)
    }

    fn literal_start(&self) -> &str {
        self.pattern.split(SPECIAL).next().unwrap_or_default()
    }

    fn can_match_below(&self, directory: &str) -> bool {
        directory.matches('/').count() <= self.max_depth
    }

    /// The matches in a tree, in path order and from `lower` on.
    pub fn matches_in<'a>(
        &'a self,
        source: &'a dyn Source,
        root: Tree,
        lower: &str,
    ) -> impl Iterator<Item = Result<(String, Item)>> + use<'a> {
        let literal = self.literal_start();
        let (own, below) =
            if self.pattern.is_empty() { (root, Tree::default()) } else { (Tree::default(), root) };
        let own = Item::of_tree(own).filter(|_| lower <= "/").map(|item| Ok(("/".into(), item)));
        let walk = tree::walk(source, "/", below)
            .from(Bound::Included(literal.max(lower)))
            .entering(|directory| self.can_match_below(directory));
        let candidates = walk.take_while(move |found| {
            found.as_ref().map_or(true, |(path, _)| path.starts_with(literal))
        });
        own.into_iter().chain(candidates.filter_map(|found| {
            found.and_then(|found| Ok(self.matches(&found.0)?.then_some(found))).transpose()
        }))
    }

    /// The matching paths that differ between two trees, in path order. Only directories that
    /// differ and can hold a match are read.
    pub fn changes<'a>(
        &'a self,
        source: &'a dyn Source,
        old: Tree,
        new: Tree,
    ) -> Result<impl Iterator<Item = Result<Change>> + 'a> {
        let (directory, name) = self.literal_start().rsplit_once('/').unwrap_or_default();
        let [old, new] = [old, new].map(|root| tree::directory(source, root, directory));
        let (old, new) = (old?, new?);
        let root = (self.pattern.is_empty() && old != new)
            .then(|| Ok(Change::of_directory("/", old, new)));
        let below = (!self.pattern.is_empty()).then(|| {
            tree::diff(source, &format!("{directory}/"), old, new)
                .named(name)
                .entering(|directory| self.can_match_below(directory))
        });
        let matching = below.into_iter().flatten().filter_map(|change| {
            change.and_then(|change| Ok(self.matches(&change.path)?.then_some(change))).transpose()
        });
        Ok(root.into_iter().chain(matching))
    }
}

/// Reads `1` or `{1}` from the start of `text`.
fn group_number(text: &str) -> Option<(usize, &str)> {
    let (digits, rest) = match text.strip_prefix('{') {
        Some(braced) => braced.split_once('}')?,
        None => text.split_at(text.bytes().take_while(u8::is_ascii_digit).count()),
    };
    Some((digits.parse().ok()?, rest))
}

struct Parser<'a> {
    rest: &'a str,
    regex: String,
}

/// Each step returns the most slashes that its part can match, or why the pattern is wrong.
type Parsed = Result<usize, String>;

impl Parser<'_> {
    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Option<char> {
        let next = self.rest.chars().next()?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    fn emit(&mut self, regex: &str, slashes: usize) -> usize {
        self.regex.push_str(regex);
        slashes
    }

    fn literal(&mut self, character: char) -> usize {
        self.emit(&format!("\\x{{{:x}}}", u32::from(character)), usize::from(character == '/'))
    }

    fn sequence(&mut self, until: &[char], nesting: usize) -> Parsed {
        if nesting > MAX_NESTING {
            return Err(format!("its brackets nest more than {MAX_NESTING} deep"));
        }
        let mut slashes = 0usize;
        while !self.rest.starts_with(until)
            && let Some(next) = self.next()
        {
            slashes = slashes.saturating_add(match next {
                '*' if self.eat("*") => self.emit(".*", usize::MAX),
                '*' | '+' | '?' | '@' | '!' if self.eat("(") => self.group(next, nesting)?,
                '(' => self.group('@', nesting)?,
                '*' => self.emit("[^/]*", 0),
                '?' => self.emit("[^/]", 0),
                '{' => self.alternatives(['{', ',', '}'], nesting)?,
                '[' => self.class()?,
                ')' => return Err("a `)` has no `(`; write `\\)` for the character".into()),
                '\\' => self.next().map(|next| self.literal(next)).ok_or("it ends in a `\\`")?,
                _ => self.literal(next),
            });
        }
        Ok(slashes)
    }

    fn alternatives(&mut self, [open, separator, close]: [char; 3], nesting: usize) -> Parsed {
        let mut slashes = self.emit("(?:", 0);
        loop {
            slashes = slashes.max(self.sequence(&[separator, close], nesting + 1)?);
            match self.next() {
                Some(next) if next == separator => self.emit("|", 0),
                Some(_) => return Ok(self.emit(")", slashes)),
                None => return Err(unclosed(open)),
            };
        }
    }

    fn group(&mut self, kind: char, nesting: usize) -> Parsed {
        self.emit(if kind == '!' { "((?!" } else { "(" }, 0);
        let slashes = self.alternatives(['(', '|', ')'], nesting)?;
        let repeated = if slashes == 0 { 0 } else { usize::MAX };
        let ends_pattern = self.rest.chars().all(|next| next == ')' || next == '}');
        Ok(match kind {
            '!' if ends_pattern => self.emit("$)[^/]*)", 0),
            '!' => self.emit(")[^/]*)", 0),
            '*' => self.emit("*)", repeated),
            '+' => self.emit("+)", repeated),
            '?' => self.emit("?)", slashes),
            _ => self.emit(")", slashes),
        })
    }

    fn class(&mut self) -> Parsed {
        let negated = self.eat("!") || self.eat("^");
        self.emit(if negated { "[^" } else { "[" }, 0);
        let start = self.regex.len();
        loop {
            let is_first = self.regex.len() == start;
            match self.next().ok_or_else(|| unclosed('['))? {
                ']' if !is_first => return Ok(self.emit("]", 1)),
                '[' if self.eat(":") => {
                    let (name, rest) = self.rest.split_once(":]").ok_or_else(|| unclosed('['))?;
                    let known = "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit";
                    if !known.split(' ').any(|class| class == name) {
                        return Err(format!("`[:{name}:]` is not a character class"));
                    }
                    self.rest = rest;
                    self.emit(&format!("[:{name}:]"), 0)
                }
                '-' if !is_first && !self.rest.starts_with(']') => self.emit("-", 0),
                '\\' => self.next().map(|next| self.literal(next)).ok_or_else(|| unclosed('['))?,
                next => self.literal(next),
            };
        }
    }
}

fn unclosed(open: char) -> String {
    format!("a `{open}` is never closed; write `\\{open}` for the character")
}
