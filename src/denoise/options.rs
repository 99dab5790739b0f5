//! The options of denoising.

use serde_json::{Value, json};

use crate::inference::ModelChoice;
use crate::noise::NoiseKind;
use crate::{Image, Precision};

/// The options of denoising. The defaults need no tuning.
#[derive(Clone, Debug, Default)]
pub struct DenoiseOptions {
    /// Prior knowledge about the noise.
    pub noise: NoiseKind,
    /// The noise standard deviation in the image's units. Setting it also declares the noise white
    /// and stationary. By default the noise is estimated.
    pub sigma: Option<f64>,
    /// Voxels where the mask is zero are neither analyzed nor changed. The mask has one frame, or
    /// as many as the image.
    pub mask: Option<Image>,
    /// Each voxel's noise standard deviation in the image's units, which replaces the estimate. The
    /// map has one frame, or as many as the image. Voxels where it is 0 or NaN are left unchanged.
    pub noise_map: Option<Image>,
    /// Whether to denoise each frame by itself. By default the frames of a series, such as time
    /// points or diffusion volumes, are denoised jointly.
    pub independent_frames: bool,
    /// The model to apply. The default is [`ModelChoice::General`].
    pub model: ModelChoice,
    /// The arithmetic precision. The default is mixed precision where that is faster and its
    /// rounding error is far below the noise.
    pub precision: Option<Precision>,
    /// The memory limit for the network's buffers. The default is
    /// [`Device::compute_default_memory_budget`](crate::Device::compute_default_memory_budget).
    pub memory_budget_bytes: Option<usize>,
}

impl DenoiseOptions {
    /// Serializes the options that determine the result, for its
    /// [history](crate::io::Header::history). Files are identified by checksum, because their names
    /// may identify a patient.
    pub fn to_history_json(&self) -> Value {
        let mut settings = json!({
            "model": self.model.format_for_history(),
            "noise": <&str>::from(self.noise),
            "sigma": self.sigma,
            "mask": self.mask.as_ref().map(Image::compute_checksum),
            "precision": self.precision,
        });
        if let Some(map) = &self.noise_map {
            settings["noise_map"] = map.compute_checksum().into();
        }
        if self.independent_frames {
            settings["independent_frames"] = true.into();
        }
        settings
    }
}
