//! `auth_v2.API`

use std::time::Duration;

use itertools::Itertools;
use tonic::{Request, Status};
use tusk_auth::{Caller, EVERYONE, ROLES, grants, tokens};
use tusk_pfs::{DEFAULT_PROJECT, Error, RepoKey, check_name, journal::View};
use tusk_proto::{
    auth::{Permission::*, *},
    pfs::AuthInfo,
};

use crate::{
    calls::{Api, Call, Reply, serve},
    failure::{Failure, Outcome},
    gate, keys,
};

pub const NOT_ACTIVATED: &str =
    "the auth service is not activated; start the server without --no-auth";

impl Api {
    async fn with_own_token<R: Send + 'static, T: Send + 'static>(
        &self,
        request: Request<R>,
        handler: fn(&Call, (R, String)) -> Outcome<T>,
    ) -> Reply<T> {
        let own = gate::secret_in(&request).unwrap_or_default().to_owned();
        self.with_auth(request.map(|request| (request, own)), handler).await
    }

    async fn with_auth<R: Send + 'static, T: Send + 'static>(
        &self,
        request: Request<R>,
        handler: fn(&Call, R) -> Outcome<T>,
    ) -> Reply<T> {
        match request.extensions().get() {
            Some(Caller::Anyone) => Err(Status::unimplemented(NOT_ACTIVATED)),
            _ => self.unary(request, handler).await,
        }
    }
}

serve!(api_server::Api {
    with_own_token activate(ActivateRequest) -> ActivateResponse = activate;
    with_auth deactivate(DeactivateRequest) -> DeactivateResponse = deactivate;
    with_auth who_am_i(WhoAmIRequest) -> WhoAmIResponse = who_am_i;
    with_auth get_robot_token(GetRobotTokenRequest) -> GetRobotTokenResponse = robot_token;
    with_auth revoke_auth_token(RevokeAuthTokenRequest) -> RevokeAuthTokenResponse = revoke;
    with_auth revoke_auth_tokens_for_user(RevokeAuthTokensForUserRequest) -> RevokeAuthTokensForUserResponse = revoke_all;
    with_auth rotate_root_token(RotateRootTokenRequest) -> RotateRootTokenResponse = rotate;
    with_auth get_role_binding(GetRoleBindingRequest) -> GetRoleBindingResponse = binding;
    with_auth modify_role_binding(ModifyRoleBindingRequest) -> ModifyRoleBindingResponse = bind;
    with_auth authorize(AuthorizeRequest) -> AuthorizeResponse = authorize;
    with_auth get_permissions(GetPermissionsRequest) -> GetPermissionsResponse =
        |call, request| permissions(call, &call.caller, request.resource);
    with_auth get_permissions_for_principal(GetPermissionsForPrincipalRequest) -> GetPermissionsResponse = permissions_of_other;
    with_auth get_roles_for_permission(GetRolesForPermissionRequest) -> GetRolesForPermissionResponse = roles_for;
});

const CLUSTER: tusk_auth::Resource = tusk_auth::Resource::Cluster;

fn resource(given: Option<Resource>) -> Outcome<tusk_auth::Resource> {
    let given = given.unwrap_or_default();
    match given.r#type() {
        ResourceType::Cluster => Ok(CLUSTER),
        ResourceType::Project => {
            Ok(check_name(&given.name).map(|()| tusk_auth::Resource::Project(given.name))?)
        }
        ResourceType::Repo | ResourceType::SpecRepo => {
            let (project, name) =
                given.name.split_once('/').unwrap_or((DEFAULT_PROJECT, &given.name));
            check_name(project).and(check_name(name))?;
            Ok((&RepoKey::user(project, name)).into())
        }
        _ => Err(Failure::invalid("the resource must be the cluster, a project or a repo")),
    }
}

fn activate(call: &Call, (request, own): (ActivateRequest, String)) -> Outcome<ActivateResponse> {
    call.require(CLUSTER, ClusterAuthActivate)?;
    call.pfs.transact(|txn| {
        if !request.root_token.is_empty() {
            tokens::set_root(txn, &request.root_token)?;
        }
        grants::add(txn, &CLUSTER, EVERYONE, "projectCreator")
    })?;
    Ok(ActivateResponse {
        pach_token: if request.root_token.is_empty() { own } else { request.root_token },
    })
}

fn deactivate(call: &Call, _: DeactivateRequest) -> Outcome<DeactivateResponse> {
    call.require(CLUSTER, ClusterAuthDeactivate)?;
    call.revoke_all_access()?;
    Ok(DeactivateResponse {})
}

fn who_am_i(call: &Call, _: WhoAmIRequest) -> Outcome<WhoAmIResponse> {
    let expires = if let Caller::Robot { token, .. } = &call.caller { token.expires } else { None };
    Ok(WhoAmIResponse { username: call.caller.name(), expiration: keys::timestamp(expires) })
}

fn robot_token(call: &Call, request: GetRobotTokenRequest) -> Outcome<GetRobotTokenResponse> {
    call.require(CLUSTER, ClusterAuthGetRobotToken)?;
    let seconds =
        request.ttl.try_into().map_err(|_| Failure::invalid("the ttl cannot be negative"))?;
    let lifetime = (seconds > 0).then(|| Duration::from_secs(seconds));
    Ok(GetRobotTokenResponse {
        token: call.pfs.transact(|txn| tokens::issue(txn, &request.robot, lifetime))?,
    })
}

/// Whoever knows a token may end it.
fn revoke(call: &Call, request: RevokeAuthTokenRequest) -> Outcome<RevokeAuthTokenResponse> {
    Ok(RevokeAuthTokenResponse {
        number: call.pfs.transact(|txn| tokens::revoke(txn, &request.token))?.into(),
    })
}

fn revoke_all(
    call: &Call,
    request: RevokeAuthTokensForUserRequest,
) -> Outcome<RevokeAuthTokensForUserResponse> {
    call.require(CLUSTER, ClusterAuthRevokeUserTokens)?;
    if !request.username.starts_with("robot:") {
        return Err(Failure::invalid("only a robot has tokens to revoke; write robot:NAME"));
    }
    let number =
        call.pfs.transact(|txn| tokens::revoke_all(txn, |subject| subject == request.username))?;
    Ok(RevokeAuthTokensForUserResponse { number: number as i64 })
}

fn rotate(call: &Call, request: RotateRootTokenRequest) -> Outcome<RotateRootTokenResponse> {
    call.require(CLUSTER, ClusterAuthRotateRootToken)?;
    let root_token =
        if request.root_token.is_empty() { tokens::draw() } else { request.root_token };
    call.pfs.transact(|txn| tokens::set_root(txn, &root_token))?;
    Ok(RotateRootTokenResponse { root_token })
}

fn binding(call: &Call, request: GetRoleBindingRequest) -> Outcome<GetRoleBindingResponse> {
    let resource = resource(request.resource)?;
    let permission = match resource {
        tusk_auth::Resource::Cluster => ClusterGetBindings,
        tusk_auth::Resource::Project(_) => ProjectListRepo,
        tusk_auth::Resource::Repo(_) => RepoRead,
    };
    call.require(resource.clone(), permission)?;
    let grants =
        call.pfs.read(|view| resource.check_exists(view).and(grants::on(view, &resource)))?;
    let entries = grants.into_iter().map(|(subject, roles)| {
        (subject, Roles { roles: roles.into_iter().map(|role| (role, true)).collect() })
    });
    Ok(GetRoleBindingResponse { binding: Some(RoleBinding { entries: entries.collect() }) })
}

fn bind(call: &Call, request: ModifyRoleBindingRequest) -> Outcome<ModifyRoleBindingResponse> {
    let resource = resource(request.resource)?;
    let roles = request.roles.into_iter().collect();
    call.set_roles(&call.caller, &resource, &request.principal, roles)?;
    Ok(ModifyRoleBindingResponse {})
}

fn authorize(call: &Call, request: AuthorizeRequest) -> Outcome<AuthorizeResponse> {
    let held = permissions(call, &call.caller, request.resource)?.permissions;
    let (satisfied, missing): (Vec<_>, Vec<_>) =
        request.permissions.iter().unique().partition(|wanted| held.contains(wanted));
    Ok(AuthorizeResponse {
        authorized: missing.is_empty(),
        satisfied,
        missing,
        principal: call.caller.name(),
    })
}

/// `None` if the server wants no token.
pub fn auth_info(
    view: &View,
    caller: &Caller,
    resource: &tusk_auth::Resource,
) -> Result<Option<AuthInfo>, Error> {
    let permissions = caller.permissions(view, resource)?.into_iter().map(Into::into).collect();
    let info = AuthInfo { permissions, roles: caller.roles(view, resource)?.into_iter().collect() };
    Ok((!matches!(caller, Caller::Anyone)).then_some(info))
}

fn permissions(
    call: &Call,
    caller: &Caller,
    given: Option<Resource>,
) -> Outcome<GetPermissionsResponse> {
    let resource = resource(given)?;
    let AuthInfo { permissions, roles } =
        call.pfs.read(|view| auth_info(view, caller, &resource))?.unwrap_or_default();
    Ok(GetPermissionsResponse { permissions, roles })
}

fn permissions_of_other(
    call: &Call,
    request: GetPermissionsForPrincipalRequest,
) -> Outcome<GetPermissionsResponse> {
    call.require(CLUSTER, ClusterAuthGetPermissionsForPrincipal)?;
    grants::check_subject(&request.principal)?;
    permissions(call, &Caller::Named(request.principal), request.resource)
}

fn roles_for(
    _: &Call,
    request: GetRolesForPermissionRequest,
) -> Outcome<GetRolesForPermissionResponse> {
    let describe = |role: &tusk_auth::Role| {
        let kinds = role.binds_to.iter().map(|&kind| kind.into()).collect_vec();
        Role {
            name: role.name.into(),
            permissions: role.permissions().map(Into::into).collect(),
            can_be_bound_to: kinds.clone(),
            returned_for: kinds,
        }
    };
    Ok(GetRolesForPermissionResponse {
        roles: ROLES
            .iter()
            .filter(|role| role.grants(request.permission()))
            .map(describe)
            .collect(),
    })
}
