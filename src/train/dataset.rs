//! A fixed set of training images, held in memory.

use std::borrow::Cow;
use std::sync::Arc;

use pgdl_core::{ensure, ensure_memory};

use super::DataConfig;
use super::frame::{ImageRole, TrainingFrame};
use crate::analysis::{InputNormalization, preprocess_segmenter_input};
use crate::denoise::{self, AnalysisOptions};
use crate::error::TrainError;
use crate::inference::SliceLayout;
use crate::nn::ModelCapabilities;
use crate::phantom::{Scenario, Simulator};
use crate::random::SeededRng;
use crate::{Denoiser, Device, ErrorKind, Grid, Image, Result};

/// The first RNG stream of the fixed simulated images, disjoint from those of training and
/// validation.
const FIRST_IMAGE_STREAM: u64 = 1 << 61;

/// The edge length in voxels of the validation patches of a dataset with fewer than 8 examples.
const VALIDATION_PATCH_SIZE: usize = 8;

/// A noisy image and its optional paired images, all of the same shape.
#[derive(Clone, Debug)]
pub struct TrainingExample {
    /// The measurement.
    pub noisy: Image,
    /// The training target.
    pub clean: Option<Image>,
    /// The label image of the inclusions, for the boundary terms or a segmenter.
    pub labels: Option<Image>,
    /// The source term f of the equation.
    pub source: Option<Image>,
}

/// User-provided training images. If whole examples are held out for validation, the frames of each
/// stay in the same split.
///
/// Constant regions, and voxels that are not finite in any of an example's images, are excluded
/// from the loss.
#[derive(Clone, Debug, Default)]
pub struct TrainingDataset {
    /// The named examples before preprocessing, which depends on the recipe.
    raw_examples: Vec<(String, TrainingExample)>,
    pub(super) frames: Vec<TrainingFrame>,
}

impl TrainingDataset {
    /// Adds `example`, which messages identify by `name`. Consecutive examples with the same name
    /// count as one in the validation split.
    pub fn add_example(&mut self, name: &str, mut example: TrainingExample) -> Result<()> {
        for image in [&mut example.clean, &mut example.source].into_iter().flatten() {
            *image = image.reorder_to_match(&example.noisy)?.into_owned();
        }
        if let Some(labels) = &mut example.labels {
            // One label image may annotate all channels.
            let reference = match labels.samples().len() < example.noisy.samples().len() {
                true => example.noisy.average_channels()?,
                false => Cow::Borrowed(&example.noisy),
            };
            *labels = labels.reorder_to_match(&reference)?.into_owned();
        }
        self.raw_examples.push((name.into(), example));
        Ok(())
    }

    /// Converts the examples to frames by estimating their noise and preprocessing them for a model
    /// with these `capabilities`. `is_planar` is true for a 2D network.
    pub(super) fn prepare_for_denoising(
        mut self,
        device: &Device,
        capabilities: ModelCapabilities,
        is_planar: bool,
    ) -> Result<Self> {
        let mut denoiser = Denoiser::new(device, denoise::DenoiseOptions::default());
        let mut first_warning = None;
        for (name, TrainingExample { noisy, clean, labels, source }) in
            std::mem::take(&mut self.raw_examples)
        {
            let slice_layout = select_slice_layout(&noisy, is_planar);
            ensure_memory(5 * size_of_val(noisy.samples()))?;
            let previous_frame_count = self.frames.len();
            let paired_images = [
                (ImageRole::Clean, clean),
                (ImageRole::Labels, labels),
                (ImageRole::Source, source),
            ];
            for (frame_index, noisy_values) in noisy.frames().enumerate() {
                let input = denoise::FrameInput::new(
                    noisy_values,
                    SliceLayout::from_header(noisy.header()),
                );
                let options = AnalysisOptions { capabilities, ..AnalysisOptions::default() };
                let analysis =
                    denoiser.analyze_frame(input, options).map_err(|error| match error.kind() {
                        ErrorKind::InvalidInput => TrainError::NoiseEstimationFailed {
                            name: name.clone(),
                            frame_index,
                            grid: noisy.grid(),
                        }
                        .into(),
                        _ => error,
                    })?;
                ensure!(analysis.noise.phase.is_none(), TrainError::WrappedPhaseImage { name });
                let Some(preprocessed) = analysis.preprocess_frame(noisy_values) else { continue };
                let mut frame = TrainingFrame::new(&name, &preprocessed, slice_layout);
                for (role, image) in &paired_images {
                    let Some(paired_values) =
                        image.as_ref().and_then(|image| image.frames().nth(frame_index))
                    else {
                        continue;
                    };
                    let paired_values = if *role == ImageRole::Clean {
                        analysis.compute_training_target(noisy_values, &preprocessed, paired_values)
                    } else {
                        paired_values.to_vec()
                    };
                    let transposed = slice_layout.transpose_values(&paired_values);
                    frame.restrict_valid_mask(|index| transposed[index].is_finite());
                    frame.images.push((*role, replace_non_finite(&transposed, 0.0)));
                }
                first_warning = first_warning.or_else(|| {
                    frame
                        .find_quality_warning(capabilities)
                        .map(|warning| format!("{name}: {warning}"))
                });
                self.frames.push(frame);
            }
            ensure!(self.frames.len() > previous_frame_count, TrainError::NoiselessImage { name });
        }
        if let Some(warning) = first_warning {
            log::warn!("{warning}");
        }
        Ok(self)
    }

    /// Converts the examples to frames for a segmenter, whose input is normalized by the standard
    /// deviation of each frame. `is_planar` is true for a 2D network.
    pub(super) fn prepare_for_segmentation(mut self, is_planar: bool) -> Result<Self> {
        for (name, TrainingExample { noisy, labels, .. }) in std::mem::take(&mut self.raw_examples)
        {
            let Some(labels) = labels else {
                return Err(
                    TrainError::IncompleteExample { name, role: ImageRole::Labels.into() }.into()
                );
            };
            let is_valid_label =
                |label: f32| label.is_nan() || label >= 0.0 && label.fract() == 0.0;
            if let Some(&label) = labels.samples().iter().find(|&&label| !is_valid_label(label)) {
                return Err(TrainError::InvalidLabel { name, label }.into());
            }
            let slice_layout = select_slice_layout(&noisy, is_planar);
            let (noisy, labels) = (noisy.average_channels()?, labels.average_channels()?);
            for (values, labels) in noisy.frames().zip(labels.frames()) {
                let values = &preprocess_segmenter_input(values, noisy.grid(), None)[..];
                let InputNormalization { mean, standard_deviation: sigma } =
                    InputNormalization::from_values(values);
                let [values, labels] =
                    [values, labels].map(|image| slice_layout.transpose_values(image));
                ensure!(sigma > 0.0, TrainError::ConstantImage { name });
                let valid_mask = values
                    .iter()
                    .zip(&*labels)
                    .map(|(value, label)| f32::from((value + label).is_finite()));
                let images = vec![
                    (ImageRole::Noisy, replace_non_finite(&values, mean as f32)),
                    (ImageRole::ValidMask, valid_mask.collect()),
                    (ImageRole::Labels, replace_non_finite(&labels, 0.0)),
                ];
                self.frames.push(TrainingFrame {
                    name: name.clone(),
                    grid: slice_layout.transposed_grid(),
                    images,
                    mean,
                    sigma,
                });
            }
        }
        Ok(self)
    }

    /// Yields the grid of each example or frame, with any slices along z, and whether it is a
    /// volume.
    pub(super) fn iter_grids(&self) -> impl Iterator<Item = (Grid, bool)> {
        let example_layouts = self
            .raw_examples
            .iter()
            .map(|(_, example)| SliceLayout::from_header(example.noisy.header()));
        let frame_grids = self.frames.iter().map(|frame| (frame.grid, false));
        example_layouts
            .map(|slice_layout| {
                (slice_layout.transposed_grid(), slice_layout.dimension_count() == 3)
            })
            .chain(frame_grids)
    }

    /// Computes the CRC-32 of the samples of all examples. Names are not included.
    pub(super) fn compute_checksum(&self) -> u32 {
        let mut crc = flate2::Crc::new();
        for (_, TrainingExample { noisy, clean, labels, source }) in &self.raw_examples {
            let images = [clean, labels, source].into_iter().flatten().chain([noisy]);
            images.for_each(|image| crc.update(bytemuck::cast_slice(image.samples())));
        }
        crc.sum()
    }

    pub(super) fn has_clean_images(&self) -> bool {
        self.raw_examples.iter().any(|(_, example)| example.clean.is_some())
    }

    pub(super) fn count_valid_voxels(&self) -> usize {
        let mask_values =
            self.frames.iter().filter_map(|frame| frame.get_image(ImageRole::ValidMask)).flatten();
        mask_values.filter(|&&mask_value| mask_value > 0.0).count()
    }

    /// Simulates the first `image_count` images of `scenario`.
    pub(super) fn from_scenario(
        device: &Device,
        scenario: Scenario,
        image_count: usize,
        data_config: &DataConfig,
        seed: u64,
    ) -> Result<Self> {
        let (grid, [min_sigma, max_sigma]) = (data_config.size, data_config.sigma);
        ensure_memory((16 * grid.voxel_count()).saturating_mul(image_count))?;
        let mut simulator = Simulator::new(device, grid, data_config.degradation);
        let simulate_frame = |image_index: usize| {
            let mut rng = SeededRng::new(seed, FIRST_IMAGE_STREAM + image_index as u64);
            let (scene, sigma) = (
                scenario.sample_scene(grid, &mut rng),
                rng.sample_log_uniform(min_sigma, max_sigma),
            );
            let simulated = simulator.simulate(&scene, sigma, rng.sample_seed())?;
            let noisy = simulated.noisy.samples();
            let valid_mask: Vec<f32> = noisy.iter().map(|value| value.is_finite().into()).collect();
            let noisy = replace_non_finite(noisy, 0.0);
            let sum_values = |values: &[f32]| values.iter().copied().map(f64::from).sum::<f64>();
            let mean = sum_values(&noisy) / sum_values(&valid_mask).max(1.0);
            let images = vec![
                (ImageRole::Noisy, noisy),
                (ImageRole::ValidMask, valid_mask.into()),
                (ImageRole::Clean, simulated.clean.samples().into()),
                (ImageRole::Labels, simulated.labels.samples().into()),
            ];
            Ok(TrainingFrame { name: format!("image {image_index}"), grid, images, mean, sigma })
        };
        Ok(Self {
            frames: (0..image_count).map(simulate_frame).collect::<Result<_>>()?,
            raw_examples: Vec::new(),
        })
    }

    /// Returns whether the frames have an image with this `role`. It is an error if only some do.
    pub(super) fn has_images(&self, role: ImageRole) -> Result<bool> {
        let incomplete_frame = self.frames.iter().find(|frame| frame.get_image(role).is_none());
        let is_present = self.frames.iter().any(|frame| frame.get_image(role).is_some());
        if is_present && let Some(TrainingFrame { name, .. }) = incomplete_frame {
            return Err(
                TrainError::IncompleteExample { name: name.clone(), role: role.into() }.into()
            );
        }
        Ok(is_present)
    }

    /// Checks that there is at least one frame, and that `crop_size` fits in every frame.
    pub(super) fn validate_crop_size(&self, crop_size: Grid) -> Result<()> {
        ensure!(!self.frames.is_empty(), TrainError::EmptyDataset);
        for TrainingFrame { name, grid, .. } in &self.frames {
            let is_large_enough = grid
                .sizes()
                .into_iter()
                .zip(crop_size.sizes())
                .all(|(frame_length, crop_length)| frame_length >= crop_length);
            ensure!(
                is_large_enough,
                TrainError::ImageTooSmall { name: name.clone(), grid: *grid, crop_size }
            );
        }
        Ok(())
    }

    /// Splits the dataset into `[training, validation]`. The validation set is every eighth example
    /// or, with fewer than 8 examples, an eighth of each frame in patches.
    pub(super) fn split_train_validation(self) -> Result<[Self; 2]> {
        let frames_by_example: Vec<&[TrainingFrame]> =
            self.frames.chunk_by(|left, right| left.name == right.name).collect();
        let splits = [false, true].map(|is_validation| {
            let mask_patches = |frame: &TrainingFrame| {
                let (mut frame, grid) = (frame.clone(), frame.grid);
                frame.restrict_valid_mask(|index| {
                    let [x, y, z] = grid
                        .unravel_index(index)
                        .map(|coordinate| coordinate / VALIDATION_PATCH_SIZE);
                    ((x + 3 * y + 5 * z) % 8 == 1) == is_validation
                });
                frame
            };
            let selected_examples = frames_by_example
                .iter()
                .enumerate()
                .filter(|(example_index, _)| (example_index % 8 == 0) == is_validation);
            let frames = match frames_by_example.len() {
                ..8 => self.frames.iter().map(mask_patches).collect(),
                _ => selected_examples.flat_map(|(_, frames)| frames.to_vec()).collect(),
            };
            Self { frames, raw_examples: Vec::new() }
        });
        let [training_voxel_count, validation_voxel_count] =
            splits.each_ref().map(Self::count_valid_voxels);
        ensure!(
            training_voxel_count > 0 && validation_voxel_count > 0,
            TrainError::EmptySplit { training_voxel_count, validation_voxel_count }
        );
        Ok(splits)
    }
}

/// Selects the layout of `image`: that of its header for a 2D network, and a volume for a 3D
/// network.
fn select_slice_layout(image: &Image, is_planar: bool) -> SliceLayout {
    if is_planar {
        SliceLayout::from_header(image.header())
    } else {
        SliceLayout::from_volume_grid(image.grid())
    }
}

fn replace_non_finite(values: &[f32], replacement: f32) -> Arc<[f32]> {
    values.iter().map(|&value| if value.is_finite() { value } else { replacement }).collect()
}
