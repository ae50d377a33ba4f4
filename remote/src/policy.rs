//! Which URLs the server may use for a user.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use ipnet::IpNet;
use tusk_pfs::{Error, Result};
use url::{Host, Url};

use crate::{AllowedBucket, credentials::convert_own_minio_url, shown};

/// Addresses that are not on the public internet. 168.63.129.16 is Azure's metadata service, and
/// the two IPv6 networks are tunnels that can hold any IPv4 address.
static INTERNAL: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let networks = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 \
        192.0.0.0/24 192.168.0.0/16 198.18.0.0/15 224.0.0.0/3 ::/3 4000::/2 8000::/1 2001::/32 2002::/16";
    networks.split_whitespace().map(|network| network.parse().expect("the list is valid")).collect()
});

#[derive(Debug, Default)]
pub struct Policy {
    pub allowed_networks: Vec<IpNet>,
    pub allowed_buckets: Vec<AllowedBucket>,
    /// Canonical, as are the server's own.
    pub allowed_folders: Vec<PathBuf>,
    pub own_folders: Vec<PathBuf>,
    pub own_bucket: Option<Url>,
}

/// The IPv4 address that an IPv6 one stands for, if any.
fn unwrapped(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        plain => plain,
    }
}

/// Whether the key has the form of a pack or record, in any store or backup.
fn is_of_a_store(key: &str) -> bool {
    let mut names = key.rsplit('/');
    let is_numbered = names
        .next()
        .is_some_and(|name| name.len() == 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit()));
    is_numbered
        && names.next().is_some_and(|folder| ["packs", "journal", "snapshots"].contains(&folder))
}

impl Policy {
    pub fn check_address(&self, address: IpAddr) -> Result<(), String> {
        let address = unwrapped(address);
        let is_in = |networks: &[IpNet]| networks.iter().any(|network| network.contains(&address));
        if is_in(&INTERNAL) && !is_in(&self.allowed_networks) {
            return Err(format!(
                "{address} is not a public address; the operator can allow it with `tusk serve --allow-network`"
            ));
        }
        Ok(())
    }

    /// A host that has a name is checked when that is looked up.
    pub(crate) fn check_host(&self, url: &Url) -> Result<(), String> {
        match Host::parse(url.host_str().unwrap_or_default()).map_err(|why| why.to_string())? {
            Host::Ipv4(address) => self.check_address(address.into()),
            Host::Ipv6(address) => self.check_address(address.into()),
            Host::Domain(_) => Ok(()),
        }
    }

    pub(crate) fn check_file(&self, path: &Path) -> Result<(), String> {
        let real = path
            .ancestors()
            .find_map(|known| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?)))
            .unwrap_or_default();
        let is_in = |folders: &[PathBuf]| folders.iter().any(|folder| real.starts_with(folder));
        if !is_in(&self.allowed_folders) {
            return Err(format!(
                "{} is on the server's own disk; the operator can allow a folder with `tusk serve --allow-folder`",
                path.display()
            ));
        }
        if is_in(&self.own_folders) || is_of_a_store(&real.to_string_lossy()) {
            return Err(format!("{} belongs to the server itself", path.display()));
        }
        Ok(())
    }

    pub(crate) fn check_key(&self, url: &Url, key: &str) -> Result<(), String> {
        let is_own = self.own_bucket.as_ref().is_some_and(|own| {
            let bucket = if url.scheme() == "minio" {
                url.path_segments().and_then(|mut names| names.next())
            } else {
                url.host_str()
            };
            let prefix = object_store::path::Path::from_url_path(own.path()).unwrap_or_default();
            bucket.zip(own.host_str()).is_some_and(|(named, own)| named.eq_ignore_ascii_case(own))
                && Path::new(key).starts_with(prefix.as_ref())
        });
        if is_own || is_of_a_store(key) {
            Err(format!("{} reaches into the server's own store, or a backup", shown(url)))
        } else {
            Ok(())
        }
    }

    /// Gives the URL the one spelling of its scheme, and refuses what can be refused without a request.
    pub fn admit(&self, text: &str) -> Result<Url> {
        let invalid = |why: &str| {
            Error::Invalid(format!(
                "the URL {why}; the schemes are http, https, s3, gs, azblob, wasb, minio and file"
            ))
        };
        let (scheme, rest) = text.split_once("://").ok_or_else(|| invalid("has no scheme"))?;
        let scheme = match scheme.to_lowercase().as_str() {
            "gcs" => "gs".into(),
            "azblob" | "wasb" => "az".into(),
            known @ ("http" | "https" | "s3" | "gs" | "az" | "minio" | "file") => known.to_owned(),
            _ => return Err(invalid("has an unknown scheme")),
        };
        let url = Url::parse(&format!("{scheme}://{rest}"))
            .map_err(|why| invalid(&format!("is invalid ({why})")))?;
        let is_web = scheme.starts_with("http");
        if !is_web
            && (url.query().is_some() || url.fragment().is_some() || url.authority().contains('@'))
        {
            return Err(Error::Invalid(format!(
                "{} has a user, a query or a `#`; a bucket's settings are the server's own",
                shown(&url)
            )));
        }
        let url = convert_own_minio_url(&url).unwrap_or(url);
        let key = object_store::path::Path::from_url_path(url.path()).unwrap_or_default();
        let checked = match url.scheme() {
            _ if is_web => self.check_host(&url),
            "minio" => self
                .check_host(&url)
                .and(self.check_key(&url, key.as_ref().split_once('/').unwrap_or_default().1)),
            "file" => self
                .check_file(&url.to_file_path().map_err(|()| invalid("is no path on the server"))?),
            _ => self.check_key(&url, key.as_ref()),
        };
        checked.map_err(Error::Denied).map(|()| url)
    }
}

#[test]
fn only_public_places_and_allowed_ones_are_admitted() {
    let policy = Policy {
        allowed_networks: vec!["10.1.0.0/16".parse().unwrap()],
        own_bucket: "s3://data/tusk".parse().ok(),
        ..Policy::default()
    };
    let refused = "http://127.0.0.1/ http://2130706433/ http://0x7f.1/ http://0/ HTTP://169.254.169.254/x http://10.2.0.1/ http://172.31.0.1/ \
        http://192.168.1.1/ http://100.100.100.200/ http://[::1]/ http://[::]/ http://[::ffff:127.0.0.1]/ http://[64:ff9b::a9fe:a9fe]/ \
        http://[fd00:ec2::254]/ http://[fe80::1]/ http://[2002:7f00:1::]/ http://public.example@127.0.0.1/ minio://127.1:9000/b/x \
        file:///etc/passwd ftp://public.example/ s3://data/tusk s3://DATA/tusk/x s3://data/other/../tusk/x s3://data/%74usk/x \
        minio://public.example/data/tusk/x s3://backups/t/packs/0123456789abcdef s3://b/x?endpoint=127.0.0.1 az://c@elsewhere.example/x";
    refused.split_whitespace().for_each(|url| assert!(policy.admit(url).is_err(), "{url}"));
    let admitted = "https://public.example/x?signed http://8.8.8.8/ http://[2606:4700::1]/ http://10.1.2.3/ s3://data/tusks/x s3://other/tusk gcs://b/x";
    admitted.split(' ').for_each(|url| assert!(policy.admit(url).is_ok(), "{url}"));
}
