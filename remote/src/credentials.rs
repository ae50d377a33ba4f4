//! Which URLs the server's own cloud credentials sign, and for whom.

use object_store::{
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    path::Path,
};
use tusk_pfs::{Error, Result};
use url::Url;

use crate::{Policy, shown};

/// The schemes, as [`Policy::admit`] normalizes them, that use the server's credentials.
const CREDENTIAL_SCHEMES: [&str; 3] = ["s3", "gs", "az"];

/// A bucket, or a key prefix in one, that users who are not admins may read and write with the
/// server's credentials.
#[derive(Clone, Debug)]
pub struct AllowedBucket {
    scheme: String,
    bucket: String,
    prefix: Path,
}

impl std::str::FromStr for AllowedBucket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || {
            Error::Invalid(
                "expected s3://BUCKET, gs://BUCKET or az://CONTAINER, with an optional /PREFIX \
                 and no wildcard"
                    .into(),
            )
        };
        let url = Policy::default().admit(text).map_err(|_| invalid())?;
        if !CREDENTIAL_SCHEMES.contains(&url.scheme()) || text.contains('*') {
            return Err(invalid());
        }
        Ok(Self {
            scheme: url.scheme().into(),
            bucket: url.host_str().ok_or_else(invalid)?.into(),
            prefix: Path::from_url_path(url.path()).map_err(|_| invalid())?,
        })
    }
}

impl AllowedBucket {
    fn contains(&self, url: &Url) -> bool {
        url.scheme() == self.scheme
            && url.host_str() == Some(&self.bucket)
            && Path::from_url_path(url.path()).is_ok_and(|key| key.prefix_matches(&self.prefix))
    }
}

impl Policy {
    /// Returns `url` without its secrets if it would use the server's credentials outside every
    /// allowed bucket, which only an admin may do.
    pub fn find_restricted_url(&self, url: &str) -> Option<String> {
        // A URL that is not admitted fails later, for admins too.
        let url = self.admit(url).ok()?;
        let uses_credentials = CREDENTIAL_SCHEMES.contains(&url.scheme());
        if !uses_credentials || self.allowed_buckets.iter().any(|bucket| bucket.contains(&url)) {
            return None;
        }
        Some(shown(&url))
    }
}

/// Returns the S3 endpoint that the server's environment configures.
fn get_own_s3_endpoint() -> Option<Url> {
    let builder = AmazonS3Builder::from_env();
    let endpoint = builder
        .get_config_value(&AmazonS3ConfigKey::S3Endpoint)
        .or_else(|| builder.get_config_value(&AmazonS3ConfigKey::Endpoint))?;
    Url::parse(&endpoint).ok()
}

/// Returns the `s3` URL that is equivalent to `url`, if that is a `minio` URL of the server's own
/// S3 endpoint. Any other `minio` host is accessed without credentials.
pub(crate) fn convert_own_minio_url(url: &Url) -> Option<Url> {
    if url.scheme() != "minio" {
        return None;
    }
    let endpoint = get_own_s3_endpoint()?;
    let has_same_host = url.host_str()?.eq_ignore_ascii_case(endpoint.host_str()?);
    let has_same_port =
        url.port() == endpoint.port() || url.port() == endpoint.port_or_known_default();
    if !has_same_host || !has_same_port {
        return None;
    }
    Url::parse(&format!("s3:/{}", url.path())).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_policy() -> Policy {
        let allowed_buckets = ["s3://shared/team/", "gcs://open", "azblob://box/in"];
        let allowed_buckets = allowed_buckets.map(|url| url.parse().unwrap()).into();
        Policy { allowed_buckets, ..Policy::default() }
    }

    #[test]
    fn an_allowed_bucket_covers_only_keys_below_its_prefix() {
        let policy = create_policy();
        for url in ["s3://shared/team", "S3://shared/team/a/b", "gs://open/x", "wasb://box/in/x"] {
            assert_eq!(policy.find_restricted_url(url), None, "{url}");
        }
        for url in [
            "s3://shared",
            "s3://shared/teams",
            "s3://shared/team/../other",
            "s3://shared/team/%2e%2e/other",
            "s3://shared/team/..%2Fother",
            "s3://shared2/team",
            "s3://open/x",
            "az://box/out",
        ] {
            assert!(policy.find_restricted_url(url).is_some(), "{url}");
        }
    }

    #[test]
    fn only_a_bucket_url_can_be_allowed() {
        for text in ["shared", "s3://", "s3://*", "https://example.com/x", "s3://b/x?region=y"] {
            assert!(text.parse::<AllowedBucket>().is_err(), "{text}");
        }
    }
}
