//! What anyone may ask: which server this is.

use tonic::{Request, Response};
use tusk_auth::Caller;
use tusk_proto::{
    admin_v2::{self, ClusterInfo, InspectClusterRequest},
    enterprise_v2::{self, GetStateRequest, GetStateResponse},
    identity_v2::{self, DeleteAllRequest, DeleteAllResponse},
    versionpb_v2::{self, Version},
};

use crate::{
    calls::{Api, Reply, serve},
    failure::Failure,
    metadata_api,
};

/// The numbers are those of the Pachyderm API that Tusk speaks, since clients compare them with
/// their own. Tusk's version follows.
pub fn version() -> Version {
    Version {
        major: 2,
        minor: 12,
        additional: concat!("-tusk.", env!("CARGO_PKG_VERSION")).into(),
        platform: std::env::consts::ARCH.into(),
        ..Version::default()
    }
}

#[tonic::async_trait]
impl admin_v2::api_server::Api for Api {
    async fn inspect_cluster(&self, request: Request<InspectClusterRequest>) -> Reply<ClusterInfo> {
        // Only those with a token learn more than which server this is.
        let is_known = request.extensions().get::<Caller>().is_some();
        let project = request
            .into_inner()
            .current_project
            .filter(|project| is_known && !project.name.is_empty());
        let missing =
            project.and_then(|project| self.0.pfs.read(|view| view.project(&project.name)).err());
        let metadata = is_known
            .then(|| self.0.pfs.read(metadata_api::of_cluster))
            .transpose()
            .map_err(Failure::from)?
            .unwrap_or_default();
        let id = self.0.pfs.id();
        Ok(Response::new(ClusterInfo {
            id: id.into(),
            deployment_id: id.into(),
            warnings_ok: true,
            metadata,
            warnings: missing.iter().map(ToString::to_string).collect(),
            ..ClusterInfo::default()
        }))
    }
}

#[tonic::async_trait]
impl versionpb_v2::api_server::Api for Api {
    async fn get_version(&self, _: Request<()>) -> Reply<Version> {
        Ok(Response::new(version()))
    }
}

#[tonic::async_trait]
impl enterprise_v2::api_server::Api for Api {
    async fn get_state(&self, _: Request<GetStateRequest>) -> Reply<GetStateResponse> {
        Ok(Response::new(GetStateResponse {}))
    }
}

serve!(identity_v2::api_server::Api {
    unary delete_all(DeleteAllRequest) -> DeleteAllResponse =
        |call, _| call.require_admin("delete everything").map(|()| DeleteAllResponse {});
});
