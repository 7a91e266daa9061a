//! Compiles the `.proto` file, with no need for protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let builder = tonic_prost_build::configure().build_transport(false);
    Ok(builder.compile_fds(protox::compile(["runtime.proto"], ["proto"])?)?)
}
