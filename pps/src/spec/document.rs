//! YAML as a tree that remembers lines, and each scalar's own spelling.

use std::collections::HashMap;

use granit_parser::{Event, Parser, ScalarStyle};

use itertools::Itertools;

use super::{MAX_FILE_BYTES, SpecError};

const MAX_DEPTH: usize = 64;
/// What a file may grow to when its aliases are written out.
const MAX_EXPANDED_BYTES: usize = 4 * MAX_FILE_BYTES;

#[derive(Clone)]
pub struct Node {
    pub line: usize,
    pub value: Value,
}

#[derive(Clone)]
pub enum Value {
    Null,
    Scalar { text: String, quoted: bool },
    List(Vec<Node>),
    Map(Vec<Pair>),
}

#[derive(Clone)]
pub struct Pair {
    pub key: String,
    pub line: usize,
    pub node: Node,
}

impl Node {
    /// A list's items, nothing for an empty document, or else the node itself.
    pub fn into_items(self) -> Vec<Node> {
        match self.value {
            Value::List(items) => items,
            Value::Null => Vec::new(),
            _ => vec![self],
        }
    }

    /// About how much memory the node takes, and how deep it nests.
    fn measure(&self) -> (usize, usize) {
        let add = |(bytes, depth): (usize, usize), (more, below): (usize, usize)| {
            (bytes + more, depth.max(below + 1))
        };
        let own = (size_of::<Pair>(), 0);
        match &self.value {
            Value::Null => own,
            Value::Scalar { text, .. } => (own.0 + text.len(), 0),
            Value::List(items) => items.iter().map(Node::measure).fold(own, add),
            Value::Map(pairs) => pairs
                .iter()
                .map(|pair| add((pair.key.len(), 0), pair.node.measure()))
                .fold(own, add),
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, granit_parser::StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    copied_bytes: usize,
}

/// Where each JSON value ends, if the text is nothing but such values, as `jq` and `pachctl` print them.
fn json_ends(text: &str) -> Option<Vec<usize>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<serde::de::IgnoredAny>();
    std::iter::from_fn(|| Some(values.next()?.ok().map(|_| values.byte_offset()))).collect()
}

pub fn parse(text: &str) -> Result<Vec<Node>, SpecError> {
    let text = text.trim_start_matches('\u{feff}');
    let Some(ends) = json_ends(text).filter(|ends| ends.len() > 1) else { return parse_yaml(text) };
    // As one list, in which each keeps its line.
    let values = [0].into_iter().chain(ends).tuple_windows().map(|(start, end)| &text[start..end]);
    parse_yaml(&format!("[{}]", itertools::join(values, ",")))
}

fn parse_yaml(text: &str) -> Result<Vec<Node>, SpecError> {
    let mut reader =
        Reader { parser: Parser::new_from_str(text), anchors: HashMap::new(), copied_bytes: 0 };
    let mut documents = Vec::new();
    while let Some((event, _)) = reader.event()? {
        if let Event::DocumentStart { .. } = event {
            documents.extend(reader.node(0)?);
        }
    }
    Ok(documents)
}

impl<'a> Reader<'a> {
    fn event(&mut self) -> Result<Option<(Event<'a>, usize)>, SpecError> {
        let is_content = |next: &Result<(Event, _), _>| {
            !matches!(next, Ok((Event::Comment { .. } | Event::Anchor { .. }, _)))
        };
        match self.parser.find(is_content).transpose() {
            Ok(next) => Ok(next.map(|(event, span)| (event, span.start.line()))),
            Err(error) => Err(SpecError::new("", format!("syntax error: {}", error.info()))
                .at(error.marker().line())),
        }
    }

    /// The next node, or `None` at the end of the list or map around it.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, SpecError> {
        let Some((event, line)) = self.event()? else { return Ok(None) };
        if depth > MAX_DEPTH {
            return Err(too_deep(line));
        }
        let (value, anchor) = match event {
            Event::Scalar {
                value: text,
                style: ScalarStyle::Plain { .. },
                anchor_id: anchor,
                tag: None,
                ..
            } if matches!(&*text, "" | "~" | "null" | "Null" | "NULL") => (Value::Null, anchor),
            Event::Scalar { value: text, style, anchor_id: anchor, tag, .. } => (
                Value::Scalar {
                    text: text.into(),
                    quoted: !matches!(style, ScalarStyle::Plain { .. }) || tag.is_some(),
                },
                anchor,
            ),
            Event::SequenceStart { anchor_id: anchor, .. } => {
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                (Value::List(items.collect::<Result<_, _>>()?), anchor)
            }
            Event::MappingStart { anchor_id: anchor, .. } => {
                (Value::Map(self.pairs(depth + 1)?), anchor)
            }
            Event::Alias { anchor_id: anchor, .. } => {
                let node = self.anchors.get(&anchor).cloned();
                let node =
                    node.ok_or_else(|| SpecError::new("", "an alias refers to itself").at(line))?;
                self.count_copy(&node, depth, line)?;
                return Ok(Some(node));
            }
            _ => return Ok(None),
        };
        let node = Node { line, value };
        if anchor != 0 {
            self.count_copy(&node, depth, line)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(Some(node))
    }

    fn count_copy(&mut self, node: &Node, depth: usize, line: usize) -> Result<(), SpecError> {
        let (bytes, below) = node.measure();
        self.copied_bytes += bytes;
        if self.copied_bytes > MAX_EXPANDED_BYTES {
            let why = format!("its aliases expand to more than {} MiB", MAX_EXPANDED_BYTES >> 20);
            return Err(SpecError::new("", why).at(line));
        }
        if depth + below > MAX_DEPTH { Err(too_deep(line)) } else { Ok(()) }
    }

    fn pairs(&mut self, depth: usize) -> Result<Vec<Pair>, SpecError> {
        let (mut pairs, mut merged) = (Vec::new(), Vec::new());
        while let Some(Node { line, value }) = self.node(depth)? {
            let (Value::Scalar { text: key, .. }, Some(node)) = (value, self.node(depth)?) else {
                return Err(SpecError::new("", "a key must be text").at(line));
            };
            if key != "<<" {
                pairs.push(Pair { key, line, node });
                continue;
            }
            for item in node.into_items() {
                let Value::Map(more) = item.value else {
                    return Err(SpecError::new("<<", "only maps can be merged").at(line));
                };
                merged.extend(more);
            }
        }
        let mut given: std::collections::HashSet<_> =
            pairs.iter().map(|pair| pair.key.clone()).collect();
        pairs.extend(merged.into_iter().filter(|pair| given.insert(pair.key.clone())));
        Ok(pairs)
    }
}

fn too_deep(line: usize) -> SpecError {
    SpecError::new("", format!("it nests more than {MAX_DEPTH} levels deep")).at(line)
}
