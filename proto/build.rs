//! Compiles the `.proto` files with `protox`, so that no `protoc` is needed.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use prost_types::FileDescriptorProto;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=api");
    let mut files = fs::read_dir("api")?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    let mut descriptors = protox::compile(files, ["api"])?;

    let mut bare = descriptors.clone();
    bare.file.iter_mut().for_each(|file| file.source_code_info = None);
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), bare.encode_to_vec())?;

    descriptors.file.iter_mut().for_each(rename_bytes_value);
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    tonic_prost_build::configure()
        .bytes(".tusk.v1")
        .btree_map(".")
        .extern_path(".google.protobuf.SharedBytesValue", "::prost::bytes::Bytes")
        .compile_fds_with_config(descriptors, config)?;
    Ok(())
}

/// prost maps `BytesValue` to a `Vec`, which costs two copies of every byte of a file. Under another
/// name it can be `Bytes`, which is the same on the wire.
fn rename_bytes_value(file: &mut FileDescriptorProto) {
    let messages = file.message_type.iter_mut().flat_map(|message| {
        message.field.iter_mut().map(|field| &mut field.type_name).chain([&mut message.name])
    });
    let methods = file.service.iter_mut().flat_map(|service| &mut service.method);
    for name in messages.chain(methods.map(|method| &mut method.output_type)).flatten() {
        *name = name.replace("BytesValue", "SharedBytesValue");
    }
}
