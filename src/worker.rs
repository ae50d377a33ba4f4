use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use tusk_client::{Address, Trust};
use tusk_proto::{WORKER_CERTIFICATE_VARIABLE, WORKER_TOKEN_VARIABLE};

use crate::session::Session;

/// Run datums for a server. Runners start this; users do not
#[derive(Args)]
pub struct Worker {
    #[arg(long, required_unless_present_any = ["probe", "install", "debug"])]
    server: Option<Address>,
    /// Reach that server through this Unix socket
    #[arg(long)]
    server_socket: Option<String>,
    /// Serve the connections that the server requests through this Unix socket
    #[arg(long)]
    tunnel_socket: Option<PathBuf>,
    /// It runs in a container that does not share the host's network
    #[arg(long)]
    private_network: bool,
    /// The name that the server gave this worker
    #[arg(long, default_value = "")]
    name: String,
    /// An empty folder for datums
    #[arg(long)]
    scratch: PathBuf,
    /// It runs in the user's image, and /pfs is a volume
    #[arg(long)]
    in_image: bool,
    /// Become this user
    #[arg(long, default_value = "")]
    user: String,
    /// A folder to make for a secret
    #[arg(long)]
    secret_folder: Vec<PathBuf>,
    /// The GPUs that its code may see
    #[arg(long)]
    gpus: Option<String>,
    /// End when stdin does
    #[arg(long)]
    attached: bool,
    /// Only find out whether user code would get a /pfs
    #[arg(long)]
    probe: bool,
    /// Only copy this program into the folder
    #[arg(long)]
    install: bool,
    /// Run these words, or else the command, on the datum that `tusk debug` has put in the folder
    #[arg(long)]
    debug: bool,
    #[arg(last = true)]
    words: Vec<String>,
}

impl Worker {
    pub fn run(self, _: &Session) -> Result<()> {
        if self.install {
            std::fs::copy(std::env::current_exe()?, self.scratch.join("tusk"))?;
            return Ok(std::os::unix::fs::symlink("tusk", self.scratch.join("pachctl"))?);
        }
        if self.debug {
            return tusk_worker::debug(&self.scratch, self.in_image, &self.words);
        }
        let Some(mut server) = self.server else { return tusk_worker::probe(&self.scratch) };
        if let Some(socket_path) = self.server_socket {
            server = server.with_socket_path(socket_path);
        }
        tusk_worker::run(tusk_worker::Options {
            server: server.trusting(Trust::Own(
                std::env::var(WORKER_CERTIFICATE_VARIABLE).unwrap_or_default(),
            )),
            token: std::env::var(WORKER_TOKEN_VARIABLE).context(WORKER_TOKEN_VARIABLE)?,
            name: self.name,
            scratch: &self.scratch,
            in_image: self.in_image,
            user: &self.user,
            is_attached: self.attached,
            has_private_network: self.private_network,
            tunnel_socket: self.tunnel_socket,
            gpus: self.gpus,
            secret_folders: &self.secret_folder,
        })
    }
}

/// End the datum before, and wait until the next is in /pfs and its variables in /pfs/.env
#[derive(Args)]
pub struct Next {
    /// Why the datum before has failed
    #[arg(long, default_value = "", hide_default_value = true)]
    error: String,
}

impl Next {
    pub fn run(self, _: &Session) -> Result<()> {
        tusk_worker::request_next_datum(self.error)
    }
}

/// Create the Kubernetes Secret with the server's tokens and key, unless it exists. The chart runs this
#[derive(Args)]
pub struct Bootstrap {
    secret_name: String,
}

impl Bootstrap {
    pub fn run(self, _: &Session) -> Result<()> {
        tusk_kubernetes::ensure_auth_secret(&self.secret_name)
            .map_err(anyhow::Error::from_boxed)
            .with_context(|| format!("cannot create the Secret {}", self.secret_name))
    }
}

/// Run a template or a filter for a server
#[derive(Args)]
pub struct Evaluate;

impl Evaluate {
    pub fn run(self, _: &Session) -> Result<()> {
        tusk_script::serve().map_err(anyhow::Error::msg)
    }
}
