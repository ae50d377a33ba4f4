//! The config file, which Tusk shares with pachctl and Pachyderm's SDK.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tusk_proto::DEFAULT_PROJECT;

use crate::{Address, Error, Result, Trust};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    user_id: String,
    pub v2: Contexts,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Contexts {
    pub active_context: String,
    pub contexts: BTreeMap<String, Context>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// The SDK raises on a key that it does not know, so Tusk adds none.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Context {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub pachd_address: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub session_token: String,
    /// The certificates to trust: PEM, in base64.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub server_cas: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub cluster_deployment_id: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub project: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub active_transaction: String,
    #[serde(flatten)]
    other: Map<String, Value>,
}

impl Context {
    pub fn trust(&mut self, pem: &str) {
        self.server_cas = BASE64_STANDARD.encode(pem);
    }

    fn address(&self) -> Result<Address> {
        let address: Address = if self.pachd_address.is_empty() {
            Address::default()
        } else {
            self.pachd_address.parse()?
        };
        if self.server_cas.is_empty() {
            return Ok(address);
        }
        let pem = BASE64_STANDARD
            .decode(&self.server_cas)
            .ok()
            .and_then(|pem| String::from_utf8(pem).ok());
        let pem = pem.ok_or_else(|| {
            Error::Invalid("the context's server_cas is not PEM in base64".into())
        })?;
        Ok(address.trusting(Trust::Authorities(pem)))
    }
}

/// Where commands go, and as whom.
pub struct Destination {
    pub address: Address,
    pub token: String,
    pub project: String,
    pub transaction: String,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn home() -> Result<PathBuf> {
    env::home_dir().ok_or_else(|| Error::Invalid("there is no home folder; set HOME".into()))
}

pub fn path() -> Result<PathBuf> {
    let mounted = Path::new("/pachctl/config.json");
    match variable("PACH_CONFIG") {
        Some(path) => Ok(path.into()),
        None if mounted.exists() => Ok(mounted.into()),
        None => Ok(home()?.join(".pachyderm/config.json")),
    }
}

impl Config {
    pub fn load() -> Result<Self> {
        let path = path()?;
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            read => read.map_err(Error::reading(&path))?,
        };
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Ok(Self::default()),
            json => serde_json::from_str(json).map_err(|why| {
                Error::Invalid(format!(
                    "the config file {} is malformed: {why}; mend or remove it",
                    path.display()
                ))
            }),
        }
    }

    /// Changes the file in one step, with mode 0600. Other Tusk processes wait their turn.
    pub fn edit<T>(change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let path = path()?;
        let path = path
            .canonicalize()
            .or_else(|_| std::path::absolute(&path))
            .map_err(Error::writing(&path))?;
        let folder = path.parent().unwrap_or(&path);
        let lock = fs::create_dir_all(folder)
            .and_then(|()| File::open(folder))
            .map_err(Error::writing(folder))?;
        // Some network file systems cannot lock a folder, and the rename below is atomic anyway.
        lock.lock().ok();

        let mut config = Self::load()?;
        let value = change(&mut config)?;
        if config.user_id.is_empty() {
            config.user_id = uuid::Uuid::new_v4().simple().to_string();
        }
        let save = || {
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&serde_json::to_vec_pretty(&config)?)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            lock.sync_all()
        };
        save().map_err(Error::writing(&path))?;
        Ok(value)
    }

    pub fn active_name(&self) -> String {
        variable("PACH_CONTEXT").unwrap_or_else(|| self.v2.active_context.clone())
    }

    pub fn context(&mut self, name: &str) -> Result<&mut Context> {
        self.v2.contexts.get_mut(name).ok_or_else(|| {
            Error::Invalid(format!(
                "context {name:?} does not exist; `tusk config list context` shows those that do"
            ))
        })
    }

    /// A token that some context holds for this address.
    pub fn token_for(&self, address: &Address) -> Option<String> {
        let active = self.v2.contexts.get(&self.active_name());
        let mut contexts = active
            .into_iter()
            .chain(self.v2.contexts.values())
            .filter(|context| !context.session_token.is_empty());
        let found = contexts.find(|context| {
            context.pachd_address.parse().is_ok_and(|own| address.is_same_server(&own))
        });
        found.map(|context| context.session_token.clone())
    }

    pub fn destination(mut self) -> Result<Destination> {
        let name = self.active_name();
        let mut context =
            if name.is_empty() { Context::default() } else { self.context(&name)?.clone() };
        if let Some(address) = variable("PACHD_ADDRESS") {
            context.session_token =
                self.token_for(&address.parse()?).unwrap_or(context.session_token);
            context.pachd_address = address;
        }
        Ok(Destination {
            address: context.address()?,
            transaction: context.active_transaction,
            token: variable("TUSK_TOKEN").unwrap_or(context.session_token),
            project: if context.project.is_empty() {
                DEFAULT_PROJECT.into()
            } else {
                context.project
            },
        })
    }

    fn contexts_of(&self, store_id: &str) -> Vec<String> {
        let own = self
            .v2
            .contexts
            .iter()
            .filter(|(_, context)| context.cluster_deployment_id == store_id);
        own.map(|(name, _)| name.clone()).collect()
    }

    /// Points the contexts of a store at its server, and makes one if there is a token to put in it, which may
    /// be that of the store that it was restored from. It becomes active unless one for another address is. Returns its name.
    pub fn remember_server(
        &mut self,
        store_id: &str,
        restored_from: Option<&str>,
        address: &Address,
        certificates: &str,
        token: Option<&str>,
    ) -> Option<String> {
        let (mut names, origin) =
            (self.contexts_of(store_id), restored_from.and_then(|id| self.contexts_of(id).pop()));
        let Contexts { active_context, contexts, .. } = &mut self.v2;
        if names.is_empty() {
            let session_token = token
                .map(String::from)
                .or(origin.map(|name| contexts[&name].session_token.clone()))?;
            let name = if contexts.contains_key("local") {
                format!("local-{}", &store_id[..8])
            } else {
                "local".into()
            };
            contexts.insert(
                name.clone(),
                Context {
                    session_token,
                    cluster_deployment_id: store_id.into(),
                    ..Context::default()
                },
            );
            names.push(name);
        }
        let is_replaced = |context: &Context| {
            !context.cluster_deployment_id.is_empty()
                && context.pachd_address == address.to_string()
        };
        let name =
            if names.contains(active_context) { active_context.clone() } else { names[0].clone() };
        if contexts.get(active_context).is_none_or(is_replaced) {
            active_context.clone_from(&name);
        }
        for (own, context) in contexts.iter_mut().filter(|(own, _)| names.contains(own)) {
            context.pachd_address = address.to_string();
            context.trust(certificates);
            if let Some(token) = token.filter(|_| *own == name) {
                context.session_token = token.into();
            }
        }
        Some(name)
    }
}
