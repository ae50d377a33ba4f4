//! `pps_v2.API`

mod datums;
mod jobs;
mod jq;
pub mod logs;
mod pipelines;
mod settings;
mod specs;

use tonic::Streaming;
use tusk_auth::Permission::*;
use tusk_proto::{pps::*, transaction::TransactionRequest};

pub use self::specs::proposal;
use crate::{
    calls::{Replies, serve},
    pfs_api::queued,
    transactions::perform,
};

serve!(api_server::Api {
    unary create_pipeline(CreatePipelineRequest) -> () = specs::create;
    unary create_pipeline_v2(CreatePipelineV2Request) -> CreatePipelineV2Response = specs::create_from_json;
    unary render_template(RenderTemplateRequest) -> RenderTemplateResponse = specs::render;
    unary rerun_pipeline(RerunPipelineRequest) -> () = |call, request| {
        Ok(call.rerun(&call.caller, &call.pipeline(&request.pipeline, RepoAddPipelineWriter)?, request.reprocess)?)
    };
    unary inspect_pipeline(InspectPipelineRequest) -> PipelineInfo = pipelines::inspect;
    rows list_pipeline(ListPipelineRequest) -> Replies<PipelineInfo> as ListPipelineStream = pipelines::list;
    unary delete_pipeline(DeletePipelineRequest) -> () = pipelines::delete;
    unary delete_pipelines(DeletePipelinesRequest) -> DeletePipelinesResponse = pipelines::delete_many;
    unary start_pipeline(StartPipelineRequest) -> () = pipelines::start;
    unary stop_pipeline(StopPipelineRequest) -> () = pipelines::stop;
    unary run_cron(RunCronRequest) -> () = |call, request| Ok(call.run_cron(&call.pipeline(&request.pipeline, RepoAddPipelineWriter)?)?);
    rows check_status(CheckStatusRequest) -> Replies<CheckStatusResponse> as CheckStatusStream = pipelines::check_status;
    unary pipelines_summary(PipelinesSummaryRequest) -> PipelinesSummaryResponse = pipelines::summarize;

    waits inspect_job(InspectJobRequest) -> JobInfo = jobs::inspect;
    waits inspect_job_set(InspectJobSetRequest) -> Replies<JobInfo> as InspectJobSetStream = jobs::inspect_set;
    rows list_job(ListJobRequest) -> Replies<JobInfo> as ListJobStream = jobs::list;
    rows list_job_set(ListJobSetRequest) -> Replies<JobSetInfo> as ListJobSetStream = jobs::list_sets;
    rows subscribe_job(SubscribeJobRequest) -> Replies<JobInfo> as SubscribeJobStream = jobs::subscribe;
    unary stop_job(StopJobRequest) -> () = queued!(stop_job, drop);
    unary delete_job(DeleteJobRequest) -> () = |call, request| Ok(call.delete_job(&call.job(&request.job, RepoDeleteCommit)?)?);

    unary inspect_datum(InspectDatumRequest) -> DatumInfo = datums::inspect;
    rows list_datum(ListDatumRequest) -> Replies<DatumInfo> as ListDatumStream = datums::list;
    rows create_datum(Streaming<CreateDatumRequest>) -> Replies<DatumInfo> as CreateDatumStream = datums::create;
    unary restart_datum(RestartDatumRequest) -> () =
        |call, request| Ok(call.restart_datums(&call.job(&request.job, RepoWrite)?, &request.data_filters)?);
    rows get_logs(GetLogsRequest) -> Replies<LogMessage> as GetLogsStream = logs::get;

    unary create_secret(CreateSecretRequest) -> () = settings::create_secret;
    unary inspect_secret(InspectSecretRequest) -> SecretInfo = settings::inspect_secret;
    unary list_secret(()) -> SecretInfos = settings::list_secrets;
    unary delete_secret(DeleteSecretRequest) -> () = settings::delete_secret;
    unary get_cluster_defaults(GetClusterDefaultsRequest) -> GetClusterDefaultsResponse = settings::cluster_defaults;
    unary set_cluster_defaults(SetClusterDefaultsRequest) -> SetClusterDefaultsResponse = settings::set_cluster_defaults;
    unary get_project_defaults(GetProjectDefaultsRequest) -> GetProjectDefaultsResponse = settings::project_defaults;
    unary set_project_defaults(SetProjectDefaultsRequest) -> SetProjectDefaultsResponse = settings::set_project_defaults;
    unary delete_all(()) -> () = settings::delete_all;
    unary activate_auth(ActivateAuthRequest) -> ActivateAuthResponse =
        |call, _| call.require_admin("activate auth").map(|()| ActivateAuthResponse {});
});
