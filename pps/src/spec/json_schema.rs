//! The spec as a JSON Schema, for editors.

use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use serde_json::{Map, Value, json};
use tusk_proto::{json::descriptor, pps::CreatePipelineRequest};

use super::schema::accepted_fields;

pub fn json_schema() -> Value {
    let mut definitions = Map::new();
    let spec = message(descriptor::<CreatePipelineRequest>(), &mut definitions);
    json!({
     "$schema": "http://json-schema.org/draft-07/schema#",
     "title": "Tusk pipeline spec",
     "anyOf": [spec, {"type": "array", "items": spec}],
     "definitions": definitions,
    })
}

fn message(message: MessageDescriptor, definitions: &mut Map<String, Value>) -> Value {
    let name = message.name();
    if !definitions.contains_key(name) {
        // An input holds inputs.
        definitions.insert(name.into(), Value::Null);
        let mut properties = Map::from_iter([("$schema".into(), json!({"type": "string"}))]);
        for field in accepted_fields(&message) {
            let schema = json!({"anyOf": [of_field(&field, definitions), {"type": "null"}]});
            properties
                .extend([field.name(), field.json_name()].map(|key| (key.into(), schema.clone())));
        }
        definitions[name] =
            json!({"type": "object", "properties": properties, "additionalProperties": false});
    }
    json!({"$ref": format!("#/definitions/{name}")})
}

fn of_field(field: &FieldDescriptor, definitions: &mut Map<String, Value>) -> Value {
    let text = json!({"type": ["string", "number", "boolean"]});
    let single = match field.kind() {
        _ if field.is_map() => return json!({"type": "object", "additionalProperties": text}),
        _ if ["pod_spec", "pod_patch"].contains(&field.name()) => {
            json!({"type": ["string", "object", "array"]})
        }
        Kind::Message(own) if own.package_name() != "google.protobuf" => message(own, definitions),
        Kind::Message(known) if known.name() != "Int64Value" => json!({"type": "string"}),
        Kind::Enum(kind) => {
            json!({"type": ["string", "integer"], "examples": Vec::from_iter(kind.values().skip(1).map(|value| value.name().to_owned()))})
        }
        Kind::String => text,
        Kind::Bool => json!({"type": "boolean"}),
        Kind::Float => json!({"type": ["number", "string"]}),
        _ => json!({"type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9]+$"}),
    };
    if field.is_list() { json!({"type": "array", "items": single}) } else { single }
}
