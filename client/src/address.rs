use std::{fmt, str::FromStr};

use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tusk_proto::OWN_TLS_NAME;
use url::Url;

use crate::{Error, Result};

const DEFAULT_PORT: u16 = 30650;

/// A server's address, `[grpc[s]://]host[:port]`, and whom to believe there.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    host: String,
    port: u16,
    pub(crate) is_tls: bool,
    trust: Trust,
    /// If set, connections go to this Unix socket, without TLS, instead of the host and port.
    socket_path: Option<String>,
}

/// Certificates are in PEM.
#[derive(Clone, Debug, PartialEq)]
pub enum Trust {
    System,
    Authorities(String),
    /// The certificate that a server shows to its own workers, under whatever address.
    Own(String),
}

impl Address {
    pub fn trusting(self, trust: Trust) -> Self {
        Self { trust, ..self }
    }

    /// Returns the address of the same server as a container reaches it, through `socket_path`.
    pub fn with_socket_path(self, socket_path: String) -> Self {
        Self { socket_path: Some(socket_path), is_tls: false, ..self }
    }

    pub fn get_socket_path(&self) -> Option<&str> {
        self.socket_path.as_deref()
    }

    pub fn host_and_port(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// The certificate to expect there, if it is one that a server shows to its own workers.
    pub fn own_certificate(&self) -> Option<&str> {
        match &self.trust {
            Trust::Own(pem) if self.is_tls => Some(pem),
            _ => None,
        }
    }

    pub(crate) fn endpoint(&self) -> Result<Endpoint> {
        let scheme = if self.is_tls { "https" } else { "http" };
        let endpoint = Endpoint::from_shared(match &self.socket_path {
            Some(path) => format!("unix://{path}"),
            None => format!("{scheme}://{}:{}", self.host, self.port),
        });
        let tls = ClientTlsConfig::new().domain_name(self.host.trim_matches(['[', ']']));
        let endpoint = endpoint.and_then(|endpoint| match &self.trust {
            _ if !self.is_tls => Ok(endpoint),
            Trust::System => endpoint.tls_config(tls.with_native_roots()),
            Trust::Authorities(pem) => {
                endpoint.tls_config(tls.ca_certificate(Certificate::from_pem(pem)))
            }
            Trust::Own(pem) => endpoint.tls_config(
                tls.ca_certificate(Certificate::from_pem(pem)).domain_name(OWN_TLS_NAME),
            ),
        });
        endpoint.map_err(|why| {
            let cause = std::error::Error::source(&why).unwrap_or(&why);
            Error::Invalid(format!("cannot use the address {self}: {cause}"))
        })
    }

    pub(crate) fn is_same_server(&self, other: &Self) -> bool {
        let host = |address: &Self| address.host.replace("localhost", "127.0.0.1");
        (host(self), self.port) == (host(other), other.port)
    }
}

impl Default for Address {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: DEFAULT_PORT,
            is_tls: false,
            trust: Trust::System,
            socket_path: None,
        }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |why: &str| {
            Error::Invalid(format!(
                "the address {text:?} {why}; write it as grpc://HOST:PORT, or with TLS as grpcs://HOST:PORT"
            ))
        };
        let (scheme, rest) = text.split_once("://").unwrap_or(("grpc", text));
        let is_tls = match scheme {
            "grpc" | "http" => false,
            "grpcs" | "https" => true,
            _ => return Err(invalid("has an unknown scheme")),
        };
        let url = Url::parse(&format!("grpc://{rest}"))
            .map_err(|why| invalid(&format!("is invalid ({why})")))?;
        if url.path().len() > 1 || url.query().is_some() || url.authority().contains('@') {
            return Err(invalid("has more than a host and a port"));
        }
        let host = url.host_str().ok_or_else(|| invalid("has no host"))?;
        Ok(Self {
            host: host.into(),
            port: url.port().unwrap_or(DEFAULT_PORT),
            is_tls,
            trust: Trust::System,
            socket_path: None,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "grpc{}://{}:{}", if self.is_tls { "s" } else { "" }, self.host, self.port)
    }
}
