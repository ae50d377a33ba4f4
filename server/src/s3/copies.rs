//! `s3s` holds the source of a copy to S3's rules for bucket names, which many repos' names break.
//! So once a copy's signature is checked, it is sent on with its whole source as the key in a stand-in bucket.

use axum::http::{
    Extensions, HeaderMap, HeaderValue, Method, Request, Uri,
    header::{AUTHORIZATION, IF_MATCH, IF_NONE_MATCH},
};
use s3s::{
    Body, S3Request, S3Response, S3Result, dto::ETagCondition, route::S3Route, s3_error,
    service::S3Service,
};

use super::{Handler, bucket::Visit};

const SOURCE: &str = "x-amz-copy-source";

pub(super) struct Copies {
    pub handler: Handler,
    /// It checks no signature.
    pub inner: S3Service,
}

#[tonic::async_trait]
impl S3Route for Copies {
    fn is_match(&self, method: &Method, _: &Uri, headers: &HeaderMap, _: &mut Extensions) -> bool {
        method == Method::PUT && headers.contains_key(SOURCE)
    }

    async fn check_access(&self, request: &mut S3Request<Body>) -> S3Result<()> {
        let condition = |name| {
            request
                .headers
                .get(name)
                .map(|value| ETagCondition::parse_http_header(value.as_bytes()))
                .transpose()
                .map_err(|why| s3_error!(InvalidArgument, "{why}"))
        };
        let copy_conditions = [condition(IF_MATCH)?, condition(IF_NONE_MATCH)?];
        request
            .extensions
            .insert(Visit { copy_conditions, ..self.handler.admit(request.credentials.as_ref())? });
        Ok(())
    }

    async fn call(&self, request: S3Request<Body>) -> S3Result<S3Response<Body>> {
        let S3Request { mut headers, method, uri, extensions, .. } = request;
        let source = [b"stand-in/", headers[SOURCE].as_bytes()].concat();
        headers.insert(
            SOURCE,
            HeaderValue::from_bytes(&source).map_err(|_| s3_error!(InvalidArgument))?,
        );
        headers.remove(AUTHORIZATION);
        let mut request = Request::new(Body::empty());
        (
            *request.method_mut(),
            *request.uri_mut(),
            *request.headers_mut(),
            *request.extensions_mut(),
        ) = (method, uri, headers, extensions);
        let (head, output) =
            self.inner.call(request).await.map_err(|_| s3_error!(InternalError))?.into_parts();
        Ok(S3Response {
            output,
            status: Some(head.status),
            headers: head.headers,
            extensions: head.extensions,
        })
    }
}
