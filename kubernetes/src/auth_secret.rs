//! Creates the Secret with the server's tokens and its secrets key.
//!
//! The chart does not render that Secret: a tool such as Argo CD renders without access to the
//! cluster, so it would replace the key at each sync.

use std::{collections::BTreeMap, error::Error};

use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api,
    api::{ObjectMeta, PostParams},
};
use tusk_auth::tokens;

use crate::{Cluster, cluster::call};

const ENTRIES: [&str; 3] = ["root-token", "secrets-key", "metrics-token"];

/// Creates the Secret `name` with random entries in the default namespace, unless it exists.
pub fn ensure_auth_secret(name: &str) -> Result<(), Box<dyn Error + Send + Sync>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let secrets: Api<Secret> = Api::default_namespaced(Cluster::new(None).await?.client);
        if call(secrets.get_opt(name)).await?.is_none() {
            call(secrets.create(&PostParams::default(), &generate_secret(name))).await?;
        }
        Ok(())
    })
}

fn generate_secret(name: &str) -> Secret {
    let mut entries = BTreeMap::new();
    for entry in ENTRIES {
        entries.insert(entry.to_owned(), [tokens::draw(), tokens::draw()].concat());
    }
    Secret {
        metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() },
        string_data: Some(entries),
        ..Secret::default()
    }
}
