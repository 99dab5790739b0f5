//! Maps the library's errors to advice that names a flag or a subcommand.

use pgdl_image::error::NiftiError;

use super::error::CliError;
use crate::Error;
use crate::error::{
    AnalysisError, DenoiseError, DicomError, EngineError, FileError, GpuError, ImageError,
    ModelError, ReconstructError, TiffError, TrainError,
};

/// Formats `error` as `MESSAGE; HINT`, or as `MESSAGE` if it has no hint.
pub fn format_error_with_hint(error: &CliError) -> String {
    let message = error.to_string();
    match error.library_error().and_then(get_hint) {
        Some(hint) => insert_hint(&message, hint),
        None => message,
    }
}

/// Inserts `hint` at the end of the first line of `message`, before a colon that introduces a list.
fn insert_hint(message: &str, hint: &str) -> String {
    let first_line = message.lines().next().unwrap_or_default().trim_end_matches(':');
    format!("{first_line}; {hint}{}", &message[first_line.len()..])
}

/// Returns the hint for `error`, or for its cause if it only adds context.
fn get_hint(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::File { cause, .. } => return get_hint(cause),
        Error::Image(error) => return get_image_hint(error),
        Error::Analysis(AnalysisError::ConstantReference { .. }) => "add --range",
        Error::Analysis(AnalysisError::UnmeasurableNoise { .. }) => "add --sigma",
        Error::Analysis(AnalysisError::UnresolvedStructure { .. }) => {
            "add --mask or --sigma, or use `pgdl segment`"
        }
        Error::Analysis(AnalysisError::MapOptionForImage { .. }) => "for a map, use --kind map",
        Error::Denoise(error) => match error {
            DenoiseError::TooFewValidBlocks { .. } | DenoiseError::MissingSigma => "add --sigma",
            DenoiseError::NegativeMagnitudes { .. } => "remove --noise rician",
            DenoiseError::SigmaWithPoissonNoise => "remove --sigma",
            DenoiseError::NoiseMapConflict => "remove --noise-map, or --sigma and --noise white",
            DenoiseError::UnexpectedSegmenter => "use this model with `pgdl segment`",
            DenoiseError::EstimatorOverflow => "try --precision f32",
            DenoiseError::NetworkOverflow => {
                "correct --sigma, or try `pgdl denoise --precision f32`"
            }
            DenoiseError::TileExceedsBudget { .. } => "increase --memory",
            DenoiseError::TileExceedsDeviceLimits { .. } => "use --device cpu",
            _ => return None,
        },
        Error::Engine(EngineError::GpuRequired { .. }) => "use --device gpu",
        Error::Engine(EngineError::Gpu(error)) => match error {
            GpuError::OutOfMemory { .. } => "lower --memory, or use --device cpu",
            GpuError::NoAdapter
            | GpuError::BufferTooLarge { .. }
            | GpuError::DeviceLost { .. }
            | GpuError::IncorrectKernel { .. } => "or use --device cpu",
            GpuError::CommandRejected { .. } => "use --device cpu",
            _ => return None,
        },
        Error::Model(ModelError::MissingHeader) => "create a model with `pgdl train`",
        Error::Reconstruct(error) => match error {
            ReconstructError::PsfAxisCountMismatch { .. } => "the flag is --axes",
            ReconstructError::NonKspaceAxis { .. } => "the flag is --axes",
            ReconstructError::AmbiguousSinogramLayout { .. } => "add --layout",
            ReconstructError::NormalizedTrajectory { .. } => "add --size",
            ReconstructError::MissingVoxelSize { .. } => "the flag is --voxel-size",
            ReconstructError::MissingCalibrationRegion { .. } => "the flag is --maps",
            ReconstructError::UncorrectedCounts => "the flag is --flats",
            ReconstructError::FieldShapeMismatch { .. } => "check --layout",
            _ => return None,
        },
        Error::Train(error) => match error {
            TrainError::Interrupted { .. } => "continue with `pgdl train --resume`",
            TrainError::CheckpointNotFound => "remove --resume",
            TrainError::CheckpointExists => "add --resume to continue, or --force to restart",
            TrainError::CheckpointRequiresDataset => "add --data",
            TrainError::CheckpointRejectsDataset => "remove --data",
            TrainError::CheckpointDatasetMismatch => "use the same --data",
            TrainError::MissingInitialModel => "add --start",
            TrainError::MissingData => "use --data for a dataset",
            _ => return None,
        },
        _ => return None,
    })
}

/// Returns the hint for an error of an image or an image file.
fn get_image_hint(error: &ImageError) -> Option<&'static str> {
    Some(match error {
        ImageError::AxisCountMismatch { .. } | ImageError::AxesConflictWithGeometry { .. } => {
            "correct --axes"
        }
        ImageError::EmptyShape { .. } | ImageError::TooManyAxes { .. } => "export the image again",
        ImageError::File { cause, .. } => match cause {
            FileError::Image(error) => return get_image_hint(error),
            FileError::AlreadyExists => "add --force to replace it",
            FileError::UnknownSeries { .. } | FileError::AmbiguousSeries { .. } => {
                "pass one of these names to --series"
            }
            FileError::UnexpectedComplexValues => "for k-space, use `pgdl reconstruct mri`",
            FileError::Dicom(
                DicomError::MissingSlice { .. }
                | DicomError::NonCollinearSlices
                | DicomError::UnevenSpacing { .. },
            ) => "or add --allow-uneven to stack the slices as if they were evenly spaced",
            FileError::Tiff(TiffError::MissingOmePlanes) => {
                "or add --axes QYX to read the pages as separate frames"
            }
            FileError::Cast(_) | FileError::Nifti(NiftiError::Float16Output) => {
                "the flag is --dtype"
            }
            _ => return None,
        },
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hint_precedes_list_in_multiline_message() {
        assert_eq!(insert_hint("a.nii: failed", "hint"), "a.nii: failed; hint");
        assert_eq!(insert_hint("a: select:\n  1: x", "hint"), "a: select; hint:\n  1: x");
    }
}
