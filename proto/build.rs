fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=protos");
    let files = [
        "health.proto",
        "sglang_native.proto",
        "sglang_scheduler.proto",
        "trtllm_service.proto",
        "vllm_engine.proto",
        "vllm_native.proto",
    ];
    let descriptors = protox::compile(files, ["protos"])?;
    tonic_prost_build::configure()
        .btree_map(".")
        .codec_path("crate::codec::Codec")
        .include_file("packages.rs")
        .generate_default_stubs(true)
        .compile_fds(descriptors)?;
    Ok(())
}
