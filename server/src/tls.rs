//! TLS. Users get the operator's certificate, which is read again whenever its files change. The
//! server's own workers get one that the server makes, so the operator's need not name their address.

use std::{fs, io, path::PathBuf, sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use rcgen::{CertificateParams, KeyPair};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::{ClientHello, ResolvesServerCert},
        sign::CertifiedKey,
    },
};
use tusk_pps::Key;
use tusk_proto::OWN_TLS_NAME;

/// Both are PEM.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

type Versions = [Option<SystemTime>; 2];

#[derive(Debug)]
struct Certificates {
    files: TlsFiles,
    public: Mutex<(Versions, Arc<CertifiedKey>)>,
    own: Arc<CertifiedKey>,
}

fn certified(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> io::Result<Arc<CertifiedKey>> {
    Ok(CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider())
        .map_err(io::Error::other)?
        .into())
}

impl TlsFiles {
    fn versions(&self) -> Versions {
        [&self.certificate, &self.key]
            .map(|path| fs::metadata(path).and_then(|file| file.modified()).ok())
    }

    fn load(&self) -> io::Result<Arc<CertifiedKey>> {
        let failed = |path: &PathBuf, why: &dyn std::fmt::Display| {
            io::Error::other(format!("cannot use {} for TLS: {why}", path.display()))
        };
        let chain = CertificateDer::pem_file_iter(&self.certificate).and_then(Iterator::collect);
        let chain = chain.map_err(|why| failed(&self.certificate, &why))?;
        let key = PrivateKeyDer::from_pem_file(&self.key).map_err(|why| failed(&self.key, &why))?;
        certified(chain, key).map_err(|why| failed(&self.certificate, &why))
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        if hello.server_name() == Some(OWN_TLS_NAME) {
            return Some(self.own.clone());
        }
        let (mut public, versions) = (self.public.lock(), self.files.versions());
        if std::mem::replace(&mut public.0, versions) != versions {
            match self.files.load() {
                Ok(renewed) => public.1 = renewed,
                Err(error) => tracing::warn!(%error, "keeping the old certificate"),
            }
        }
        Some(public.1.clone())
    }
}

/// Also returns the certificate for workers. It follows from the key, so pods still trust it after a restart.
pub fn acceptor(files: TlsFiles, key: &Key) -> io::Result<(TlsAcceptor, String)> {
    const ED25519_PKCS8_HEADER: &[u8] =
        b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
    let private = [ED25519_PKCS8_HEADER, &key.derive("own certificate", &()).0].concat();
    let sign = || {
        CertificateParams::new([OWN_TLS_NAME.into()])?
            .self_signed(&KeyPair::try_from(&private[..])?)
    };
    let own = sign().map_err(io::Error::other)?;
    let certificates = Certificates {
        public: (files.versions(), files.load()?).into(),
        own: certified(vec![own.der().clone()], PrivateKeyDer::Pkcs8(private.into()))?,
        files,
    };
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(certificates));
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok((Arc::new(config).into(), own.pem()))
}
