//! Errors of denoising and of running a network over an image.

use pgdl_core::{ErrorKind, Grid, format_mebibytes};

/// Errors of denoising and of running a network over an image.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are self-explanatory")]
pub enum DenoiseError {
    /// The valid voxels form too few complete blocks for noise estimation.
    #[error(
        "too few contiguous valid voxels to estimate the noise: {valid_count} voxels are valid \
         in a frame of size {grid}"
    )]
    TooFewValidBlocks { valid_count: usize, grid: Grid },
    /// Rician noise was specified for an image with many negative voxels.
    #[error(
        "Rician noise requires a magnitude image, but {negative_count} of {valid_count} voxels \
         are negative"
    )]
    NegativeMagnitudes { negative_count: usize, valid_count: usize },
    /// A phase was combined with an image that has many negative values.
    #[error("the magnitude has {negative_count} negative values; it may be swapped with the phase")]
    NegativePolarMagnitudes { negative_count: usize },
    /// A phase image has a single value.
    #[error("the phase is constant, so it is not a measured phase")]
    ConstantPhase,
    /// A constant sigma was specified together with Poisson noise.
    #[error("`sigma` cannot be combined with Poisson noise, whose variance depends on the signal")]
    SigmaWithPoissonNoise,
    /// The model requires a sigma, and none was specified.
    #[error(
        "the model requires the `sigma` of its training recipe, because the level of its training \
         noise cannot be estimated"
    )]
    MissingSigma,
    /// A noise map was specified together with an option that implies a constant sigma.
    #[error("a noise map cannot be combined with `sigma`, white noise or a model for raw images")]
    NoiseMapConflict,
    /// A noise map contains a negative or infinite value.
    #[error("the noise map contains {value}; expected finite, non-negative standard deviations")]
    InvalidNoiseMapValue { value: f32 },
    /// The samples passed to a session end within a frame.
    #[error(
        "sample count {sample_count} is not a multiple of frame size {} ({frame_grid})",
        frame_grid.voxel_count()
    )]
    IncompleteFrame { sample_count: usize, frame_grid: Grid },
    /// More frames were passed to a session than its image has.
    #[error("{passed_count} frames were passed, but the image has {frame_count}")]
    TooManyFrames { passed_count: usize, frame_count: usize },
    /// The covariance of the frames of a series is not finite.
    #[error("the covariance of the series overflowed; replace its extreme values by NaN")]
    SeriesOverflow,
    /// A chunk or an excerpt has more than one frame.
    #[error("expected a chunk or excerpt with one frame, got {frame_count} frames")]
    MultiFrameChunk { frame_count: usize },
    /// An excerpt does not have the size that the chunk layout specifies.
    #[error("expected an excerpt of size {expected}, got {actual}")]
    ExcerptSizeMismatch { expected: Grid, actual: Grid },
    /// Serialized excerpt statistics cannot be decoded.
    #[error("the excerpt statistics are corrupt, or were encoded by another version of pgdl")]
    InvalidExcerptStatistics,
    /// A chunk is misaligned or exceeds the frame, or its output region exceeds the chunk.
    #[error(
        "a chunk of size {chunk_grid} at origin {origin:?} does not match the chunk layout of a \
         {frame_grid} frame"
    )]
    InvalidChunkBounds { chunk_grid: Grid, origin: [usize; 3], frame_grid: Grid },
    /// A model name is neither a built-in name nor an existing path.
    #[error("no such file, and not a built-in model (general, paper)")]
    ModelNotFound,
    /// A segmentation model was passed for denoising.
    #[error("expected a denoising model, got a segmenter")]
    UnexpectedSegmenter,
    /// A 3D model was passed for an image with too few slices.
    #[error(
        "the 3D model requires at least {min_slice_count} slices, but the image size is {grid}; \
         use a 2D model"
    )]
    TooFewSlices { grid: Grid, min_slice_count: usize },
    /// The output of the noise estimator contains NaN or infinity.
    #[error("the noise estimator overflowed on this image")]
    EstimatorOverflow,
    /// The output of the denoising network contains NaN or infinity.
    #[error("the network overflowed on this image; check `sigma` and the model")]
    NetworkOverflow,
    /// The smallest possible tile exceeds the memory budget.
    #[error(
        "not enough memory: the smallest tile requires {}, but the memory budget is {}",
        format_mebibytes(*required_bytes),
        format_mebibytes(*budget_bytes)
    )]
    TileExceedsBudget { required_bytes: usize, budget_bytes: usize },
    /// The smallest possible tile exceeds the limits of the device.
    #[error("not enough memory: the smallest tile exceeds the limits of device {device_name}")]
    TileExceedsDeviceLimits { device_name: String },
}

impl DenoiseError {
    /// Returns the class of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::ModelNotFound => ErrorKind::NotFound,
            Self::TileExceedsBudget { .. } | Self::TileExceedsDeviceLimits { .. } => {
                ErrorKind::OutOfMemory
            }
            _ => ErrorKind::InvalidInput,
        }
    }
}
