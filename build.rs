//! Generates the gRPC code from `proto/`. It needs no `protoc`.

#[cfg(not(feature = "cluster"))]
fn main() {}

#[cfg(feature = "cluster")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["oxia.proto", "shardsplit.proto", "peer.proto"], ["proto"])?;
    // These messages are types that the store already encodes, with the same fields.
    let own_types = [
        ("HashRange", "crate::HashRange"),
        ("Shard", "crate::Part"),
        ("Stamp", "shardsplit_storage::Stamp"),
        ("Place", "crate::feed::Place"),
        ("Policy", "crate::policy::PolicyRecord"),
        ("Move", "crate::Move"),
        ("Distribution", "crate::Distribution"),
    ];
    let stored_types = [
        ("Catalog", "crate::catalog::Catalog"),
        ("JobRecord", "shardsplit_split::JobRecord"),
        ("PinRecord", "crate::catalog::PinRecord"),
        ("CleanupRecord", "crate::catalog::CleanupRecord"),
        ("Extent", "crate::feed::Extent"),
        ("Atlas", "crate::ring::Atlas"),
        ("Host", "crate::ring::Host"),
        ("Retired", "crate::ring::Retired"),
    ];
    // Each module that includes the code chooses its codec.
    let mut generator = tonic_prost_build::configure().codec_path("super::Codec");
    for (message, rust_type) in own_types {
        generator = generator.extern_path(format!(".shardsplit.v1.{message}"), rust_type);
    }
    for (message, rust_type) in stored_types {
        generator = generator.extern_path(format!(".shardsplit.peer.{message}"), rust_type);
    }
    // A request's bytes stay in the buffer that they came in.
    for message in ["PutRequest", "DeleteRequest", "GetRequest"] {
        generator = generator.bytes(format!(".io.oxia.proto.v1.{message}"));
    }
    Ok(generator.bytes(".shardsplit.v1.Write").bytes(".shardsplit.peer").compile_fds(files)?)
}
