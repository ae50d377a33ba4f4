//! Secrets and defaults.

use tusk_auth::{Permission::*, Resource};
use tusk_pps::{Regeneration, defaults};
use tusk_proto::pps::*;

use crate::{calls::Call, failure::Outcome, keys};

fn secret_info(secret: tusk_pps::Secret) -> SecretInfo {
    SecretInfo {
        secret: Some(Secret { name: secret.name }),
        r#type: secret.kind,
        creation_timestamp: keys::timestamp(secret.created),
    }
}

pub fn create_secret(call: &Call, request: CreateSecretRequest) -> Outcome<()> {
    call.require(Resource::Cluster, ClusterCreateSecret)?;
    Ok(call.create_secret(&request.file)?)
}

pub fn inspect_secret(call: &Call, request: InspectSecretRequest) -> Outcome<SecretInfo> {
    call.require(Resource::Cluster, SecretInspect)?;
    Ok(secret_info(call.secret(&request.secret.unwrap_or_default().name)?))
}

pub fn list_secrets(call: &Call, (): ()) -> Outcome<SecretInfos> {
    call.require(Resource::Cluster, ClusterListSecrets)?;
    Ok(SecretInfos { secret_info: call.secrets()?.into_iter().map(secret_info).collect() })
}

pub fn delete_secret(call: &Call, request: DeleteSecretRequest) -> Outcome<()> {
    call.require(Resource::Cluster, SecretDelete)?;
    Ok(call.delete_secret(&request.secret.unwrap_or_default().name)?)
}

pub fn cluster_defaults(
    call: &Call,
    _: GetClusterDefaultsRequest,
) -> Outcome<GetClusterDefaultsResponse> {
    Ok(GetClusterDefaultsResponse {
        cluster_defaults_json: call.pfs.read(|view| defaults(view, None))?.json,
    })
}

pub fn set_cluster_defaults(
    call: &Call,
    request: SetClusterDefaultsRequest,
) -> Outcome<SetClusterDefaultsResponse> {
    let regeneration = request.regenerate.then_some(Regeneration { reprocess: request.reprocess });
    let affected = call.set_defaults(
        &call.caller,
        None,
        request.cluster_defaults_json,
        regeneration,
        request.dry_run,
    )?;
    Ok(SetClusterDefaultsResponse {
        affected_pipelines: affected.iter().map(keys::pipeline).collect(),
    })
}

pub fn project_defaults(
    call: &Call,
    request: GetProjectDefaultsRequest,
) -> Outcome<GetProjectDefaultsResponse> {
    let project = keys::project_name(&request.project)?;
    call.require(Resource::Project(project.clone()), ProjectListRepo)?;
    call.pfs.read(|view| view.project(&project))?;
    let stored = call.pfs.read(|view| defaults(view, Some(&project)))?;
    Ok(GetProjectDefaultsResponse {
        project_defaults_json: stored.json,
        created_by: stored.created_by,
        created_at: keys::timestamp(stored.created),
    })
}

pub fn set_project_defaults(
    call: &Call,
    request: SetProjectDefaultsRequest,
) -> Outcome<SetProjectDefaultsResponse> {
    let (project, regeneration) = (
        keys::project_name(&request.project)?,
        request.regenerate.then_some(Regeneration { reprocess: request.reprocess }),
    );
    let affected = call.set_defaults(
        &call.caller,
        Some(&project),
        request.project_defaults_json,
        regeneration,
        request.dry_run,
    )?;
    Ok(SetProjectDefaultsResponse {
        affected_pipelines: affected.iter().map(keys::pipeline).collect(),
    })
}

pub fn delete_all(call: &Call, (): ()) -> Outcome<()> {
    call.require_admin("delete everything")?;
    call.delete(&call.caller, |_| true, true, false)?;
    Ok(call.secrets()?.iter().try_for_each(|secret| call.delete_secret(&secret.name))?)
}
