//! Advice that is appended to the library's error messages, in terms of the Python keywords.

use pgdl::Error;
use pgdl::error::{
    AnalysisError, DenoiseError, EngineError, FileError, GpuError, ImageError, ModelError,
    ReconstructError, TrainError,
};

/// Returns the advice for `error`, or `None` if its message needs none.
///
/// If several functions can raise the error but only one has the keyword, the hint names that
/// function.
pub fn find_hint(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::File { cause, .. } => return find_hint(cause),
        Error::Image(ImageError::File { cause: FileError::AlreadyExists, .. }) => {
            "choose another path, or for `train` pass `overwrite=True`"
        }

        Error::Engine(EngineError::Gpu(GpuError::OutOfMemory { .. })) => {
            "or pass `device=\"cpu\"` (in `denoise`, the budget is `memory`)"
        }
        Error::Engine(EngineError::Gpu(
            GpuError::NoAdapter
            | GpuError::BufferTooLarge { .. }
            | GpuError::DeviceLost { .. }
            | GpuError::IncorrectKernel { .. },
        )) => "or pass `device=\"cpu\"`",
        Error::Engine(EngineError::Gpu(GpuError::CommandRejected { .. }))
        | Error::Denoise(DenoiseError::TileExceedsDeviceLimits { .. }) => "pass `device=\"cpu\"`",

        Error::Denoise(DenoiseError::TooFewValidBlocks { .. }) => "pass `sigma`",
        Error::Denoise(DenoiseError::NegativeMagnitudes { .. }) => "omit `noise=\"rician\"`",
        Error::Denoise(DenoiseError::SigmaWithPoissonNoise) => "omit `sigma`",
        Error::Denoise(DenoiseError::NoiseMapConflict) => {
            "omit `noise_map`, or else `sigma`, `noise=\"white\"` and `model`"
        }
        Error::Denoise(DenoiseError::UnexpectedSegmenter) => "use this model with `segment`",
        Error::Denoise(DenoiseError::EstimatorOverflow | DenoiseError::NetworkOverflow) => {
            "for `denoise`, try `precision=\"f32\"`"
        }
        Error::Denoise(DenoiseError::TileExceedsBudget { .. }) => {
            "for `denoise`, increase `memory`"
        }

        Error::Reconstruct(ReconstructError::PsfAxisCountMismatch { .. }) => "see `axes`",
        Error::Reconstruct(ReconstructError::NonKspaceAxis { .. }) => "see `axes`",
        Error::Reconstruct(ReconstructError::AmbiguousSinogramLayout { .. }) => "see `layout`",
        Error::Reconstruct(ReconstructError::NormalizedTrajectory { .. }) => "see `shape`",

        Error::Analysis(AnalysisError::ConstantReference { .. })
        | Error::InvalidParameter { name: "range", .. } => "see `data_range`",
        Error::Analysis(AnalysisError::UnmeasurableNoise { .. }) => "pass `sigma`",
        Error::Analysis(AnalysisError::UnresolvedStructure { .. }) => {
            "pass `mask` or `sigma`, or use `segment`"
        }
        Error::Analysis(AnalysisError::MapOptionForImage { .. }) => {
            "for a map, pass `kind=\"map\"`"
        }

        Error::Model(ModelError::MissingHeader) => "create a model with `train`",
        Error::Train(TrainError::Interrupted { .. }) => "pass `resume=True` to continue",
        Error::Train(TrainError::CheckpointNotFound) => "omit `resume=True`",
        Error::Train(TrainError::CheckpointExists) => {
            "pass `resume=True` to continue, or `overwrite=True` to restart"
        }
        Error::Train(TrainError::CheckpointRequiresDataset | TrainError::MissingData) => {
            "pass the dataset directory as `data`"
        }
        Error::Train(TrainError::CheckpointRejectsDataset) => "omit `data`",
        Error::Train(TrainError::CheckpointDatasetMismatch) => "pass the same `data` as before",
        Error::Train(TrainError::MissingInitialModel) => "pass the model file as `start`",

        _ => return None,
    })
}
