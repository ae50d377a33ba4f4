//! Tells the server when a service's or spout's process is up.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::net::TcpStream;
use tusk_proto::{on_loopback, v1::report::Body};

use crate::link::Link;

/// A process with no port is up once it has lasted this long.
const SETTLED: Duration = Duration::from_secs(5);

pub struct Probe {
    port: Option<u16>,
    started: Instant,
    /// The session that knows.
    told: Option<u64>,
    due: tokio::time::Instant,
}

impl Probe {
    pub fn new(port: Option<u16>) -> Self {
        Self { port, started: Instant::now(), told: None, due: tokio::time::Instant::now() }
    }

    pub async fn wait(&mut self) -> &mut Self {
        tokio::time::sleep_until(self.due).await;
        self
    }

    pub async fn look(&mut self, link: &mut Link) -> Result<()> {
        let is_up = match self.port {
            _ if self.told.is_some() => true,
            Some(port) => TcpStream::connect(&on_loopback(port)[..]).await.is_ok(),
            None => self.started.elapsed() >= SETTLED,
        };
        if is_up && self.told.replace(link.session()) != self.told {
            link.push(Body::Ready(self.port.unwrap_or_default().into())).await?;
        }
        self.due =
            tokio::time::Instant::now() + Duration::from_millis(if is_up { 1000 } else { 25 });
        Ok(())
    }
}
