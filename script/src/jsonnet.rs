use std::{collections::BTreeMap, path::Path};

use rsjsonnet_front::Session;
use rsjsonnet_lang::{arena::Arena, program::Value};

/// Evaluates a template to JSON. If it is a function, it is called with the arguments as strings.
/// Imports are sought in `folder`. What is wrong goes to stderr, with the lines in question.
pub fn render(
    name: &str,
    template: &str,
    arguments: &BTreeMap<String, String>,
    folder: Option<&Path>,
) -> Option<String> {
    let arena = Arena::new();
    let mut session = Session::new(&arena);
    session.set_max_trace(4);
    folder.into_iter().for_each(|folder| session.add_search_path(folder.into()));
    let thunk = session.load_virt_file(name, template.into())?;
    let mut value = session.eval_value(&thunk)?;
    if value.is_function() {
        let program = session.program_mut();
        let named = Vec::from_iter(arguments.iter().map(|(name, text)| {
            (program.intern_str(name), program.value_to_thunk(&Value::string(text)))
        }));
        value = session.eval_call(&thunk, &[], &named)?;
    }
    session.manifest_json(&value, false)
}
