//! Pipeline specs, from the text that users write to a checked message.

mod check;
mod document;
mod json_schema;
mod resources;
mod schema;

use std::{collections::HashMap, fmt};

use serde_json::Value;
use tusk_proto::{
    json,
    pps::{CreatePipelineRequest, ProjectDefaults},
};

pub use self::{check::EVERY_JOB, json_schema::json_schema, resources::PodPatches};

pub const MAX_FILE_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, thiserror::Error)]
pub struct SpecError {
    /// Such as `input.cross[1].pfs.glob`. Empty if the fault is in the file as a whole.
    pub key: String,
    pub line: Option<usize>,
    pub why: String,
}

impl fmt::Display for SpecError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "malformed pipeline spec: ")?;
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if !self.key.is_empty() {
            write!(f, "`{}`: ", self.key)?;
        }
        f.write_str(&self.why)
    }
}

impl SpecError {
    pub fn new(key: &str, why: impl fmt::Display) -> Self {
        Self { key: key.into(), line: None, why: why.to_string() }
    }

    fn at(self, line: usize) -> Self {
        Self { line: Some(line), ..self }
    }
}

#[derive(Clone, Debug)]
pub struct Spec {
    /// What the user wrote, with keys in snake case.
    pub written: Value,
    /// The same with the defaults filled in.
    pub request: CreatePipelineRequest,
    /// What has no effect, or was not read as it is written.
    pub notes: Vec<String>,
}

/// Gives what a project's specs start from. The name is empty for a spec that names no project.
pub type Defaults<'a> = &'a dyn Fn(&str) -> Value;

fn documents(text: &str) -> Result<impl Iterator<Item = document::Node>, SpecError> {
    if text.len() > MAX_FILE_BYTES {
        return Err(SpecError::new(
            "",
            format!("a spec file can be at most {} MiB", MAX_FILE_BYTES >> 20),
        ));
    }
    Ok(document::parse(text)?.into_iter().flat_map(document::Node::into_items))
}

/// Reads YAML or JSON: documents divided by `---`, each a spec or a list of specs.
pub fn parse(text: &str) -> Result<Vec<Spec>, SpecError> {
    parse_over(text, &|_| Value::Null)
}

pub fn parse_over(text: &str, defaults: Defaults) -> Result<Vec<Spec>, SpecError> {
    let mut specs: Vec<Spec> = Vec::new();
    for node in documents(text)? {
        let mut lines = HashMap::from([(String::new(), node.line)]);
        let written =
            schema::normalize(&node, json::descriptor::<CreatePipelineRequest>(), "", &mut lines)?;
        let mut effective =
            defaults(written["pipeline"]["project"]["name"].as_str().unwrap_or_default());
        json_patch::merge(&mut effective, &written);
        let mut request =
            json::from_json(&effective).map_err(|why| SpecError::new("", why).at(node.line))?;
        let mut checked = check::complete(&mut request);
        if checked.is_ok() && specs.iter().any(|spec| spec.request.pipeline == request.pipeline) {
            checked =
                Err(SpecError::new("pipeline.name", "an earlier spec in the file has this name"));
        }
        let notes = checked.map_err(|error| {
            // A key that is missing has no line, so the nearest one around it stands in.
            let mut key = error.key.as_str();
            while !lines.contains_key(key) {
                key = &key[..key.rfind(['.', '[']).unwrap_or(0)];
            }
            let line = lines[key];
            error.at(line)
        })?;
        specs.push(Spec { written, request, notes });
    }
    if specs.is_empty() {
        return Err(SpecError::new(
            "",
            "it is empty; a spec needs `pipeline`, `input` and `transform`",
        ));
    }
    Ok(specs)
}

/// Reads the one spec of a request. Its errors name no line, since no user wrote those lines.
pub fn parse_request(json: &str, defaults: Defaults) -> Result<Spec, SpecError> {
    let value: Value = serde_json::from_str(json).map_err(|why| SpecError::new("", why))?;
    if !value.is_object() {
        return Err(SpecError::new("", "a request holds one JSON object"));
    }
    let mut specs = parse_over(&value.to_string(), defaults)
        .map_err(|error| SpecError { line: None, ..error })?;
    Ok(specs.remove(0))
}

/// Reads a document of defaults, and returns the part of a spec that it holds.
pub fn parse_defaults(text: &str) -> Result<Value, SpecError> {
    let mut defaults = read_defaults(text)?["create_pipeline_request"].take();
    for key in ["pipeline", "update", "reprocess", "dry_run"] {
        check::require(defaults[key].is_null(), key, "it cannot have a default")?;
    }
    if defaults.is_null() {
        defaults = Value::Object(Default::default());
    }
    Ok(defaults)
}

/// Reads a document of defaults as the JSON that the server takes.
pub fn defaults_json(text: &str) -> Result<String, SpecError> {
    Ok(read_defaults(text)?.to_string())
}

/// Reads specs that need not be whole.
pub fn parse_unchecked(text: &str) -> Result<Vec<CreatePipelineRequest>, SpecError> {
    let read = |node| {
        json::from_json(&schema::normalize(
            &node,
            json::descriptor::<CreatePipelineRequest>(),
            "",
            &mut HashMap::new(),
        )?)
        .map_err(|why| SpecError::new("", why))
    };
    documents(text)?.map(read).collect()
}

/// Reads the one document of a file of defaults. Only an explicit `{}` means that there are none,
/// since an empty document is more often the result of a failed command or a stray `#`.
fn read_defaults(text: &str) -> Result<Value, SpecError> {
    const EMPTY: &str = "the defaults are empty; write `create_pipeline_request: {KEY: VALUE}`, \
                         or remove them with `tusk delete defaults`";
    let node = read_single_document(text)?.ok_or_else(|| SpecError::new("", EMPTY))?;
    let descriptor = json::descriptor::<ProjectDefaults>();
    let defaults = schema::normalize(&node, descriptor, "", &mut HashMap::new())?;
    if defaults.get("create_pipeline_request").is_some_and(Value::is_null) {
        return Err(SpecError::new("create_pipeline_request", EMPTY));
    }
    Ok(defaults)
}

/// Returns the document in `text`, or `None` if it has none. A second one is an error.
fn read_single_document(text: &str) -> Result<Option<document::Node>, SpecError> {
    let mut documents = documents(text)?;
    let first = documents.next();
    if let Some(second) = documents.next() {
        let reason =
            "expected one document, and found a second; merge them, or send each by itself";
        return Err(SpecError::new("", reason).at(second.line));
    }
    Ok(first)
}

/// A file's only document, with every scalar as text.
pub(crate) fn text_tree(text: &str) -> Result<Value, SpecError> {
    Ok(read_single_document(text)?.map(|node| schema::plain_json(&node, false)).unwrap_or_default())
}
