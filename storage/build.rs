//! Compiles `src/inspect.cc` against the headers of the RocksDB that `librocksdb-sys` binds.

use std::env;
use std::path::PathBuf;

const SOURCE_FILE: &str = "src/inspect.cc";

fn main() {
    let sys_directory = env::var_os("DEP_ROCKSDB_CARGO_MANIFEST_DIR").expect("librocksdb-sys sets it");
    println!("cargo::rerun-if-changed={SOURCE_FILE}");
    cc::Build::new()
        .cpp(true)
        .std("c++23")
        .include(PathBuf::from(sys_directory).join("rocksdb/include"))
        .define("NDEBUG", None)
        // A release build of RocksDB may lack the type information that a subclass would refer to.
        .flag("-fno-rtti")
        .file(SOURCE_FILE)
        .compile("shardsplit_inspect");
}
