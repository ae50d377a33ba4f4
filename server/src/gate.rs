//! Turns a request's token into its caller. What the caller may do is each handler's to check.

use std::{net::IpAddr, sync::Arc};

use axum::http::{header::HOST, uri::Authority};
use tonic::{Request, Status, service::Interceptor};
use tusk_auth::{Caller, tokens};
use tusk_format::Hash;
use tusk_pps::Pps;
use tusk_proto::TOKEN_HEADER;

use crate::failure::Outcome;

pub fn secret_in<T>(request: &Request<T>) -> Result<&str, Status> {
    let secret = request.metadata().get(TOKEN_HEADER).and_then(|secret| secret.to_str().ok());
    secret
        .filter(|secret| !secret.is_empty())
        .ok_or_else(|| Status::unauthenticated("no authentication token (try logging in)"))
}

pub fn bad_token() -> Status {
    Status::unauthenticated(
        "provided auth token is corrupted or has expired (try logging in again)",
    )
}

/// The host and port that the client thinks it is talking to.
pub fn authority(request: &axum::extract::Request) -> Option<Authority> {
    request
        .uri()
        .authority()
        .cloned()
        .or_else(|| request.headers().get(HOST)?.to_str().ok()?.parse().ok())
}

/// The hash of the caller's token.
#[derive(Clone, Copy)]
pub struct Credential(pub Hash);

#[derive(Clone)]
pub struct Gate {
    pps: Arc<Pps>,
    pub is_open: bool,
    /// Of whoever can read the server's own folder.
    local: Hash,
    /// Reads the metrics and nothing else.
    metrics: Option<Hash>,
}

impl Gate {
    pub fn new(
        pps: Arc<Pps>,
        local_secret: &str,
        metrics_secret: Option<&str>,
        is_open: bool,
    ) -> Self {
        Self {
            pps,
            is_open,
            local: tokens::hash(local_secret),
            metrics: metrics_secret.map(tokens::hash),
        }
    }

    /// Whose token has this hash, unless it is a pipeline's.
    pub fn holder_of(&self, hash: Hash) -> Outcome<Option<Caller>> {
        match hash == self.local {
            true => Ok(Some(Caller::Root)),
            false => Ok(self.pps.pfs.read(|view| tokens::holder(view, hash))?),
        }
    }

    pub fn holder(&self, secret: &str) -> Outcome<Caller> {
        Ok(self
            .holder_of(tokens::hash(secret))?
            .or_else(|| self.pps.holder(secret))
            .ok_or_else(bad_token)?)
    }

    /// A server that wants no token must not answer a web page whose own name was made to lead to it.
    pub fn is_misaddressed(&self, request: &axum::extract::Request) -> bool {
        let is_local = |host: &str| {
            host == "localhost"
                || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        };
        self.is_open && !authority(request).is_some_and(|authority| is_local(authority.host()))
    }

    /// Lets everyone in, and names those who have a token.
    pub fn ajar(mut self) -> impl Interceptor + Clone {
        move |mut request: Request<()>| {
            let trial =
                self.call(Request::from_parts(request.metadata().clone(), Default::default(), ()));
            request
                .extensions_mut()
                .extend(trial.map(|named| named.into_parts().1).unwrap_or_default());
            Ok(request)
        }
    }

    pub fn may_scrape(&self, secret: &str) -> bool {
        let is_admin =
            |caller: Caller| self.pps.pfs.read(|view| caller.is_admin(view)).unwrap_or(false);
        self.is_open
            || self.metrics == Some(tokens::hash(secret))
            || self.holder(secret).is_ok_and(is_admin)
    }
}

impl Interceptor for Gate {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let caller = if self.is_open { Caller::Anyone } else { self.holder(secret_in(&request)?)? };
        let credential = Credential(tokens::hash(secret_in(&request).unwrap_or_default()));
        request.extensions_mut().insert(credential);
        request.extensions_mut().insert(caller);
        Ok(request)
    }
}
