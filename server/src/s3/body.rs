//! Takes a request's body to the store, and checks the checksums that came with it.

use axum::http::HeaderMap;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture};
use s3s::{
    S3Result, TrailingHeaders,
    checksum::ChecksumHasher,
    crypto::{Checksum, Md5},
    dto::StreamingBlob,
    s3_error,
};
use tokio::sync::mpsc;
use tusk_format::Content;
use tusk_pfs::{blobs::Writer, ingest::Ingest};

use super::Answer;

const BATCH_BYTES: usize = 512 << 10;
const BATCHES_AHEAD: usize = 4;

/// Some of the body, and whether that is its checked end.
type Batch = S3Result<(Vec<Bytes>, bool)>;

pub struct Upload(mpsc::Receiver<Batch>);

struct Source {
    body: Option<StreamingBlob>,
    headers: HeaderMap,
    trailers: Option<TrailingHeaders>,
    hasher: ChecksumHasher,
    md5: Option<Md5>,
}

impl Source {
    fn new(
        body: Option<StreamingBlob>,
        headers: &HeaderMap,
        trailers: Option<TrailingHeaders>,
    ) -> Self {
        let is_sent = |kind: &str| {
            let name = format!("x-amz-checksum-{kind}");
            headers.contains_key(&name)
                || headers.get("x-amz-trailer").is_some_and(|trailer| *trailer == name)
        };
        let hasher = ChecksumHasher {
            crc32: is_sent("crc32").then(Checksum::new),
            crc32c: is_sent("crc32c").then(Checksum::new),
            sha1: is_sent("sha1").then(Checksum::new),
            sha256: is_sent("sha256").then(Checksum::new),
            crc64nvme: is_sent("crc64nvme").then(Checksum::new),
        };
        Self {
            body,
            headers: headers.clone(),
            trailers,
            hasher,
            md5: headers.contains_key("content-md5").then(Md5::new),
        }
    }

    async fn next(&mut self) -> Batch {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(body) = &mut self.body
            && let Some(data) = body.next().await
        {
            let data = data.map_err(|why| {
                s3_error!(BadDigest, "the body is not whole, or not as it was signed: {why}")
            })?;
            self.hasher.update(&data);
            self.md5.iter_mut().for_each(|md5| md5.update(&data));
            bytes += data.len();
            batch.push(data);
            if bytes >= BATCH_BYTES {
                return Ok((batch, false));
            }
        }
        self.check().map(|()| (batch, true))
    }

    fn check(&mut self) -> S3Result<()> {
        self.headers
            .extend(self.trailers.as_ref().and_then(TrailingHeaders::take).unwrap_or_default());
        let sums = std::mem::take(&mut self.hasher).finalize();
        let sums = [
            ("x-amz-checksum-crc32", sums.checksum_crc32),
            ("x-amz-checksum-crc32c", sums.checksum_crc32c),
            ("x-amz-checksum-sha1", sums.checksum_sha1),
            ("x-amz-checksum-sha256", sums.checksum_sha256),
            ("x-amz-checksum-crc64nvme", sums.checksum_crc64nvme),
            ("content-md5", self.md5.take().map(|md5| BASE64_STANDARD.encode(md5.finalize()))),
        ];
        let wrong = sums.into_iter().find(|(name, sum)| {
            sum.as_ref().is_some_and(|sum| self.headers.get(*name).is_none_or(|sent| sent != sum))
        });
        wrong.map_or(Ok(()), |(name, _)| {
            Err(s3_error!(BadDigest, "the body does not match its {name}"))
        })
    }
}

impl Upload {
    /// Reads the start, so that a small body needs no more. The future moves the rest.
    pub async fn start(
        body: Option<StreamingBlob>,
        headers: &HeaderMap,
        trailers: Option<TrailingHeaders>,
    ) -> (BoxFuture<'static, ()>, Self) {
        let (mut source, (sender, receiver)) =
            (Source::new(body, headers, trailers), mpsc::channel(BATCHES_AHEAD));
        let mut move_one = async move || {
            let batch = source.next().await;
            let has_more = matches!(batch, Ok((_, false)));
            sender.send(batch).await.is_ok() && has_more
        };
        let has_more = move_one().await;
        (async move { while has_more && move_one().await {} }.boxed(), Self(receiver))
    }

    pub fn store(mut self, writer: &Writer) -> Answer<Content> {
        let mut ingest = Ingest::new(writer);
        loop {
            let (batch, is_last) =
                self.0.blocking_recv().ok_or_else(|| s3_error!(IncompleteBody))??;
            batch.into_iter().for_each(|data| ingest.push(data));
            if is_last {
                ingest.end(());
                return Ok(ingest.drain()?.remove(0).1);
            } else if ingest.is_full() {
                ingest.drain()?;
            }
        }
    }
}
