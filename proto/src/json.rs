//! The proto3 JSON form of messages.

use std::sync::LazyLock;

use prost::Name;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use serde_json::Value;

pub static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(crate::DESCRIPTORS).expect("the build script writes valid descriptors")
});

#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    Snake,
    Camel,
}

pub fn descriptor<M: Name>() -> MessageDescriptor {
    POOL.get_message_by_name(&M::full_name()).expect("every generated message has a descriptor")
}

/// Fails only on a time or duration outside the range that JSON allows.
pub fn to_json<M: Name>(message: &M, keys: Keys) -> serde_json::Result<Value> {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic.transcode_from(message).expect("a message fits its own descriptor");
    let options = SerializeOptions::new().use_proto_field_name(keys == Keys::Snake);
    dynamic.serialize_with_options(serde_json::value::Serializer, &options)
}

pub fn from_json<M: Name + Default>(json: &Value) -> serde_json::Result<M> {
    let dynamic = DynamicMessage::deserialize(descriptor::<M>(), json)?;
    Ok(dynamic.transcode_to().expect("a message fits its own descriptor"))
}
