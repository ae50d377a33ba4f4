//! Gives the user's code the server's API on a plain local port, as Pachyderm's clients expect.

use std::{fs, io, net::Ipv4Addr, sync::Arc};

use anyhow::Result;
use serde_json::json;
use tokio::{
    io::copy_bidirectional_with_sizes,
    net::{TcpListener, TcpStream, UnixStream},
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, pem::PemObject},
    },
};
use tusk_client::Address;
use tusk_proto::{OWN_TLS_NAME, v1::Setup};

use crate::{process::Environment, sandbox::Sandbox};

const BUFFER_BYTES: usize = 256 << 10;

fn connector(pem: &str) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pem.as_bytes())?)?;
    let config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into())
}

async fn relay(
    mut client: TcpStream,
    address: Address,
    tls: Option<TlsConnector>,
) -> io::Result<(u64, u64)> {
    client.set_nodelay(true)?;
    if let Some(path) = address.get_socket_path() {
        let mut server = UnixStream::connect(path).await?;
        return copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES)
            .await;
    }

    let mut server = TcpStream::connect(address.host_and_port()).await?;
    server.set_nodelay(true)?;
    let Some(tls) = tls else {
        return copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES)
            .await;
    };
    let mut server =
        tls.connect(OWN_TLS_NAME.try_into().expect("the name is valid"), server).await?;
    copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES).await
}

/// Where code that was written for Pachyderm looks.
const POD_PORT: u16 = 1653;

/// Returns the port. It adds no token, so it gives others on the machine nothing.
pub async fn start(server: &Address, is_in_pod: bool) -> Result<u16> {
    // A pod on the host's network may find it taken.
    let ports = is_in_pod.then_some(POD_PORT).into_iter().chain([0]);
    let addresses: Vec<_> =
        ports.map(|port| std::net::SocketAddr::from((Ipv4Addr::LOCALHOST, port))).collect();
    let (listener, tls) = (
        TcpListener::bind(&addresses[..]).await?,
        server.own_certificate().map(connector).transpose()?,
    );
    let (port, server) = (listener.local_addr()?.port(), server.clone());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, server.clone(), tls.clone()));
        }
    });
    Ok(port)
}

/// Writes the config file that leads the CLI and the SDK to the port, and returns their variables.
pub fn announce(sandbox: &Sandbox, port: u16, setup: &Setup) -> io::Result<Environment> {
    let (path, token) = (sandbox.root.join("config.json"), &setup.code_token);
    let context = json!({"pachd_address": format!("grpc://127.0.0.1:{port}"), "session_token": token, "project": setup.env.get("PPS_PROJECT_NAME")});
    fs::write(
        &path,
        json!({"v2": {"active_context": "worker", "contexts": {"worker": context}}}).to_string(),
    )?;
    let port = port.to_string();
    let variables = [
        ("PACH_TOKEN", token.as_str()),
        ("PACH_PYTHON_AUTH_TOKEN", token),
        ("PACHD_PEER_SERVICE_HOST", "127.0.0.1"),
        ("PACHD_PEER_SERVICE_PORT", &port),
        ("PEER_PORT", &port),
        ("PACH_IN_WORKER", "true"),
    ];
    Ok(variables
        .into_iter()
        .map(|(name, value)| (name.into(), value.into()))
        .chain([("PACH_CONFIG".into(), path.into())])
        .collect())
}
