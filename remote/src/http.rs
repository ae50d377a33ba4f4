//! An HTTP client that connects only to addresses that the policy allows.

use std::{sync::Arc, time::Duration};

use object_store::{
    ClientConfigKey, ClientOptions, ObjectStore,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    client::{HttpClient, HttpConnector},
};
use reqwest::{
    Client, ClientBuilder,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect,
};
use tusk_pfs::objects::http::InactivityTimeoutConnector;

use crate::Policy;

const MAX_REDIRECTS: usize = 10;

/// The addresses that it checks are those that are dialled, so a name cannot change in between.
struct Resolver(Arc<Policy>);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let policy = self.0.clone();
        Box::pin(async move {
            let found = Vec::from_iter(tokio::net::lookup_host((name.as_str(), 0)).await?);
            let (allowed, refused): (Vec<_>, Vec<_>) =
                found.into_iter().partition(|address| policy.check_address(address.ip()).is_ok());
            if let (true, Some(address)) = (allowed.is_empty(), refused.first()) {
                policy.check_address(address.ip())?;
            }
            Ok(Box::new(allowed.into_iter()) as Addrs)
        })
    }
}

/// Returns the settings of a client that obeys `policy`, and that times out only while connecting.
fn configure_client(policy: &Arc<Policy>) -> ClientBuilder {
    let own = policy.clone();
    let redirects = redirect::Policy::custom(move |hop| match own.check_host(hop.url()) {
        Err(why) => hop.error(why),
        Ok(()) if hop.previous().len() > MAX_REDIRECTS => hop.error("it redirects too often"),
        Ok(()) => hop.follow(),
    });
    // A proxy would look names up by itself.
    Client::builder()
        .no_proxy()
        .dns_resolver(Arc::new(Resolver(policy.clone())))
        .redirect(redirects)
        .user_agent("tusk")
        .connect_timeout(Duration::from_secs(20))
}

/// Returns a client for downloads. Its read timeout would also limit the whole of an upload.
pub fn client(policy: &Arc<Policy>) -> Client {
    configure_client(policy)
        .read_timeout(Duration::from_secs(120))
        .build()
        .expect("the settings are valid")
}

/// Connects `object_store` to a host that a user has named.
#[derive(Debug)]
struct Connector(Arc<Policy>);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(configure_client(&self.0).build().expect("the settings are valid")))
    }
}

/// Opens `bucket` on the S3 server at `authority`. A user has chosen that host, so its requests
/// carry nothing from the server's environment.
pub fn open_anonymous_bucket(
    policy: &Arc<Policy>,
    authority: &str,
    bucket: &str,
) -> object_store::Result<Arc<dyn ObjectStore>> {
    let mut builder = AmazonS3Builder::new()
        .with_skip_signature(true)
        .with_endpoint(format!("http://{authority}"))
        .with_bucket_name(bucket)
        .with_http_connector(InactivityTimeoutConnector(Connector(policy.clone())));
    let timeout_key = AmazonS3ConfigKey::Client(ClientConfigKey::Timeout);
    if let Some(timeout) = AmazonS3Builder::from_env().get_config_value(&timeout_key) {
        builder = builder.with_config(timeout_key, timeout);
    }
    Ok(Arc::new(builder.build()?))
}
