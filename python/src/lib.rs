//! The extension module `pgdl._native`. The Python files in `python/pgdl` wrap these functions with
//! keywords, defaults and docstrings, and `_native.pyi` declares their types.

mod analysis;
mod conversion;
mod denoising;
mod error;
mod hints;
mod jobs;
mod logging;
mod mutex;
mod reconstruction;
mod simulation;
mod training;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::analysis::{compute_metrics, locate, segment};
    #[pymodule_export]
    use crate::conversion::infer_axes;
    #[pymodule_export]
    use crate::denoising::{
        compute_chunk_layout, compute_excerpt_statistics, denoise, denoise_chunk,
        denoise_later_window, estimate_series_model,
    };
    #[pymodule_export]
    use crate::logging::install_logger;
    #[pymodule_export]
    use crate::reconstruction::{deblur, inpaint, reconstruct_ct, reconstruct_mri};
    #[pymodule_export]
    use crate::simulation::simulate;
    #[pymodule_export]
    use crate::training::train;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `pgdl` command and returns its exit status. `arguments` includes the program name.
    #[pyfunction]
    fn run_command(arguments: Vec<OsString>) -> u8 {
        pgdl::cli::main(arguments)
    }
}
