//! The S3 gateway. `s3s` speaks the protocol and checks signatures.

mod body;
mod bucket;
mod checksums;
mod copies;
mod listing;
mod objects;
mod options;
mod screen;
mod times;
mod uploads;

use axum::{
    body::Body,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use s3s::{
    S3, S3Error, S3ErrorCode, S3Request, S3Response, S3Result,
    access::{S3Access, S3AccessContext},
    auth::{Credentials, S3Auth, SecretKey},
    dto::*,
    s3_error,
    service::{S3Service, S3ServiceBuilder},
    validation::NameValidation,
};
use tonic::{Code, service::Routes};
use tusk_auth::Caller;
use tusk_format::Hash;
use tusk_pfs::Error as StoreError;
use tusk_pps::Pps;
use tusk_proto::{S3_KEY_PREFIX, v1::S3Keys};

use self::{body::Upload, bucket::Visit, copies::Copies};
use crate::{
    calls::{Api, Call},
    failure::{Failure, Outcome},
    gate::Gate,
};

pub struct Fault(S3Error);

type Answer<T> = Result<T, Fault>;

impl From<S3Error> for Fault {
    fn from(error: S3Error) -> Self {
        Self(error)
    }
}

fn refusal(code: &'static str, why: impl ToString) -> Fault {
    let mut error = S3Error::with_message(S3ErrorCode::Custom(code.into()), why.to_string());
    error.set_status_code(StatusCode::BAD_REQUEST);
    Fault(error)
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        let code = match failure.code() {
            Code::PermissionDenied => S3ErrorCode::AccessDenied,
            Code::NotFound => S3ErrorCode::NoSuchBucket,
            Code::InvalidArgument | Code::FailedPrecondition => S3ErrorCode::InvalidRequest,
            Code::Unavailable | Code::Aborted => S3ErrorCode::ServiceUnavailable,
            _ => S3ErrorCode::InternalError,
        };
        Self(S3Error::with_message(code, failure.message().to_owned()))
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::OutputBranch(_) => refusal("WriteToOutputBranch", error),
            StoreError::PathCollision(_) => refusal("InvalidFilePath", error),
            _ => Failure::from(error).into(),
        }
    }
}

/// Returns the token hash in `key_id`, or `None` if it is not an access key that the server issued.
fn parse_key_id(key_id: &str) -> Option<Hash> {
    key_id.strip_prefix(S3_KEY_PREFIX)?.parse().ok()
}

fn secret_for(pps: &Pps, token: Hash) -> String {
    pps.settings.key.derive("s3 secret", &token).to_string()
}

pub fn keys(call: &Call, (): ()) -> Outcome<S3Keys> {
    let token = call.credential.filter(|_| !matches!(call.caller, Caller::Pipeline { .. }));
    let token = token
        .ok_or_else(|| {
            Failure::invalid("a pipeline's code gets its keys with `s3` inputs or `s3_out`")
        })?
        .0;
    Ok(S3Keys {
        access_key_id: format!("{S3_KEY_PREFIX}{token}"),
        secret_access_key: secret_for(call, token),
    })
}

#[derive(Clone)]
struct Handler {
    api: Api,
    gate: Gate,
}

impl Handler {
    /// Returns the token and the outlet that `key` stands for, if it is the access key of a
    /// pipeline's code: `S3_KEY_PREFIX`, the token's hash, a dot and the outlet.
    fn find_job_credentials(&self, key: &str) -> Option<(String, String)> {
        let (key_id, outlet) = key.split_once('.')?;
        let token = self.api.0.find_code_token(parse_key_id(key_id)?)?;
        Some((token, outlet.into()))
    }

    /// Who has an access key, and their secret.
    fn visitor(&self, key: &str) -> S3Result<(Visit, String)> {
        let (mut caller, mut secret, job) = (None, key.to_owned(), self.find_job_credentials(key));
        if let Some(hash) = parse_key_id(key) {
            (caller, secret) =
                (self.gate.holder_of(hash).ok().flatten(), secret_for(&self.api.0, hash));
        } else if let Some((token, _)) = &job {
            (caller, secret) = (self.api.0.holder(token), token.clone());
        }
        let caller = caller
            .or_else(|| self.gate.holder(key).ok())
            .or(self.gate.is_open.then_some(Caller::Anyone));
        let caller = caller.ok_or_else(|| s3_error!(InvalidAccessKeyId, "the access key is unknown, or its token has expired; `tusk auth s3-keys` gives keys"))?;
        Ok((
            Visit { call: self.api.call_by(caller), job, copy_conditions: Default::default() },
            secret,
        ))
    }

    fn admit(&self, signed_by: Option<&Credentials>) -> S3Result<Visit> {
        let key =
            signed_by.map(|signer| signer.access_key.as_str()).or(self.gate.is_open.then_some(""));
        Ok(self
            .visitor(key.ok_or_else(|| {
                s3_error!(AccessDenied, "the request is not signed; `tusk auth s3-keys` gives keys")
            })?)?
            .0)
    }

    async fn blocking<I: Send + 'static, O: Send + 'static>(
        &self,
        mut request: S3Request<I>,
        handler: impl FnOnce(&Visit, I) -> Answer<O> + Send + 'static,
    ) -> S3Result<S3Response<O>> {
        let visit =
            request.extensions.remove::<Visit>().expect("the access check names every visitor");
        let answer = tokio::task::spawn_blocking(move || handler(&visit, request.input)).await;
        answer.map_err(S3Error::internal_error)?.map(S3Response::new).map_err(|fault| fault.0)
    }
}

#[tonic::async_trait]
impl S3Auth for Handler {
    async fn get_secret_key(&self, key: &str) -> S3Result<SecretKey> {
        Ok(self.visitor(key)?.1.into())
    }
}

#[tonic::async_trait]
impl S3Access for Handler {
    async fn check(&self, request: &mut S3AccessContext<'_>) -> S3Result<()> {
        let visit = self.admit(request.credentials())?;
        request.extensions_mut().insert(visit);
        Ok(())
    }
}

/// Names of repos and branches are freer than those of S3's buckets, and are checked as they are used.
impl NameValidation for Handler {
    fn validate_bucket_name(&self, name: &str) -> bool {
        !name.is_empty()
    }
}

macro_rules! operations {
    (
        plain { $($name:ident($input:ty) -> $output:ty = $handler:expr;)* }
        with_body { $($upload:ident($upload_input:ty) -> $upload_output:ty = $upload_handler:expr;)* }
    ) => {
        #[tonic::async_trait]
        impl S3 for Handler {
            $(async fn $name(&self, request: S3Request<$input>) -> S3Result<S3Response<$output>> {
                self.blocking(request, $handler).await
            })*
            $(async fn $upload(&self, mut request: S3Request<$upload_input>) -> S3Result<S3Response<$upload_output>> {
                let (pump, upload) = Upload::start(request.input.body.take(), &request.headers, request.trailing_headers.take()).await;
                let mut answer = std::pin::pin!(self.blocking(request, |visit, input| $upload_handler(visit, input, upload)));
                tokio::select! {
                    () = pump => answer.await,
                    early = &mut answer => early,
                }
            })*
        }
    };
}

operations! {
    plain {
        list_buckets(ListBucketsInput) -> ListBucketsOutput = bucket::list;
        create_bucket(CreateBucketInput) -> CreateBucketOutput = bucket::create;
        delete_bucket(DeleteBucketInput) -> DeleteBucketOutput = bucket::delete;
        head_bucket(HeadBucketInput) -> HeadBucketOutput = |visit, input| visit.read(&input.bucket, None).map(|_| Default::default());
        get_bucket_location(GetBucketLocationInput) -> GetBucketLocationOutput = bucket::location;
        get_bucket_versioning(GetBucketVersioningInput) -> GetBucketVersioningOutput = bucket::versioning;
        list_objects(ListObjectsInput) -> ListObjectsOutput = listing::first_version;
        list_objects_v2(ListObjectsV2Input) -> ListObjectsV2Output = listing::second_version;
        list_object_versions(ListObjectVersionsInput) -> ListObjectVersionsOutput = listing::versions;
        get_object(GetObjectInput) -> GetObjectOutput = objects::get;
        head_object(HeadObjectInput) -> HeadObjectOutput = objects::head;
        copy_object(CopyObjectInput) -> CopyObjectOutput = objects::copy;
        delete_object(DeleteObjectInput) -> DeleteObjectOutput = objects::delete;
        delete_objects(DeleteObjectsInput) -> DeleteObjectsOutput = objects::delete_many;
        create_multipart_upload(CreateMultipartUploadInput) -> CreateMultipartUploadOutput = uploads::create;
        upload_part_copy(UploadPartCopyInput) -> UploadPartCopyOutput = uploads::copy_part;
        complete_multipart_upload(CompleteMultipartUploadInput) -> CompleteMultipartUploadOutput = uploads::complete;
        abort_multipart_upload(AbortMultipartUploadInput) -> AbortMultipartUploadOutput = uploads::abort;
        list_parts(ListPartsInput) -> ListPartsOutput = uploads::list_parts;
        list_multipart_uploads(ListMultipartUploadsInput) -> ListMultipartUploadsOutput = uploads::list;
    }
    with_body {
        put_object(PutObjectInput) -> PutObjectOutput = objects::put;
        upload_part(UploadPartInput) -> UploadPartOutput = uploads::put_part;
    }
}

#[derive(Clone)]
pub struct Gateway {
    service: S3Service,
    handler: Handler,
}

fn turn_away(status: StatusCode, code: &str, why: &str) -> Response {
    let why = maud::html! { (why) }.into_string();
    (status, format!("<Error><Code>{code}</Code><Message>{why}</Message></Error>")).into_response()
}

impl Gateway {
    pub fn new(api: Api, gate: Gate) -> Self {
        let handler = Handler { api, gate };
        let [mut builder, mut inner] = [(); 2].map(|()| S3ServiceBuilder::new(handler.clone()));
        inner.set_validation(handler.clone());
        builder.set_route(Copies { handler: handler.clone(), inner: inner.build() });
        builder.set_auth(handler.clone());
        builder.set_access(handler.clone());
        builder.set_validation(handler.clone());
        Self { service: builder.build(), handler }
    }

    pub fn routes(self) -> Routes {
        axum::Router::new().fallback(move |request| self.answer(request)).into()
    }

    async fn answer(self, mut request: Request) -> Response {
        let expects = request.headers().contains_key(header::EXPECT);
        let is_empty =
            request.headers().get(header::CONTENT_LENGTH).is_some_and(|length| length == "0");
        let mut response = match screen::screen(&self.handler, &mut request) {
            Some(refusal) => refusal,
            None => match self.service.call(request.map(s3s::Body::http_body_unsync)).await {
                Ok(response) => response.map(Body::new),
                Err(_) => turn_away(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "InternalError",
                    "the answer cannot be encoded",
                ),
            },
        };
        // Such a client may have got no `100 Continue`, after which boto misreads the connection's next answer.
        if expects && (is_empty || !response.status().is_success()) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        // A presigned URL is opened in a browser, where a stored page must run no script.
        (
            [
                (header::CONTENT_SECURITY_POLICY, "sandbox"),
                (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            ],
            response,
        )
            .into_response()
    }
}

/// Serves signed requests on the main port too, which is the one that workers reach.
pub async fn take_signed(State(gateway): State<Gateway>, request: Request, next: Next) -> Response {
    match screen::is_signed(&request) {
        true => gateway.answer(request).await,
        false => next.run(request).await,
    }
}
