//! Tokens and roles.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use itertools::Itertools;
use tusk_client::{Client, config::Config};
use tusk_proto::auth::*;

use crate::{engine::parse_span, output, session::Session};

fn read_token() -> Result<String> {
    let mut token = String::new();
    std::io::stdin().read_line(&mut token)?;
    ensure!(!token.trim().is_empty(), "stdin holds no token");
    Ok(token.trim().into())
}

/// `None` if the server cannot say.
fn holder(token: &str) -> Result<Option<String>> {
    let client = Client::new(Config::load()?.destination()?.address, token)?;
    match client.call(client.auth().who_am_i(WhoAmIRequest {})) {
        Err(error) if error.code() == Some(tonic::Code::Unauthenticated) => Err(error.into()),
        answer => Ok(answer.ok().map(|answer| answer.username)),
    }
}

/// The context may hold the only copy of the root token, which then stays in another.
fn keep_token(token: String) -> Result<()> {
    let mut config = Config::load()?;
    let (name, old) = (config.active_name(), config.context(&config.active_name())?.clone());
    let is_root = old.session_token != token
        && holder(&old.session_token)
            .is_ok_and(|holder| holder.is_some_and(|name| name == "pach:root"));
    let spare = is_root.then(|| format!("{name}-root"));
    Config::edit(|config| {
        config.v2.contexts.extend(spare.clone().zip(Some(old)));
        config.context(&name)?.session_token = token;
        Ok(())
    })?;
    spare.into_iter().for_each(|spare| {
        output::note(format_args!("The root token stays in the context {spare}."))
    });
    Ok(())
}

/// Read a token from stdin, and keep it in the active context
#[derive(Args)]
pub struct UseToken;

impl UseToken {
    pub fn run(self, _: &Session) -> Result<()> {
        let token = read_token()?;
        holder(&token).context("the token is not kept")?;
        keep_token(token)
    }
}

/// Forget the active context's token. It stays valid
#[derive(Args)]
pub struct Logout;

impl Logout {
    pub fn run(self, _: &Session) -> Result<()> {
        keep_token(String::new())
    }
}

/// Say whose token is in use, and when it expires
#[derive(Args)]
pub struct Whoami;

impl Whoami {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        let WhoAmIResponse { username, expiration } =
            client.call(client.auth().who_am_i(WhoAmIRequest {}))?;
        output::say(format_args!("You are {username:?}"))?;
        expiration.map_or(Ok(()), |_| {
            output::say(format_args!("session expires: {}", output::full_time(expiration)))
        })
    }
}

/// Make a token for a robot, which can do nothing until it is given roles
#[derive(Args)]
pub struct GetRobotToken {
    name: String,
    /// How long the token lasts, such as 12h or 30d [default: for ever]
    #[arg(long, value_parser = parse_span)]
    ttl: Option<Duration>,
    /// Print only the token
    #[arg(short, long)]
    quiet: bool,
}

impl GetRobotToken {
    pub fn run(self, session: &Session) -> Result<()> {
        ensure!(
            self.ttl != Some(Duration::ZERO),
            "--ttl must be above zero; leave it out for a token that never expires"
        );
        let (client, _) = session.open()?;
        let request = GetRobotTokenRequest {
            robot: self.name,
            ttl: self.ttl.map_or(0, |ttl| ttl.as_secs_f64().ceil() as i64),
        };
        let token = client.call(client.auth().get_robot_token(request))?.token;
        output::say(if self.quiet { token } else { format!("Token: {token}") })
    }
}

/// End a token, or all tokens of a robot
#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Revoke {
    /// The token, or - to read it from stdin
    #[arg(long)]
    token: Option<String>,
    #[arg(long, value_name = "robot:NAME")]
    user: Option<String>,
}

impl Revoke {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        let number = match self.token {
            Some(token) => {
                let token = if token == "-" { read_token()? } else { token };
                client
                    .call(client.auth().revoke_auth_token(RevokeAuthTokenRequest { token }))?
                    .number
            }
            None => {
                client
                    .call(client.auth().revoke_auth_tokens_for_user(
                        RevokeAuthTokensForUserRequest { username: self.user.unwrap_or_default() },
                    ))?
                    .number
            }
        };
        ensure!(number > 0, "no token was revoked, since there is no such valid one");
        output::say(format_args!("{} revoked", output::count(number, "token")))
    }
}

/// Replace the root token, print the new one, and put it in the contexts that held the old
#[derive(Args)]
pub struct RotateRootToken {
    /// Read the new token from stdin, instead of drawing one
    #[arg(long)]
    supply_token: bool,
}

impl RotateRootToken {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        let is_root =
            client.call(client.auth().who_am_i(WhoAmIRequest {}))?.username == "pach:root";
        let old = Config::load()?.destination()?.token;
        let root_token = if self.supply_token { read_token()? } else { String::new() };
        let new = client
            .call(client.auth().rotate_root_token(RotateRootTokenRequest { root_token }))?
            .root_token;
        output::say(&new)?;
        Ok(Config::edit(|config| {
            let holders = config
                .v2
                .contexts
                .values_mut()
                .filter(|context| is_root && context.session_token == old);
            holders.for_each(|context| context.session_token.clone_from(&new));
            Ok(())
        })?)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Level {
    Cluster,
    Project,
    Repo,
}

impl Level {
    /// Takes the resource's name off the front of `words`, unless it has none.
    fn resource(
        self,
        project: &str,
        words: &mut impl Iterator<Item = String>,
    ) -> Result<Option<Resource>> {
        let (kind, name) = match self {
            Self::Cluster => (ResourceType::Cluster, String::new()),
            Self::Project => (ResourceType::Project, words.next().context("name the project")?),
            Self::Repo => (
                ResourceType::Repo,
                format!("{project}/{}", words.next().context("name the repo")?),
            ),
        };
        Ok(Some(Resource { r#type: kind.into(), name }))
    }
}

/// List who has which roles on the cluster, a project or a repo
#[derive(Args)]
pub struct Get {
    level: Level,
    name: Option<String>,
}

impl Get {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, project) = session.open()?;
        let request = GetRoleBindingRequest {
            resource: self.level.resource(project, &mut self.name.into_iter())?,
        };
        let entries = client
            .call(client.auth().get_role_binding(request))?
            .binding
            .unwrap_or_default()
            .entries;
        entries.into_iter().try_for_each(|(subject, Roles { roles })| {
            output::say(format_args!("{subject}: [{}]", roles.keys().join(" ")))
        })
    }
}

/// Replace a subject's roles on the cluster, a project or a repo
#[derive(Args)]
#[command(
    override_usage = "tusk auth set <cluster | project NAME | repo NAME> <ROLE,… | none> <SUBJECT>"
)]
pub struct Set {
    level: Level,
    #[arg(required = true, hide = true)]
    words: Vec<String>,
}

impl Set {
    pub fn run(self, session: &Session) -> Result<()> {
        let ((client, project), mut words) = (session.open()?, self.words.into_iter());
        let resource = self.level.resource(project, &mut words)?;
        let (roles, principal) = words.collect_tuple().context("give the roles and then the subject, as in `tusk auth set repo images repoReader robot:ci`")?;
        let roles = roles.split(',').filter(|role| *role != "none").map(String::from).collect();
        client.call(client.auth().modify_role_binding(ModifyRoleBindingRequest {
            resource,
            principal,
            roles,
        }))?;
        Ok(())
    }
}

/// Show the roles and permissions that you, or a subject, have on the cluster, a project or a repo
#[derive(Args)]
#[command(override_usage = "tusk auth check <cluster | project NAME | repo NAME> [SUBJECT]")]
pub struct Check {
    level: Level,
    #[arg(hide = true)]
    words: Vec<String>,
}

impl Check {
    pub fn run(self, session: &Session) -> Result<()> {
        let ((client, project), mut words) = (session.open()?, self.words.into_iter());
        let resource = self.level.resource(project, &mut words)?;
        let answer = match words.at_most_one().ok().context("name one subject at most")? {
            Some(principal) => client.call(client.auth().get_permissions_for_principal(
                GetPermissionsForPrincipalRequest { resource, principal },
            ))?,
            None => {
                client.call(client.auth().get_permissions(GetPermissionsRequest { resource }))?
            }
        };
        output::say(format_args!(
            "Roles: [{}]\nPermissions: [{}]",
            answer.roles.join(" "),
            answer.permissions().map(|permission| permission.as_str_name()).join(" ")
        ))
    }
}

/// List the roles that have a permission
#[derive(Args)]
pub struct RolesForPermission {
    permission: String,
}

impl RolesForPermission {
    pub fn run(self, session: &Session) -> Result<()> {
        let permission = Permission::from_str_name(&self.permission.to_uppercase()).context(
            "there is no such permission; `tusk auth check cluster` lists a clusterAdmin's",
        )?;
        let (client, _) = session.open()?;
        let roles = client
            .call(client.auth().get_roles_for_permission(GetRolesForPermissionRequest {
                permission: permission.into(),
            }))?
            .roles;
        roles.into_iter().try_for_each(|role| output::say(role.name))
    }
}

/// Print keys for the S3 gateway, as shell variables. They do what the token does, and end with it
#[derive(Args)]
pub struct S3Keys;

impl S3Keys {
    pub fn run(self, session: &Session) -> Result<()> {
        let (client, _) = session.open()?;
        let keys = client.call(client.tusk().get_s3_keys(()))?;
        output::say(format_args!(
            "export AWS_ACCESS_KEY_ID={}\nexport AWS_SECRET_ACCESS_KEY={}",
            keys.access_key_id, keys.secret_access_key
        ))
    }
}
