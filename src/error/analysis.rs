//! Errors of `metrics`, `segment` and `locate`.

use pgdl_core::{ErrorKind, Grid};

/// Errors of `metrics`, `segment` and `locate`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum AnalysisError {
    /// The reference or the test image has non-finite voxels inside the mask.
    #[error(
        "{voxel_count} voxels of the {image_name} image are NaN or infinite; replace them first"
    )]
    NonFiniteVoxels { image_name: &'static str, voxel_count: usize },
    /// The mask selects no voxel.
    #[error("the mask is empty")]
    EmptyMask,
    /// The data range was not specified, and the reference's maximum equals its minimum.
    #[error("the reference image has the constant value {value}; specify the data range")]
    ConstantReference { value: f32 },
    /// A frame passed to `locate` has too few voxels that are finite and inside the mask.
    #[error("frame {frame_index} has {voxel_count} valid voxels, expected at least {min_count}")]
    TooFewValidVoxels { frame_index: usize, voxel_count: usize, min_count: usize },
    /// The valid voxels of a frame are too few or too scattered to estimate the noise from.
    #[error(
        "cannot estimate the noise of frame {frame_index}: {sample_count} voxels have a valid \
         neighborhood, expected at least {min_count}"
    )]
    UnmeasurableNoise { frame_index: usize, sample_count: usize, min_count: usize },
    /// `locate` detected nothing, but cannot rule out that the image consists of unresolved spots.
    #[error(
        "cannot separate spots from noise in frame {frame_index}: its fine structure is \
         {excess:.1} times as strong as white noise, and Gaussians do not fit it"
    )]
    UnresolvedStructure { frame_index: usize, excess: f64 },
    /// An option for statistical maps is set for another image.
    #[error("`{name}` applies only to a statistical map, but the input is treated as an image")]
    MapOptionForImage { name: &'static str },
    /// The header declares a statistic whose null distribution `locate` does not model.
    #[error(
        "the NIfTI intent is a statistic other than z or t, such as F or p; convert it to z-scores"
    )]
    UnsupportedStatistic,
    /// The model passed to `segment` is not a segmenter.
    #[error("expected a segmenter, got a denoising model; train one with a `segment` recipe")]
    NotSegmenter,
    /// Two options that both set the scale of the network's input were given.
    #[error("`diameter` and `shrink` both set the scale of the network's input; give only one")]
    DiameterWithShrink,
    /// The diameter is smaller than a voxel, which suggests a wrong unit.
    #[error(
        "`diameter` is {diameter}, below the voxel size of {voxel_size}; give it in the image's length unit"
    )]
    DiameterBelowVoxelSize { diameter: f64, voxel_size: f64 },
    /// The selected channel does not exist.
    #[error(
        "`channel` is {channel}, but the image's channel count is {channel_count}; the first channel is 0"
    )]
    ChannelOutOfRange { channel: usize, channel_count: usize },
    /// A 3D segmenter was applied to an image with an axis of length 1.
    #[error("the model is 3D and expects a volume, got an image of size {grid}")]
    VolumeRequired { grid: Grid },
    /// The labels of the objects cannot all be represented in `f32`.
    #[error("object count {object_count} exceeds the limit of {max_count}; split the image")]
    TooManyObjects { object_count: usize, max_count: usize },
}

impl AnalysisError {
    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}
