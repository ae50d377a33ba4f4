//! The worker's end of the reverse tunnel through which the server reaches a service in a container.
//!
//! The worker keeps one idle connection open. The server writes a port number to it (two bytes, big
//! endian), and the worker answers with one byte once it has connected to that port.

use std::{io, path::PathBuf, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpStream, UnixStream},
};
use tusk_proto::on_loopback;

const RECONNECT_DELAY: Duration = Duration::from_millis(100);

/// Serves the connections that the server requests through `socket_path`, until the worker exits.
pub async fn serve_tunnel(socket_path: PathBuf) {
    loop {
        let request = async {
            let mut client = UnixStream::connect(&socket_path).await?;
            let port = client.read_u16().await?;
            io::Result::Ok((client, port))
        };
        match request.await {
            Ok((client, port)) => _ = tokio::spawn(forward_connection(client, port)),
            Err(_) => tokio::time::sleep(RECONNECT_DELAY).await,
        }
    }
}

async fn forward_connection(mut client: UnixStream, port: u16) -> io::Result<()> {
    let mut service = TcpStream::connect(&on_loopback(port)[..]).await?;
    service.set_nodelay(true)?;
    client.write_u8(0).await?;
    copy_bidirectional(&mut client, &mut service).await?;
    Ok(())
}
