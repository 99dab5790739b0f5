//! Errors of training.

use std::path::PathBuf;

use pgdl_core::{ErrorKind, Grid};

/// Errors of training. A `name` field identifies a training example.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum TrainError {
    /// The loss or the weights became non-finite, or the validation PSNR fell far below the
    /// input's.
    #[error("the loss diverged by step {step}; lower `learning_rate` in the recipe")]
    Diverged { step: u64 },
    /// The initial model meets the divergence criterion before the first step.
    #[error("the initial model diverges on the validation images; check their scale and contrast")]
    InitialModelDiverged,
    /// The step callback stopped the run, which can be resumed from its checkpoint.
    #[error("training was interrupted; checkpoint saved at step {step}")]
    Interrupted { step: u64 },

    /// The recipe is neither a file nor a built-in recipe.
    #[error("no such file, and not a built-in recipe ({})", built_in_names.join(", "))]
    RecipeNotFound { built_in_names: Vec<&'static str> },
    /// The recipe stored in a model cannot be parsed.
    #[error("the stored recipe is invalid: {0}")]
    MalformedRecipe(Box<toml::de::Error>),
    /// The file of the initial model does not exist.
    #[error("no such file; to start from a built-in model, set `start` in the recipe")]
    InitialModelNotFound,
    /// The recipe has `start = "file"`, but the run has no initial model.
    #[error("the recipe sets `start` to \"file\", but no initial model was given")]
    MissingInitialModel,
    /// The recipe's network differs from the initial model's, which `expected_toml` holds.
    #[error(
        "the recipe's `network` must match that of the initial model: {}",
        expected_toml.trim_end().replace('\n', ", ")
    )]
    NetworkMismatch { expected_toml: String },
    /// Only a model that removes noise and nothing else can be adapted.
    #[error("adaptation expects a model that only removes noise, got a restoration model")]
    RestorationModelAdaptation,

    /// The run was to be resumed, but its checkpoint does not exist.
    #[error("no checkpoint to resume from")]
    CheckpointNotFound,
    /// A checkpoint exists, and neither resuming nor overwriting was requested.
    #[error("a checkpoint of an unfinished run already exists")]
    CheckpointExists,
    /// The file has no training state.
    #[error("expected a checkpoint, got a finished model")]
    NotCheckpoint,
    /// The checkpoint's run used a dataset, but the resumed run has none.
    #[error("the checkpoint was trained on a dataset, but none was given")]
    CheckpointRequiresDataset,
    /// The checkpoint's run used simulated scenes, but the resumed run has a dataset.
    #[error("the checkpoint was trained on simulated scenes, but a dataset was given")]
    CheckpointRejectsDataset,
    /// The checksum of the dataset differs from the one in the checkpoint.
    #[error("the checkpoint was trained on a different dataset")]
    CheckpointDatasetMismatch,
    /// The given recipe differs from the one in the checkpoint.
    #[error("the checkpoint was trained with a different recipe; omit the recipe to resume")]
    CheckpointRecipeMismatch,

    /// The run has neither a scenario nor a dataset.
    #[error("no training data: set `data.scenario` in the recipe, or provide a dataset")]
    MissingData,
    /// The recipe mixes simulated scenes with a dataset, but the run has none.
    #[error(
        "the recipe sets `data.simulated`, which mixes its scenario with a dataset; provide one"
    )]
    MissingMixedDataset,
    /// The dataset has no frames.
    #[error("the dataset contains no images")]
    EmptyDataset,
    /// The dataset directory has no images in `noisy`.
    #[error("expected a subdirectory `noisy` with images, and `clean` with the same file names")]
    MissingNoisyImages,
    /// The recipe needs clean targets, but the dataset has none.
    #[error("the dataset has no clean images; add them, or set `data.targets` to \"noisy\"")]
    MissingCleanImages,
    /// An image file has no counterpart in another subdirectory of the dataset.
    #[error("no image of the same name in `{subdirectory}`")]
    UnpairedImage { subdirectory: &'static str },
    /// Two file names in a subdirectory differ only in extension or letter case.
    #[error("has the same file stem as {}; remove one of the two", other_path.display())]
    DuplicateImageName { other_path: PathBuf },
    /// An example lacks an image that the recipe needs or that the other examples have.
    #[error("{name}: the `{role}` image is missing; every example needs one")]
    IncompleteExample { name: String, role: &'static str },
    /// The noise of an example cannot be estimated.
    #[error(
        "{name}: too few contiguous valid voxels to estimate the noise in frame {frame_index} \
         of size {grid}; remove this image"
    )]
    NoiseEstimationFailed { name: String, frame_index: usize, grid: Grid },
    /// No frame of an example contains noise.
    #[error("{name}: the image contains no measurable noise")]
    NoiselessImage { name: String },
    /// An example is a wrapped phase image.
    #[error("{name}: wrapped phase images are not supported; unwrap or remove this image")]
    WrappedPhaseImage { name: String },
    /// An example for a segmenter has a standard deviation of 0.
    #[error("{name}: the image is constant; remove it")]
    ConstantImage { name: String },
    /// A label is negative or fractional.
    #[error("{name}: labels must be non-negative integers, got {label}")]
    InvalidLabel { name: String, label: f32 },
    /// An example is smaller than the recipe's crops.
    #[error("{name}: image size {grid} is too small for crops of {crop_size}; lower `data.size`")]
    ImageTooSmall { name: String, grid: Grid, crop_size: Grid },
    /// The training or the validation split has no valid voxel.
    #[error(
        "too few voxels are valid in all images of an example to split off a validation set: \
         got {training_voxel_count} for training and {validation_voxel_count} for validation, \
         expected at least 1 each; add more or larger images"
    )]
    EmptySplit { training_voxel_count: usize, validation_voxel_count: usize },
    /// A boundary condition on the image edge cannot be applied to crops.
    #[error(
        "`physics.value` or `physics.slope` on the image edge requires uncropped images; \
         set `data.size` to the image size instead of {crop_size}"
    )]
    CroppedEdgeCondition { crop_size: Grid },
}

impl TrainError {
    /// Returns the class of this error.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Diverged { .. } => ErrorKind::Diverged,
            Self::RecipeNotFound { .. } | Self::InitialModelNotFound | Self::CheckpointNotFound => {
                ErrorKind::NotFound
            }
            Self::CheckpointExists => ErrorKind::AlreadyExists,
            // Includes `Interrupted`, which Python raises as `ValueError`. `ErrorKind::Interrupted`
            // is for the device's interrupt flag.
            _ => ErrorKind::InvalidInput,
        }
    }
}
