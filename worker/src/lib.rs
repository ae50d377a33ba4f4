//! The worker: it dials the server, lays out the datums that it is sent, and runs the user's code.
//!
//! One thread does all the work. While the code runs, it moves the next inputs and the last outputs.
//! Another only tells the server that the worker lives.

mod batching;
mod buckets;
mod datum;
mod debug;
mod disk;
mod environment;
mod link;
mod log;
#[cfg(target_os = "linux")]
mod namespace;
mod peer;
mod pipes;
mod probe;
mod process;
mod read_monitor;
mod reader_counter;
mod relay;
mod sandbox;
mod scratch;
mod standing;
mod stream;
mod tunnel;
mod user;

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
};
use tusk_client::Address;

use self::{
    batching::Batching,
    datum::Runner,
    link::{Broken, Link},
    sandbox::Sandbox,
    scratch::ScratchSpace,
};
pub use self::{
    batching::request_next_datum,
    debug::{RECIPE_FILE, debug},
};

pub struct Options<'a> {
    pub server: Address,
    pub token: String,
    pub name: String,
    pub scratch: &'a Path,
    /// Whether it runs in the user's image, where `/pfs` is a volume.
    pub in_image: bool,
    /// Who to become, if anyone.
    pub user: &'a str,
    /// Whether it ends when its stdin does.
    pub is_attached: bool,
    /// Whether it runs in a container that does not share the host's network.
    pub has_private_network: bool,
    /// The socket through which the server requests connections to the code's port, if any.
    pub tunnel_socket: Option<PathBuf>,
    /// The GPUs that the code may see, if that is to be limited.
    pub gpus: Option<String>,
    /// Where it is to write secrets.
    pub secret_folders: &'a [PathBuf],
}

/// Fails where a worker would have to do without `/pfs`.
pub fn probe(scratch: &Path) -> Result<()> {
    if Sandbox::enter(scratch, &[])?.is_namespace {
        Ok(())
    } else {
        bail!("there are no mount namespaces here")
    }
}

/// Works until it is ended, or the server has no use for it. The process must have no other thread yet.
pub fn run(options: Options) -> Result<()> {
    process::adopt_descendants();
    let sandbox = if options.in_image {
        Sandbox::in_image(options.scratch)
    } else {
        Sandbox::enter(options.scratch, options.secret_folders)
    };
    let mut sandbox = sandbox.context("cannot set up the scratch folder")?;
    sandbox.shares_network = options.is_attached && !options.has_private_network;
    if !options.user.is_empty() {
        let home =
            user::assume(options.user, &[&sandbox.own_folders(), options.secret_folders].concat())
                .with_context(|| format!("cannot become the user {}", options.user))?;
        sandbox.env.extend(home.map(|home| ("HOME".into(), home.into())));
    }
    // Otherwise the code, which has the same user, could read this process's memory and variables.
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;

    let side = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    // As a container's first process, it would otherwise ignore the signal.
    let mut terminate = side.block_on(async { signal(SignalKind::terminate()) })?;
    side.spawn(async move {
        terminate.recv().await;
        process::exit()
    });
    if options.is_attached {
        std::thread::spawn(|| {
            io::copy(&mut io::stdin(), &mut io::sink()).ok();
            process::exit()
        });
    }
    if let Some(socket_path) = &options.tunnel_socket {
        side.spawn(tunnel::serve_tunnel(socket_path.clone()));
    }
    let relay_port = side.block_on(relay::start(&options.server, !options.is_attached))?;
    let batching = side.block_on(Batching::start())?;
    if let Some(gpus) = &options.gpus {
        sandbox.fixed_env.extend([
            ("CUDA_VISIBLE_DEVICES".into(), gpus.into()),
            ("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into()),
        ]);
    }
    sandbox
        .fixed_env
        .insert(tusk_proto::WORKER_PORT_VARIABLE.into(), batching.port.to_string().into());
    let runtime = Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let mut link = Link::open(&options, &sandbox, side.handle().clone()).await?;
        let mut scratch_space = ScratchSpace::scan(&sandbox, link.setup());
        loop {
            let runner =
                Runner::new(&sandbox, &mut scratch_space, &mut link, relay_port, &batching)?;
            let Err(error) = runner.work().await;
            process::kill_leftovers();
            if error.downcast::<Broken>()? == Broken::Stream {
                link.start_over().await?;
            }
        }
    })
}
