//! The `pgdl` command.

fn main() -> std::process::ExitCode {
    // The shells of Windows do not expand wildcards.
    pgdl::cli::main(wild::args_os()).into()
}
