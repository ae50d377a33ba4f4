use itertools::Itertools;
use tusk_auth::{Caller, EVERYONE, Permission::*, Resource, grants};
use tusk_pfs::{DEFAULT_PROJECT, Error, check_text};
use tusk_proto::pfs::*;

use crate::{
    auth_api::auth_info,
    calls::{Call, Sink},
    failure::Outcome,
    keys, pickers,
};

fn project_info(call: &Call, project: tusk_pfs::Project) -> Outcome<ProjectInfo> {
    Ok(ProjectInfo {
        project: Some(Project::new(&project.name)),
        created_at: keys::timestamp(project.created.unwrap_or(call.pfs.created())),
        auth_info: call
            .pfs
            .read(|view| auth_info(view, &call.caller, &Resource::Project(project.name)))?,
        description: project.description,
        metadata: project.metadata,
        created_by: project.created_by,
    })
}

pub fn create(call: &Call, request: CreateProjectRequest) -> Outcome<()> {
    let name = request.project.unwrap_or_default().name;
    let resource = Resource::Project(name.clone());
    Ok(call.pfs.transact(|txn| {
        if request.update {
            call.caller.require(txn, resource, ProjectModifyBindings)?;
            let project = tusk_pfs::Project {
                description: check_text(&request.description)?.into(),
                ..txn.project(&name)?
            };
            txn.put_project(&project);
            return Ok(());
        }
        call.caller.require(txn, Resource::Cluster, ProjectCreate)?;
        txn.actor = call.caller.name();
        txn.create_project(&name, &request.description)?;
        if matches!(call.caller, Caller::Anyone) {
            Ok(())
        } else {
            grants::add(txn, &resource, &call.caller.name(), "projectOwner")
        }
    })?)
}

pub fn inspect(call: &Call, project: &Option<Project>) -> Outcome<ProjectInfo> {
    let name = keys::project_name(project)?;
    project_info(call, call.pfs.read(|view| view.project(&name))?)
}

pub fn inspect_with_defaults(
    call: &Call,
    request: InspectProjectV2Request,
) -> Outcome<InspectProjectV2Response> {
    let (info, name) = (inspect(call, &request.project)?, keys::project_name(&request.project)?);
    let may_see = call.require(Resource::Project(name.clone()), ProjectListRepo).is_ok();
    let defaults =
        may_see.then(|| call.pfs.read(|view| tusk_pps::defaults(view, Some(&name)))).transpose()?;
    Ok(InspectProjectV2Response {
        info: Some(info),
        defaults_json: defaults.map_or("{}".into(), |defaults| defaults.json),
    })
}

pub fn list(call: &Call, _: ListProjectRequest, sink: &Sink<ProjectInfo>) -> Outcome<()> {
    call.pfs
        .read(|view| view.projects())?
        .into_iter()
        .try_for_each(|project| sink.send(project_info(call, project)?))
}

pub fn delete(call: &Call, request: DeleteProjectRequest) -> Outcome<()> {
    let name = keys::project_name(&request.project)?;
    Ok(call.pfs.transact(|txn| {
        call.caller
            .require(txn, Resource::Project(name.clone()), ProjectDelete)
            .and_then(|()| txn.delete_project(&name))
    })?)
}

pub fn summarize(call: &Call, request: ReposSummaryRequest) -> Outcome<ReposSummaryResponse> {
    let wanted: Vec<_> =
        request.projects.iter().map(|picker| pickers::project(Some(picker))).try_collect()?;
    call.pfs.read(|view| {
        let mut summaries = Vec::new();
        for project in wanted {
            let mut summary = ReposSummary {
                project: Some(Project::new(&view.project(&project)?.name)),
                ..Default::default()
            };
            for key in view
                .repos()?
                .into_iter()
                .map(|repo| repo.key)
                .filter(|key| key.project == project && key.is_user())
            {
                if call.caller.can_see(view, &key)? {
                    summary.user_repo_count += 1;
                    summary.size_bytes += view.repo_size(&key)? as i64;
                }
            }
            summaries.extend((summary.user_repo_count > 0).then_some(summary));
        }
        Ok(ReposSummaryResponse { summaries })
    })
}

pub fn delete_all(call: &Call, (): ()) -> Outcome<()> {
    call.require_admin("delete everything")?;
    Ok(call.pfs.transact(|txn| {
        let repos = txn.repos()?.into_iter().map(|repo| repo.key).collect_vec();
        txn.delete_repos(&repos, true)?;
        txn.projects()?.iter().try_for_each(|project| txn.delete_project(&project.name))?;
        txn.create_project(DEFAULT_PROJECT, "")
    })?)
}

pub fn open_default(call: &Call, _: ActivateAuthRequest) -> Outcome<ActivateAuthResponse> {
    call.require(Resource::Cluster, ClusterAuthActivate)?;
    call.pfs.transact::<_, Error>(|txn| {
        grants::add(txn, &Resource::Project(DEFAULT_PROJECT.into()), EVERYONE, "projectWriter")
    })?;
    Ok(ActivateAuthResponse {})
}
