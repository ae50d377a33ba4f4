//! Only a token's hash is stored. It is also what is compared, so timing tells nothing of the token.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tusk_format::Hash;
use tusk_pfs::{Error, Result, Time, Transaction, journal::View};

use crate::{Caller, grants::check_subject};

const ROOT_ROW: &str = "root-token";
const ROBOT_ROWS: &str = "token/";
const MAX_LIFETIME: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Clone, Serialize, Deserialize)]
pub struct Token {
    pub subject: String,
    pub expires: Option<Time>,
}

impl Token {
    fn has_expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= Time::now())
    }
}

pub fn draw() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

pub fn hash(secret: &str) -> Hash {
    Hash::of_chunk(secret.as_bytes())
}

pub fn root(view: &View) -> Result<Option<Hash>> {
    view.get(ROOT_ROW)
}

pub fn set_root(txn: &mut Transaction, secret: &str) -> Result<()> {
    if secret.is_empty() || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::Invalid(
            "a token needs printable ASCII characters and no spaces".into(),
        ));
    }
    if root(txn)? != Some(hash(secret)) {
        txn.put(ROOT_ROW.into(), &hash(secret));
    }
    Ok(())
}

pub(crate) fn valid_robot(view: &View, hash: Hash) -> Result<Option<Token>> {
    Ok(view.get::<Token>(&format!("{ROBOT_ROWS}{hash}"))?.filter(|token| !token.has_expired()))
}

/// The holder of the root token or of a robot's.
pub fn holder(view: &View, hash: Hash) -> Result<Option<Caller>> {
    if root(view)? == Some(hash) {
        return Ok(Some(Caller::Root));
    }
    Ok(valid_robot(view, hash)?.map(|token| Caller::Robot { token, hash }))
}

/// The robot's name may have `robot:` before it.
pub fn issue(txn: &mut Transaction, robot: &str, lifetime: Option<Duration>) -> Result<String> {
    let subject = format!("robot:{}", robot.strip_prefix("robot:").unwrap_or(robot));
    check_subject(&subject)?;
    let (secret, expires) =
        (draw(), lifetime.map(|lifetime| (SystemTime::now() + lifetime.min(MAX_LIFETIME)).into()));
    txn.put(format!("{ROBOT_ROWS}{}", hash(&secret)), &Token { subject, expires });
    Ok(secret)
}

/// Returns whether there was such a token.
pub fn revoke(txn: &mut Transaction, secret: &str) -> Result<bool> {
    if root(txn)? == Some(hash(secret)) {
        return Err(Error::Refused("cannot revoke the root token; rotate it instead".into()));
    }
    let was_valid = valid_robot(txn, hash(secret))?.is_some();
    if was_valid {
        txn.delete(format!("{ROBOT_ROWS}{}", hash(secret)));
    }
    Ok(was_valid)
}

/// Deletes the tokens whose subject passes the test, and all that have expired. Counts the former.
pub fn revoke_all(txn: &mut Transaction, selects: impl Fn(&str) -> bool) -> Result<u64> {
    let mut count = 0;
    for (hash, token) in txn.all::<Token>(ROBOT_ROWS)? {
        if token.has_expired() || selects(&token.subject) {
            count += u64::from(!token.has_expired());
            txn.delete(format!("{ROBOT_ROWS}{hash}"));
        }
    }
    Ok(count)
}
