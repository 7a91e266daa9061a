//! Compiles the `.proto` files, with no need for protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let secret = [
        ".machine.ApplyConfigurationRequest",
        ".machine.ApplyConfigurationReply",
        ".cosi.resource.Spec",
    ];
    let builder = tonic_prost_build::configure()
        .build_transport(false)
        .generate_default_stubs(true)
        .skip_debug(secret);
    Ok(builder.compile_fds(protox::compile(
        ["machine.proto", "resource.proto"],
        ["proto"],
    )?)?)
}
