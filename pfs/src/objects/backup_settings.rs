//! Combines the store's environment variables with those that start with `TUSK_BACKUP_`.
//!
//! Settings are compared by their parsed key, so all aliases of a variable count as one.
//!
//! Invariant: a backup gets the store's credentials only if it has none of its own and uses the
//! store's endpoint.

use std::{collections::HashMap, hash::Hash, str::FromStr};

use object_store::{aws::AmazonS3ConfigKey, azure::AzureConfigKey, gcp::GoogleConfigKey};

use crate::{Error, Result};

const BACKUP_PREFIX: &str = "TUSK_BACKUP_";

type Settings<K> = HashMap<K, String>;

/// Settings that a backup replaces together.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Group {
    Endpoint,
    Credentials,
    /// A key that is sent with each request.
    EncryptionKey,
}

/// A cloud provider's configuration key.
pub(super) trait ProviderKey: FromStr + Copy + Eq + Hash {
    /// The prefix of the variables that `object_store` reads.
    const VARIABLE_PREFIX: &str;
    /// The variable without that prefix that it also reads, if any.
    const UNPREFIXED_VARIABLE: Option<&str>;
    /// Variables that an error message suggests.
    const CREDENTIAL_VARIABLES: &str;

    fn get_group(self) -> Option<Group>;

    /// Returns the endpoint that `settings` select, or `None` for the provider's default.
    fn get_endpoint(settings: &Settings<Self>) -> Option<&String>;

    /// Returns whether `settings` select credentials, without a fallback to the machine's identity.
    fn has_complete_credentials(settings: &Settings<Self>) -> bool {
        has_group(settings, Group::Credentials)
    }

    /// Removes from `store` the settings that are only valid for an account other than `backup`'s.
    fn remove_account_settings(_store: &mut Settings<Self>, _backup: &Settings<Self>) {}
}

impl ProviderKey for AmazonS3ConfigKey {
    const VARIABLE_PREFIX: &str = "AWS_";
    const UNPREFIXED_VARIABLE: Option<&str> = None;
    const CREDENTIAL_VARIABLES: &str =
        "TUSK_BACKUP_AWS_ACCESS_KEY_ID and TUSK_BACKUP_AWS_SECRET_ACCESS_KEY";

    fn get_group(self) -> Option<Group> {
        match self {
            Self::Endpoint | Self::S3Endpoint => Some(Group::Endpoint),
            // The web identity token file is in no group: it is used only with a role, and goes to STS.
            Self::AccessKeyId
            | Self::SecretAccessKey
            | Self::Token
            | Self::RoleArn
            | Self::ContainerCredentialsRelativeUri
            | Self::ContainerCredentialsFullUri
            | Self::ContainerAuthorizationTokenFile
            | Self::MetadataEndpoint
            | Self::SkipSignature => Some(Group::Credentials),
            // `object_store` does not export the type of this variant's field.
            Self::Encryption(_) if self.as_ref() == "aws_sse_customer_key_base64" => {
                Some(Group::EncryptionKey)
            }
            _ => None,
        }
    }

    fn get_endpoint(settings: &Settings<Self>) -> Option<&String> {
        settings.get(&Self::S3Endpoint).or(settings.get(&Self::Endpoint))
    }

    fn has_complete_credentials(settings: &Settings<Self>) -> bool {
        let sources: [&[Self]; 6] = [
            &[Self::AccessKeyId, Self::SecretAccessKey],
            &[Self::RoleArn, Self::WebIdentityTokenFile],
            &[Self::ContainerCredentialsRelativeUri],
            &[Self::ContainerCredentialsFullUri, Self::ContainerAuthorizationTokenFile],
            &[Self::MetadataEndpoint],
            &[Self::SkipSignature],
        ];
        sources.iter().any(|keys| keys.iter().all(|key| settings.contains_key(key)))
    }
}

impl ProviderKey for GoogleConfigKey {
    const VARIABLE_PREFIX: &str = "GOOGLE_";
    const UNPREFIXED_VARIABLE: Option<&str> = Some("SERVICE_ACCOUNT");
    const CREDENTIAL_VARIABLES: &str = "TUSK_BACKUP_GOOGLE_SERVICE_ACCOUNT";

    fn get_group(self) -> Option<Group> {
        match self {
            Self::BaseUrl => Some(Group::Endpoint),
            Self::ServiceAccount
            | Self::ServiceAccountKey
            | Self::ApplicationCredentials
            | Self::BearerToken
            | Self::SkipSignature => Some(Group::Credentials),
            _ => None,
        }
    }

    fn get_endpoint(settings: &Settings<Self>) -> Option<&String> {
        settings.get(&Self::BaseUrl)
    }
}

impl ProviderKey for AzureConfigKey {
    const VARIABLE_PREFIX: &str = "AZURE_";
    const UNPREFIXED_VARIABLE: Option<&str> = Some("IDENTITY_ENDPOINT");
    const CREDENTIAL_VARIABLES: &str = "TUSK_BACKUP_AZURE_STORAGE_ACCOUNT_KEY";

    fn get_group(self) -> Option<Group> {
        match self {
            Self::Endpoint | Self::UseEmulator | Self::UseFabricEndpoint => Some(Group::Endpoint),
            Self::AccessKey
            | Self::SasKey
            | Self::Token
            | Self::ClientId
            | Self::ClientSecret
            | Self::FederatedTokenFile
            | Self::ObjectId
            | Self::MsiResourceId
            | Self::UseAzureCli
            | Self::FabricTokenServiceUrl
            | Self::FabricWorkloadHost
            | Self::FabricSessionToken
            | Self::FabricClusterIdentifier
            | Self::CredentialType
            | Self::SkipSignature => Some(Group::Credentials),
            Self::EncryptionKey => Some(Group::EncryptionKey),
            _ => None,
        }
    }

    fn get_endpoint(settings: &Settings<Self>) -> Option<&String> {
        settings.get(&Self::Endpoint)
    }

    fn remove_account_settings(store: &mut Settings<Self>, backup: &Settings<Self>) {
        if let Some(store_account) = store.get(&Self::AccountName)
            && let Some(backup_account) = backup.get(&Self::AccountName)
            && store_account != backup_account
        {
            store.retain(|key, _| !matches!(key, Self::Endpoint | Self::AccessKey | Self::SasKey));
        }
    }
}

fn has_group<K: ProviderKey>(settings: &Settings<K>, group: Group) -> bool {
    settings.keys().any(|key| key.get_group() == Some(group))
}

fn remove_group<K: ProviderKey>(settings: &mut Settings<K>, group: Group) {
    settings.retain(|key, _| key.get_group() != Some(group));
}

/// Returns the settings for a backup's bucket from the environment.
pub(super) fn read_backup_settings<K: ProviderKey>() -> Result<Settings<K>> {
    let mut store = Settings::new();
    let mut backup = Settings::new();
    for (name, value) in std::env::vars_os() {
        let (Some(name), Some(value)) = (name.to_str(), value.to_str()) else { continue };
        let is_store_variable =
            name.starts_with(K::VARIABLE_PREFIX) || Some(name) == K::UNPREFIXED_VARIABLE;
        let (settings, key_name) = match name.strip_prefix(BACKUP_PREFIX) {
            Some(key_name) => (&mut backup, key_name),
            None if is_store_variable => (&mut store, name),
            None => continue,
        };
        if let Ok(key) = key_name.to_ascii_lowercase().parse::<K>()
            && !value.is_empty()
        {
            settings.insert(key, value.to_owned());
        }
    }
    combine_settings(store, backup)
}

fn combine_settings<K: ProviderKey>(
    mut store: Settings<K>,
    backup: Settings<K>,
) -> Result<Settings<K>> {
    K::remove_account_settings(&mut store, &backup);

    let [store_endpoint, backup_endpoint] = [&store, &backup]
        .map(|settings| K::get_endpoint(settings).map(|url| url.trim_end_matches('/')));
    let has_other_endpoint = backup_endpoint.is_some() && backup_endpoint != store_endpoint;
    let needs_own_credentials = has_other_endpoint || has_group(&backup, Group::Credentials);

    if has_other_endpoint
        && has_group(&store, Group::EncryptionKey)
        && !has_group(&backup, Group::EncryptionKey)
    {
        return Err(Error::Invalid(format!(
            "the backup has its own endpoint, which is not sent the store's encryption key; set that variable with the prefix {BACKUP_PREFIX} too"
        )));
    }
    if has_group(&backup, Group::Endpoint) {
        remove_group(&mut store, Group::Endpoint);
    }
    if needs_own_credentials {
        remove_group(&mut store, Group::Credentials);
    }

    let mut combined = store;
    combined.extend(backup);
    if needs_own_credentials && !K::has_complete_credentials(&combined) {
        return Err(Error::Invalid(format!(
            "a backup with its own endpoint or credentials gets none of the store's credentials; set a complete set with the prefix {BACKUP_PREFIX}, such as {}",
            K::CREDENTIAL_VARIABLES
        )));
    }
    Ok(combined)
}
