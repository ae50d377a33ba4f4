//! Checks a document against the spec's message types, and writes it as proto3 JSON.

use std::{collections::HashMap, time::Duration};

use itertools::Itertools;
use prost_reflect::{EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor};
use serde_json::{Map, Value as Json};

use super::{
    SpecError,
    document::{Node, Pair, Value},
};

/// The keys that Tusk refuses, each with the way out.
const REFUSED: &[(&str, &str)] = &[
    (
        "CreatePipelineRequest.tf_job",
        "Kubeflow jobs are not supported; run the training as the command",
    ),
    ("CreatePipelineRequest.determined", "Determined is not supported; remove the key"),
    ("CreatePipelineRequest.spec_commit", "the server sets this; remove it"),
    (
        "Egress.sql_database",
        "SQL egress is not supported; write to the database from a pipeline's code",
    ),
    (
        "PFSInput.commit",
        "an input follows a branch; point one at the commit, and name it in `branch`",
    ),
    ("CronInput.commit", "the server sets this; remove it"),
    ("Service.ip", "the server sets this; remove it"),
];

fn refusal(field: &FieldDescriptor) -> Option<&'static str> {
    let name = format!("{}.{}", field.parent_message().name(), field.name());
    REFUSED.iter().find(|(refused, _)| *refused == name).map(|(_, why)| *why)
}

pub fn accepted_fields(message: &MessageDescriptor) -> impl Iterator<Item = FieldDescriptor> {
    message.fields().filter(|field| refusal(field).is_none())
}

/// The line of each key that was seen.
pub type Lines = HashMap<String, usize>;

fn below(parent: &str, key: &str) -> String {
    if parent.is_empty() { key.into() } else { format!("{parent}.{key}") }
}

fn pairs<'a>(node: &'a Node, key: &str) -> Result<&'a [Pair], SpecError> {
    match &node.value {
        Value::Map(pairs) => Ok(pairs),
        _ => {
            Err(SpecError::new(key, "syntax error: expected keys with values, as in `key: value`")
                .at(node.line))
        }
    }
}

fn note_line(lines: &mut Lines, key: &str, line: usize) -> Result<(), SpecError> {
    match lines.insert(key.into(), line) {
        Some(first) => Err(SpecError::new(
            key,
            format!("duplicate key, first given on line {first}; keep one"),
        )
        .at(line)),
        None => Ok(()),
    }
}

pub fn normalize(
    node: &Node,
    message: MessageDescriptor,
    parent: &str,
    lines: &mut Lines,
) -> Result<Json, SpecError> {
    let mut object = Map::new();
    for Pair { key, line, node } in pairs(node, parent)?.iter().filter(|pair| pair.key != "$schema")
    {
        let field = message.get_field_by_name(key).or_else(|| message.get_field_by_json_name(key));
        let field = field.ok_or_else(|| {
            SpecError::new(&below(parent, key), unknown_key(key, &message)).at(*line)
        })?;
        let key = below(parent, field.name());
        note_line(lines, &key, *line)?;
        match refusal(&field) {
            None => _ = object.insert(field.name().into(), field_value(node, &field, &key, lines)?),
            Some(_) if asks_nothing(node, &field) => {}
            Some(why) => return Err(SpecError::new(&key, why).at(*line)),
        }
    }
    Ok(object.into())
}

/// Whether the value is the one that leaving the key out would give.
fn asks_nothing(node: &Node, field: &FieldDescriptor) -> bool {
    match &node.value {
        Value::Null => true,
        Value::Scalar { text, .. } => {
            text.is_empty() || (field.kind() == Kind::Bool && text == "false")
        }
        Value::List(items) => items.is_empty(),
        Value::Map(_) => false,
    }
}

fn unknown_key(key: &str, message: &MessageDescriptor) -> String {
    let distance = |field: &FieldDescriptor| {
        strsim::damerau_levenshtein(&key.to_lowercase(), &field.name().to_lowercase())
    };
    let close = (key.len() < 64).then(|| message.fields().min_by_key(distance)).flatten();
    match close.filter(|field| distance(field) <= 1 + key.len() / 4) {
        Some(field) => format!("unknown key; did you mean `{}`?", field.name()),
        None => format!(
            "unknown key; the keys here are {}",
            accepted_fields(message).map(|field| field.name().to_owned()).join(", ")
        ),
    }
}

fn field_value(
    node: &Node,
    field: &FieldDescriptor,
    key: &str,
    lines: &mut Lines,
) -> Result<Json, SpecError> {
    Ok(match &node.value {
        // It stays, since it removes a default.
        Value::Null => Json::Null,
        _ if field.is_map() => text_map(node, key, lines)?,
        Value::List(_) | Value::Map(_) if ["pod_spec", "pod_patch"].contains(&key) => {
            plain_json(node, true).to_string().into()
        }
        Value::List(items) if field.is_list() => {
            let item = |(index, item): (usize, &Node)| {
                let key = format!("{key}[{index}]");
                lines.insert(key.clone(), item.line);
                single(item, field.kind(), &key, lines)
            };
            items.iter().enumerate().map(item).collect::<Result<_, _>>()?
        }
        _ if field.is_list() => {
            return Err(SpecError::new(
                key,
                "syntax error: expected a list, as in `[first, second]`",
            )
            .at(node.line));
        }
        _ => single(node, field.kind(), key, lines)?,
    })
}

fn text_map(node: &Node, parent: &str, lines: &mut Lines) -> Result<Json, SpecError> {
    let mut object = Map::new();
    for Pair { key: name, line, node } in pairs(node, parent)? {
        let key = below(parent, name);
        note_line(lines, &key, *line)?;
        let Value::Scalar { text, .. } = &node.value else {
            return Err(SpecError::new(&key, "the value must be text; put it in quotes").at(*line));
        };
        object.insert(name.clone(), text.as_str().into());
    }
    Ok(object.into())
}

/// For a value that has no schema here.
pub fn plain_json(node: &Node, reads_numbers: bool) -> Json {
    match &node.value {
        Value::Null => Json::Null,
        Value::Scalar { text, quoted } => serde_json::from_str(text)
            .ok()
            .filter(|_| reads_numbers && !quoted)
            .unwrap_or_else(|| text.as_str().into()),
        Value::List(items) => items.iter().map(|item| plain_json(item, reads_numbers)).collect(),
        Value::Map(pairs) => pairs
            .iter()
            .map(|pair| (pair.key.as_str(), plain_json(&pair.node, reads_numbers)))
            .collect(),
    }
}

/// By number, or by name in any style, so that Kubernetes' `NoSchedule` is `NO_SCHEDULE`.
fn variant(kind: &EnumDescriptor, text: &str) -> Option<Json> {
    let bare = |name: &str| name.replace('_', "").to_lowercase();
    let found = kind
        .values()
        .find(|value| bare(value.name()) == bare(text) || value.number().to_string() == text)?;
    Some(found.name().into())
}

/// A number of cores, or with `m` of thousandths.
fn cores(text: &str) -> Option<Json> {
    let (number, per_core) = text.strip_suffix('m').map_or((text, 1.0), |number| (number, 1000.0));
    Some(number.parse::<f64>().ok()? / per_core)
        .filter(|cores| (0.0..1e6).contains(cores))
        .map(Json::from)
}

fn single(node: &Node, kind: Kind, key: &str, lines: &mut Lines) -> Result<Json, SpecError> {
    let text = match &node.value {
        Value::Scalar { text, .. } => Some(text.as_str()),
        _ => None,
    };
    let names;
    let (value, expected) = match kind {
        Kind::Message(message) if message.name() == "Duration" => {
            (text.and_then(duration), "a duration such as `90s` or `5m`")
        }
        Kind::Message(message) if message.name() == "Timestamp" => {
            (text.and_then(time), "a time such as `2031-04-05T06:00:00Z`")
        }
        Kind::Message(message) if message.name() != "Int64Value" => {
            return normalize(node, message, key, lines);
        }
        Kind::Enum(kind) => {
            names = format!(
                "one of {}",
                kind.values().skip(1).map(|value| value.name().to_owned()).join(", ")
            );
            (text.and_then(|text| variant(&kind, text)), &*names)
        }
        Kind::Float => (text.and_then(cores), "a number such as `0.5`"),
        Kind::String => (text.map(Json::from), "text; put it in quotes if it holds `: `"),
        Kind::Bool => (
            text.and_then(|text| text.to_lowercase().parse::<bool>().ok()).map(Json::from),
            "`true` or `false`",
        ),
        _ => (
            text.and_then(|text| text.parse::<u64>().ok())
                .filter(|number| *number < 1 << 53)
                .map(Json::from),
            "a whole number that is not negative",
        ),
    };
    value.ok_or_else(|| {
        SpecError::new(key, format!("syntax error: expected {expected}")).at(node.line)
    })
}

fn duration(text: &str) -> Option<Json> {
    let seconds = text
        .strip_suffix('s')
        .and_then(|seconds| Duration::try_from_secs_f64(seconds.parse().ok()?).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok())?;
    Some(prost_types::Duration::try_from(duration).ok()?.to_string().into())
}

fn time(text: &str) -> Option<Json> {
    Some(text.parse::<prost_types::Timestamp>().ok()?.to_string().into())
}
