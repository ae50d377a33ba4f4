//! Secrets, which the store holds encrypted under the server's key.

use std::collections::BTreeMap;

use aws_lc_rs::aead::{AES_256_GCM, Aad, Nonce, RandomizedNonceKey};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use tusk_pfs::{Error as StoreError, Time};
use tusk_proto::{
    pps::{SecretMount, Transform},
    v1::Setup,
};

use crate::{Error, Pps, Result, runner::Place, spec::SpecError};

const ROWS: &str = "secret/";
/// As on Kubernetes.
const MAX_BYTES: usize = 1 << 20;

pub type Values = BTreeMap<String, Vec<u8>>;

#[derive(Serialize, Deserialize)]
pub struct Secret {
    pub name: String,
    pub kind: String,
    pub created: Time,
    nonce: [u8; 12],
    sealed: String,
}

/// A Kubernetes Secret.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    metadata: Named,
    r#type: Option<String>,
    #[serde(default)]
    data: BTreeMap<String, String>,
    #[serde(default)]
    string_data: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

fn read(file: &[u8]) -> Result<(String, String, Values), String> {
    if file.len() > 2 * MAX_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_BYTES >> 20));
    }
    let document =
        crate::spec::text_tree(&String::from_utf8_lossy(file)).map_err(|error| error.why)?;
    // The parser's own message could quote a value.
    let Manifest { metadata: Named { name }, r#type, data, string_data } =
        serde_json::from_value(document)
            .map_err(|_| "it needs `metadata.name`, and text values in `stringData` or `data`")?;
    let is_plain = |text: &str, more: &str| {
        (1..=253).contains(&text.len())
            && !text.starts_with("..")
            && text != "."
            && text.chars().all(|next| next.is_ascii_alphanumeric() || more.contains(next))
    };
    if !is_plain(&name, "-.")
        || name.contains(char::is_uppercase)
        || !name.starts_with(char::is_alphanumeric)
    {
        return Err("its name can have only small letters, digits, `-` and `.`".into());
    }
    let mut values = Values::new();
    for (key, text) in data {
        let value = BASE64_STANDARD
            .decode(text.replace(char::is_whitespace, ""))
            .map_err(|_| format!("`data.{key}` is not base64; plain text goes in `stringData`"))?;
        values.insert(key, value);
    }
    values.extend(string_data.into_iter().map(|(key, text)| (key, text.into())));
    match values.keys().find(|key| !is_plain(key, "-_.")) {
        Some(key) => {
            Err(format!("the key {key:?} can have only letters, digits, `-`, `_` and `.`"))
        }
        None => Ok((name, r#type.unwrap_or("Opaque".into()), values)),
    }
}

impl Pps {
    fn cipher(&self) -> RandomizedNonceKey {
        RandomizedNonceKey::new(&AES_256_GCM, &self.settings.key.derive("secrets", &()).0)
            .expect("the key has 32 bytes")
    }

    fn open(&self, secret: &Secret) -> Result<Values> {
        let mut sealed = BASE64_STANDARD.decode(&secret.sealed).unwrap_or_default();
        let plain = self.cipher().open_in_place(
            Nonce::assume_unique_for_key(secret.nonce),
            Aad::from(&secret.name),
            &mut sealed,
        );
        let plain = plain.map_err(|_| Error::refused(format!("the secret {} was stored under another secrets key; give the server that key, or create the secret again", secret.name)))?;
        Ok(tusk_format::decode(plain).map_err(StoreError::from)?)
    }

    pub fn create_secret(&self, file: &[u8]) -> Result<()> {
        let (name, kind, values) = read(file)
            .map_err(|why| StoreError::Invalid(format!("the secret is invalid: {why}")))?;
        let exists = || Err(StoreError::Exists(format!("secret {name:?}")).into());
        if self.find_secret(&name)?.is_some() {
            return exists();
        }
        self.runner.mirror_secret(&name, Some((&kind, &values))).map_err(Error::refused)?;
        let mut sealed = tusk_format::encode(&values);
        let nonce = self
            .cipher()
            .seal_in_place_append_tag(Aad::from(&name), &mut sealed)
            .expect("the text is short");
        self.pfs.transact(|txn| {
            let row = format!("{ROWS}{name}");
            if txn.get::<Secret>(&row)?.is_some() {
                return exists();
            }
            let secret = Secret {
                name: name.clone(),
                kind,
                created: txn.now(),
                nonce: *nonce.as_ref(),
                sealed: BASE64_STANDARD.encode(sealed),
            };
            txn.put(row, &secret);
            Ok(())
        })
    }

    fn find_secret(&self, name: &str) -> Result<Option<Secret>> {
        Ok(self.pfs.read(|view| view.get(&format!("{ROWS}{name}")))?)
    }

    pub fn secret(&self, name: &str) -> Result<Secret> {
        Ok(self
            .find_secret(name)?
            .ok_or_else(|| StoreError::NotFound(format!("secret {name:?}")))?)
    }

    pub fn secrets(&self) -> Result<Vec<Secret>> {
        Ok(self.pfs.read(|view| view.values(ROWS))?)
    }

    pub fn delete_secret(&self, name: &str) -> Result<()> {
        self.secret(name)?;
        self.runner.mirror_secret(name, None).map_err(Error::refused)?;
        self.pfs.transact(|txn| {
            txn.delete(format!("{ROWS}{name}"));
            Ok(())
        })
    }

    /// For a cluster that is newer than the store.
    pub(crate) fn mirror_secrets(&self) -> Result<()> {
        self.secrets()?.iter().try_for_each(|secret| {
            self.runner
                .mirror_secret(&secret.name, Some((&secret.kind, &self.open(secret)?)))
                .map_err(Error::refused)
        })
    }

    /// Adds the spec's secrets to a worker's set-up, unless Kubernetes puts them in place.
    pub(crate) fn hand_over_secrets(
        &self,
        transform: &Transform,
        place: Place,
        setup: &mut Setup,
    ) -> Result<()> {
        for (index, SecretMount { name, key, mount_path, env_var }) in
            transform.secrets.iter().enumerate().filter(|_| place != Place::Cluster)
        {
            let fault = |why| SpecError::new(&format!("transform.secrets[{index}]"), why);
            let secret = self.find_secret(name)?.ok_or_else(|| {
                fault(format!(
                    "missing Kubernetes secret {name}; make it with `tusk create secret`"
                ))
            })?;
            let values = self.open(&secret)?;
            if !env_var.is_empty() {
                let value = values
                    .get(key)
                    .ok_or_else(|| fault(format!("missing key {key} in the secret {name}")))?;
                let text =
                    String::from_utf8(value.clone()).ok().filter(|text| !text.contains('\0'));
                setup.secret_env.insert(
                    env_var.clone(),
                    text.ok_or_else(|| {
                        fault(format!("the key {key} is not text; use a `mount_path`"))
                    })?,
                );
            }
            let files = values.into_iter().filter(|_| !mount_path.is_empty());
            setup
                .secret_files
                .extend(files.map(|(key, value)| (format!("{mount_path}/{key}"), value.into())));
        }
        Ok(())
    }
}
