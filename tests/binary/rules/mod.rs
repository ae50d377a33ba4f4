//! Calls every RPC as each kind of caller. One that has no row in the table fails the test.

mod table;

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes};
use itertools::Itertools;
use prost::Message;
use prost_reflect::{DynamicMessage, MethodDescriptor};
use tonic::{
    Code, Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use self::table::{PARTS, RULES, Rule::*};
use crate::harness::{COPY, Tusk, input, spec};

/// Each has the rights of those before it.
const CALLERS: [&str; 5] = ["stranger", "reader", "writer", "owner", "admin"];

/// Passes messages on as bytes.
struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, out: &mut EncodeBuf) -> Result<(), Status> {
        out.put(message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}

struct World {
    tusk: Tusk,
    tokens: BTreeMap<&'static str, String>,
    id: String,
    /// The admin's file set and transaction.
    set: String,
    queue: String,
}

impl World {
    fn new(has_pipeline: bool) -> Self {
        let tusk = Tusk::serving();
        tusk.ok(
            "tusk create repo r; tusk create repo private; echo | tusk put file private@master:/a",
        );
        if has_pipeline {
            tusk.create(&spec("p", &input("r", "/*"), COPY, ""));
        }
        tusk.put("r@master:/a", "1");
        for (robot, role) in
            [("reader", "repoReader"), ("writer", "repoWriter"), ("owner", "repoOwner")]
        {
            tusk.ok(&format!(
                "for repo in r {}; do tusk auth set repo $repo {role} robot:{robot}; done",
                if has_pipeline { "p" } else { "" }
            ));
        }
        tusk.ok("tusk auth set cluster clusterAdmin robot:admin");
        let tokens: BTreeMap<_, _> = CALLERS
            .map(|robot| (robot, tusk.ok(&format!("tusk auth get-robot-token {robot} -q"))))
            .into();
        let admin =
            tusk_client::Client::new(tusk.address.parse().unwrap(), &tokens["admin"]).unwrap();
        let set = admin
            .call(admin.pfs().compose_file_set(tusk_proto::pfs::ComposeFileSetRequest::default()))
            .unwrap()
            .file_set_id;
        let queue = admin
            .call(
                admin
                    .transactions()
                    .start_transaction(tusk_proto::transaction::StartTransactionRequest {}),
            )
            .unwrap()
            .id;
        Self { id: tusk.head("r@master"), tusk, tokens, set, queue }
    }

    /// The bytes of all answers.
    fn call(&self, method: &MethodDescriptor, token: &str, request: &str) -> Result<usize, Code> {
        let request = PARTS
            .iter()
            .fold(request.to_owned(), |text, (name, part)| text.replace(name, part))
            .replace("@set", &format!("'{}'", self.set))
            .replace("@queue", &format!("'{}'", self.queue));
        let encode = |yaml: &str| {
            let json: serde_json::Value =
                serde_saphyr::from_str(&yaml.replace("@id", &format!("id: '{}'", self.id)))
                    .expect(yaml);
            Bytes::from(
                DynamicMessage::deserialize(method.input(), json).expect(yaml).encode_to_vec(),
            )
        };
        let messages =
            tonic::codegen::tokio_stream::iter(request.split("; ").map(encode).collect_vec());
        let path = format!("/{}", name(method)).parse().unwrap();
        let answers = async {
            let mut grpc = tonic::client::Grpc::new(
                tusk_client::service(&self.tusk.address.parse().unwrap(), token).unwrap(),
            );
            grpc.ready().await.unwrap();
            let (mut answers, mut bytes) =
                (grpc.streaming(tonic::Request::new(messages), path, Raw).await?.into_inner(), 0);
            // This one never ends, and a refusal comes at once.
            let patience = std::time::Duration::from_secs(if method.name() == "SubscribeJob" {
                2
            } else {
                600
            });
            while let Some(answer) =
                tokio::time::timeout(patience, answers.message()).await.unwrap_or(Ok(None))?
            {
                bytes += answer.len();
            }
            Ok(bytes)
        };
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(answers)
            .map_err(|status: Status| status.code())
    }
}

fn name(method: &MethodDescriptor) -> String {
    format!("{}/{}", method.parent_service().full_name(), method.name())
}

#[test]
fn every_rpc_has_an_access_rule_and_keeps_to_it() {
    let shared = World::new(true);
    let methods = tusk_proto::json::POOL
        .services()
        // A worker serves that one, to its own code.
        .filter(|service| service.package_name() != "pachyderm.worker")
        .flat_map(|service| service.methods().collect_vec())
        .collect_vec();
    assert!(RULES.iter().all(|(known, ..)| methods.iter().any(|method| name(method) == *known)));
    for method in &methods {
        let rows = RULES.iter().filter(|(known, ..)| *known == name(method)).collect_vec();
        assert!(!rows.is_empty(), "{} has no access rule", name(method));
        for &&(name, rule, request) in &rows {
            let is_drastic = [
                "Activate",
                "Deactivate",
                "Delete",
                "Drop",
                "FinishTransaction",
                "Rerun",
                "Rotate",
                "Squash",
                "Stop",
            ]
            .iter()
            .any(|verb| method.name().starts_with(verb));
            let own = is_drastic
                .then(|| World::new(!["DeleteRepos", "DeleteAll"].contains(&method.name())));
            let world = own.as_ref().unwrap_or(&shared);
            let call = |robot: &str| {
                world.call(method, world.tokens.get(robot).map_or(robot, String::as_str), request)
            };

            for token in ["", "guess"] {
                assert_eq!(
                    call(token).err(),
                    (rule != Public).then_some(Code::Unauthenticated),
                    "{name} with {token:?}"
                );
            }
            let (Needs(first) | Shows(first)) = rule else {
                assert_eq!(
                    call("admin").err(),
                    (rule == WorkersOnly).then_some(Code::Unauthenticated),
                    "{name}"
                );
                continue;
            };
            for robot in CALLERS.into_iter().take_while(|robot| *robot != first) {
                let answer = call(robot);
                let is_empty =
                    rule == Shows(first) && matches!(answer, Ok(0) | Err(Code::NotFound));
                assert!(
                    is_empty || answer == Err(Code::PermissionDenied),
                    "{name} {request} gives the {robot} {answer:?}"
                );
            }
            let answer = call(first);
            let is_served = if rule == Shows(first) {
                matches!(answer, Ok(1..))
            } else {
                !matches!(
                    answer,
                    Err(Code::PermissionDenied | Code::Unauthenticated | Code::Unimplemented)
                )
            };
            assert!(is_served, "{name} {request} gives the {first} {answer:?}");
        }
    }
}
