//! The variables that the user's code gets.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
};

use tusk_proto::{is_inherited, pps::Transform, v1::Setup};

use crate::{
    log::Secrets,
    process::Environment,
    sandbox::{Sandbox, TOOL_FOLDER},
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn add(env: &mut Environment, variables: BTreeMap<String, String>) {
    env.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
}

/// As Kubernetes does: `$(NAME)` is that variable if there is one, and `$$(NAME)` is the text `$(NAME)`.
fn expand(text: &str, known: &Environment) -> String {
    let mut parts = text.split("$(");
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part
            .split_once(')')
            .and_then(|(name, rest)| Some((known.get(OsStr::new(name))?, rest)))
        {
            Some(_) if expanded.ends_with('$') => expanded.extend(["(", part]),
            Some((value, rest)) => expanded.extend([&value.to_string_lossy(), rest]),
            None => expanded.extend(["$(", part]),
        }
    }
    expanded
}

/// Those that are the same for all jobs. The spec's cannot replace `own`.
pub fn of_worker(sandbox: &Sandbox, setup: &Setup, mut own: Environment) -> Environment {
    let declared =
        setup.transform.as_ref().map(|transform| transform.env.clone()).unwrap_or_default();
    add(&mut own, setup.env.clone());
    add(&mut own, setup.secret_env.clone());
    own.extend(sandbox.fixed_env.clone());
    own.insert("PFS".into(), sandbox.data.clone().into());
    let mut known = Environment::new();
    add(&mut known, declared.clone());
    known.extend(sandbox.env.clone().into_iter().chain(own.clone()));
    let mut env = sandbox.env.clone();
    env.extend(
        declared.iter().map(|(name, value)| (name.into(), expand(value, &known).into())).chain(own),
    );
    let path = env.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
    path.push(":");
    path.push(sandbox.root.join(TOOL_FOLDER));
    env
}

/// Returns the variables of `env` that may be written to a file.
///
/// Left out are secrets, tokens, the variables that are built from them, and those of the image or
/// pod, because the worker cannot tell which of these come from a Kubernetes Secret.
pub fn select_public_variables(
    env: &Environment,
    sandbox: &Sandbox,
    transform: &Transform,
    secrets: &Secrets,
) -> Environment {
    let is_private = |name: &str| {
        let is_from_image =
            sandbox.env.contains_key(OsStr::new(name)) && !is_inherited(name) && name != "TMPDIR";
        is_from_image || transform.secrets.iter().any(|secret| secret.env_var == name)
    };
    let refers_to_private = |template: &String| {
        let mut references = template.split("$(").skip(1).filter_map(|part| part.split_once(')'));
        references.any(|(name, _)| is_private(name))
    };

    let mut public_variables = env.clone();
    public_variables.retain(|name, value| {
        let name = name.to_string_lossy();
        let value = value.to_string_lossy();
        !is_private(&name)
            && !transform.env.get(&*name).is_some_and(refers_to_private)
            && secrets.mask(value.as_bytes()) == value
    });
    public_variables
}

/// The text of `$PFS/.env`.
pub struct DotenvText {
    worker_variables: Environment,
    /// The lines of `worker_variables` and of the job's variables.
    job_lines: String,
    /// The variables that earlier datums had.
    earlier_names: BTreeSet<OsString>,
}

impl DotenvText {
    /// `worker_variables` must come from [`select_public_variables`].
    pub fn new(worker_variables: Environment) -> Self {
        let job_lines = dotenv(&worker_variables);
        Self { worker_variables, job_lines, earlier_names: BTreeSet::new() }
    }

    pub fn set_job_variables(&mut self, job_variables: BTreeMap<String, String>) {
        add(&mut self.worker_variables, job_variables);
        self.job_lines = dotenv(&self.worker_variables);
    }

    /// Forgets the earlier datums, whose variables a new process does not have.
    pub fn forget_process(&mut self) {
        self.earlier_names.clear();
    }

    /// Returns the file's text for a datum. A variable that only earlier datums had is set to the
    /// empty string, so that a process that loads the file for each datum does not keep its value.
    pub fn format_text(&mut self, datum_variables: &Environment) -> String {
        let stale_variables: Environment = self
            .earlier_names
            .iter()
            .filter(|name| !datum_variables.contains_key(*name))
            .map(|name| (name.clone(), OsString::new()))
            .collect();
        self.earlier_names.extend(datum_variables.keys().cloned());
        [self.job_lines.as_str(), &dotenv(&stale_variables), &dotenv(datum_variables)].concat()
    }
}

/// `KEY='value'` lines, which both a shell and python-dotenv read.
pub fn dotenv(env: &Environment) -> String {
    let is_shell_name = |name: &&str| {
        !name.starts_with(char::is_numeric)
            && name.chars().all(|next| next.is_ascii_alphanumeric() || next == '_')
    };
    let mut text = String::new();
    for (name, value) in env {
        let (Some(name), value) = (name.to_str().filter(is_shell_name), value.to_string_lossy())
        else {
            continue;
        };
        if value.contains('\'') {
            let escaped =
                ["\\", "\"", "$", "`"].iter().fold(value.into_owned(), |value, special| {
                    value.replace(special, &format!("\\{special}"))
                });
            text.extend([name, "=\"", &escaped, "\"\n"]);
        } else {
            text.extend([name, "='", &value, "'\n"]);
        }
    }
    text
}

#[test]
fn only_known_variables_are_expanded() {
    let known = [("A".into(), "1".into())].into();
    assert_eq!(
        expand("$(A)/$(B) $$(A) $(date +%s) $A $(", &known),
        "1/$(B) $(A) $(date +%s) $A $("
    );
}
