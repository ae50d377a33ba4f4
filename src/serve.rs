use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs},
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use clap::Args;
use tusk_client::config::{self, Config};
use tusk_remote::AllowedBucket;
use tusk_server::{Server, TlsFiles, Workers};

use crate::{
    engine::{Engine, LogFormat, Runner, secret},
    output,
    session::Session,
};

const S3_PORT: u16 = 30600;
const ROOT_TOKEN_VARIABLE: &str = "TUSK_ROOT_TOKEN";

#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
struct Pods {
    /// An image that holds a static /usr/local/bin/tusk, which each pod copies
    #[arg(long, value_name = "IMAGE")]
    worker_image: Option<String>,
    /// Where pods reach this server [default: --listen]
    #[arg(long, value_name = "HOST:PORT")]
    worker_address: Option<String>,
    /// The namespace of the pods [default: the server's own, or the kubeconfig's]
    #[arg(long)]
    namespace: Option<String>,
    /// The pods run as this account, and are deleted with it
    #[arg(long, value_name = "NAME")]
    worker_service_account: Option<String>,
    /// How a tag is looked up [default: in its registry, and if that fails on the node]
    #[arg(long, value_name = "POLICY", value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: Option<String>,
    /// A pull secret for every pod
    #[arg(long, value_name = "NAME")]
    image_pull_secret: Vec<String>,
    /// A secret, volume claim or service account that no pipeline may use
    #[arg(long, value_name = "NAME")]
    private: Vec<String>,
    /// Apply the namespace's Pipeline resources
    #[arg(long)]
    pipeline_resources: bool,
}

impl Pods {
    fn workers(self) -> Result<Workers> {
        let worker_image = self.worker_image.context(
            "workers are to be pods, which needs --worker-image, an image that holds /usr/local/bin/tusk; \
             to run them on this machine instead, add `--runner host`",
        )?;
        let settings = tusk_kubernetes::Settings {
            namespace: self.namespace,
            worker_image,
            pull_policy: self.image_pull_policy,
            pull_secrets: self.image_pull_secret,
            service_account: self.worker_service_account,
            private: self.private,
        };
        let address = self
            .worker_address
            .map(|address| address.parse::<tusk_client::Address>())
            .transpose()?;
        let address = address
            .map(|address| address.to_string().split_once("://").unwrap_or_default().1.into());
        Ok(Workers::Pods { settings, address, follows_resources: self.pipeline_resources })
    }
}

fn parse_listen(text: &str) -> Result<SocketAddr> {
    text.to_socket_addrs()?.min().context("it has no address")
}

/// Also returns what to tell the user. A server can do without a port that nobody has asked for.
fn open_gateway(
    chosen: Option<SocketAddr>,
    main: SocketAddr,
    is_tls: bool,
) -> Result<(Option<TcpListener>, String)> {
    let address =
        chosen.unwrap_or((Ipv4Addr::LOCALHOST, if main.port() == 0 { 0 } else { S3_PORT }).into());
    match TcpListener::bind(address) {
        Ok(listener) => {
            let news = format!(
                "The S3 gateway is at http{}://{}",
                if is_tls { "s" } else { "" },
                listener.local_addr()?
            );
            Ok((Some(listener), news))
        }
        Err(why) if chosen.is_none() => Ok((
            None,
            format!(
                "The S3 gateway cannot listen on {address}: {why}; choose an address with --s3-listen"
            ),
        )),
        Err(why) => {
            bail!("cannot listen on {address}: {why}; choose another address with --s3-listen")
        }
    }
}

/// Run the server
#[derive(Args)]
#[command(
    after_help = "A new store gets a root token, which is saved in the config file. To choose the token, or to \
replace a lost one, set TUSK_ROOT_TOKEN."
)]
pub struct Serve {
    /// The server's own folder [default: ~/.tusk]
    #[arg(long, value_parser = crate::local_path::create_local_path_parser())]
    dir: Option<PathBuf>,
    /// The address for gRPC, the console, /metrics and /healthz. Port 0 picks a free one
    #[arg(long, default_value = "127.0.0.1:30650", value_name = "IP:PORT", value_parser = parse_listen)]
    listen: SocketAddr,
    /// The address for the S3 gateway [default: 127.0.0.1:30600, or with --listen on port 0 a free port]
    #[arg(long, value_name = "IP:PORT", value_parser = parse_listen)]
    s3_listen: Option<SocketAddr>,
    /// Want no token. Only on a loopback address
    #[arg(long)]
    no_auth: bool,
    /// Speak only TLS, with this certificate chain in PEM. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Let every user's URLs read and write here with the server's cloud credentials, as in s3://BUCKET/PREFIX [default: only admins' URLs use them]
    #[arg(long, value_name = "URL")]
    allow_bucket: Vec<AllowedBucket>,
    #[command(flatten)]
    engine: Engine,
    #[command(flatten)]
    pods: Pods,
}

impl Serve {
    pub fn run(self, _: &Session) -> Result<()> {
        let dir = self.dir.map_or_else(|| config::home().map(|home| home.join(".tusk")), Ok)?;
        let tls = self
            .tls_cert
            .clone()
            .zip(self.tls_key)
            .map(|(certificate, key)| TlsFiles { certificate, key });
        let (s3_listener, gateway) = open_gateway(self.s3_listen, self.listen, tls.is_some())?;
        let mut config = tusk_server::Config {
            s3_listener,
            no_auth: self.no_auth,
            tls,
            ..self.engine.config(self.listen)?
        };
        config.remote.allowed_buckets = self.allow_bucket;
        let is_in_cluster = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        match self.engine.runner {
            Runner::Kubernetes => config.workers = self.pods.workers()?,
            Runner::Auto if is_in_cluster => config.workers = self.pods.workers()?,
            _ if self.pods.worker_image.is_some() || self.pods.pipeline_resources => {
                bail!("the flags for pods need `--runner kubernetes`")
            }
            _ => {}
        }
        let Some(server) = self.engine.start(&dir, config)? else {
            bail!(
                "another Tusk process is using {}; stop it, or choose another --dir",
                dir.display()
            );
        };
        let certificates =
            self.tls_cert.map(std::fs::read_to_string).transpose()?.unwrap_or_default();
        let advice = save_context(&server, &certificates)?;
        Ok(server.run_until_stopped(|| {
            for line in [gateway]
                .into_iter()
                .chain(advice)
                .chain([format!("Tusk is listening on {}", server.endpoint.address)])
            {
                match self.engine.log_format {
                    LogFormat::Json => tracing::info!("{line}"),
                    LogFormat::Text => output::note(line),
                }
            }
        })?)
    }
}

/// Gives the store a root token if it has none, and tells the config file of the server. Returns what
/// the user still has to do to reach it.
fn save_context(server: &Server, certificates: &str) -> Result<Option<String>> {
    let chosen = secret(ROOT_TOKEN_VARIABLE);
    let drawn = server.draw_root_token()?.filter(|_| chosen.is_none());
    let (token, address) = (chosen.or(drawn.clone()), server.endpoint.address.parse()?);
    // The token is saved before it counts, so that no crash leaves a store that nobody can enter.
    let saved = Config::edit(|config| {
        Ok((
            config.remember_server(
                server.store_id(),
                server.restored_from(),
                &address,
                certificates,
                token.as_deref(),
            ),
            config.active_name(),
        ))
    });
    let advice = match saved {
        Err(error) if drawn.is_some() => return Err(error).context(format!("cannot save the root token; set PACH_CONFIG or {ROOT_TOKEN_VARIABLE}")),
        Err(error) => Some(format!("The config file is not updated: {error}")),
        Ok((None, _)) => Some(format!("The config file has no token for this store. To set a new one, start with {ROOT_TOKEN_VARIABLE}.")),
        Ok((Some(name), active)) => (name != active).then(|| format!("Another context is active. To use this server: tusk config set active-context {name}")),
    };
    token.map_or(Ok(()), |token| server.set_root_token(&token))?;
    Ok(advice)
}
