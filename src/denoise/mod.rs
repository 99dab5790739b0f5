//! Denoising: noise estimation, variance stabilization and tiled inference.

mod analysis;
mod chunks;
mod complex;
mod denoiser;
mod estimation;
mod excerpt;
mod normalization;
mod options;
mod preprocessing;
mod series;
mod session;
mod windows;

pub(crate) use self::analysis::{AnalysisOptions, FrameAnalysis, FrameInput};
pub use self::chunks::{Chunk, ChunkLayout, ChunkedDenoiser};
pub use self::complex::DenoiseInput;
pub use self::denoiser::{Denoised, Denoiser, denoise, estimate_sigma};
pub use self::options::DenoiseOptions;
pub(crate) use self::preprocessing::{MAX_CONTRAST, MAX_OUTLIER_FRACTION, PreprocessedFrame};
pub(crate) use self::series::{RETAINED_NOISE_FRACTION, SeriesAnalysis};
pub use self::session::DenoiseSession;
pub use self::windows::WindowLayout;
