//! Loads the images of each step: newly simulated scenes, or random crops of a dataset.

use super::frame::{ImageRole, TrainingFrame};
use super::segmentation::SegmentationLoader;
use super::{DataConfig, TargetKind, TrainingDataset};
use crate::backend::Program;
use crate::graph::{Expr, Graph, PhantomQuantity, Shape, Tensor};
use crate::instrument::InstrumentOutputs;
use crate::phantom::{BatchRenderer, SampleSpec, Scenario, Scene};
use crate::random::SeededRng;
use crate::scene::{add_layer_table_input, upload_layer_tables};
use crate::{Device, Grid, Result};

/// The maximum number of attempts to draw a crop whose center voxel is valid.
const MAX_CROP_ATTEMPTS: usize = 16;

/// A batch of images before normalization.
#[derive(Clone, Copy)]
pub struct ImageBatch {
    pub noisy: Tensor,
    /// 1 where `noisy` holds a measurement. `None` means that all voxels are valid.
    pub valid_mask: Option<Tensor>,
    pub clean: Option<Tensor>,
    pub labels: Option<Tensor>,
    pub source: Option<Tensor>,
    /// Present if the images come from a simulated instrument.
    pub instrument_outputs: Option<InstrumentOutputs>,
    /// For each sample, the mean of the uncropped image.
    pub mean: Tensor,
    /// For each sample, the noise sigma of the uncropped image.
    pub sigma: Tensor,
}

/// Writes the graph inputs from which a batch is computed.
pub enum DataLoader {
    Scenes {
        renderer: Box<BatchRenderer>,
        scenario: Scenario,
        sigma_range: [f64; 2],
        /// The layer tables of the activations, if they are subtracted from the targets.
        activation_tables: Option<Tensor>,
    },
    Crops {
        dataset: TrainingDataset,
        /// The number of voxels up to the end of each frame.
        cumulative_voxel_counts: Vec<usize>,
        inputs: Vec<(ImageRole, Tensor)>,
        mean_and_sigma: [Tensor; 2],
        uses_random_flips: bool,
    },
    Segmentation(Box<SegmentationLoader>),
}

impl DataLoader {
    pub fn from_scenario(
        graph: &mut Graph,
        device: &Device,
        scenario: Scenario,
        data_config: &DataConfig,
    ) -> Result<(Self, ImageBatch)> {
        let solver_device = scenario.uses_diffusion().then_some(device);
        let renderer = BatchRenderer::new(
            graph,
            data_config.batch_shape(),
            scenario.get_max_layer_count(),
            solver_device,
            data_config.degradation,
        )?;
        let BatchRenderer { noisy, valid_mask, mut clean, labels, sigma, measurement, .. } =
            renderer;
        let activation_tables = (data_config.targets == TargetKind::Background).then(|| {
            let tables = add_layer_table_input(graph, data_config.batch, Scenario::MAX_LAYERS);
            let activations =
                graph.render_phantom(tables, data_config.size, PhantomQuantity::Value);
            clean = graph.map(clean - activations);
            tables
        });
        let mean = match valid_mask {
            None => graph.mean(noisy, sigma.shape()),
            Some(valid_mask) => {
                let valid_count = Expr::from(graph.sum(valid_mask, sigma.shape())).max(1.0);
                let valid_sum = graph.sum(noisy * valid_mask, sigma.shape());
                graph.map(valid_sum / valid_count)
            }
        };
        let images = ImageBatch {
            noisy,
            valid_mask,
            clean: Some(clean),
            labels: Some(labels),
            source: None,
            instrument_outputs: measurement,
            mean,
            sigma,
        };
        Ok((
            Self::Scenes {
                renderer: Box::new(renderer),
                scenario,
                sigma_range: data_config.sigma,
                activation_tables,
            },
            images,
        ))
    }

    pub fn from_dataset(
        graph: &mut Graph,
        dataset: TrainingDataset,
        shape: Shape,
        uses_random_flips: bool,
    ) -> Result<(Self, ImageBatch)> {
        let mut inputs = Vec::new();
        for role in [
            ImageRole::Noisy,
            ImageRole::ValidMask,
            ImageRole::Clean,
            ImageRole::Labels,
            ImageRole::Source,
        ] {
            if dataset.has_images(role)? {
                inputs.push((role, graph.input(shape)));
            }
        }
        let mean_and_sigma @ [mean, sigma] =
            [(); 2].map(|()| graph.input(Shape::per_sample(shape.batch_size, 1)));
        let find_input = |role| {
            inputs.iter().find(|(input_role, _)| *input_role == role).map(|(_, input)| *input)
        };
        let [valid_mask, clean, labels, source] =
            [ImageRole::ValidMask, ImageRole::Clean, ImageRole::Labels, ImageRole::Source]
                .map(find_input);
        let images = ImageBatch {
            noisy: inputs[0].1,
            valid_mask,
            clean,
            labels,
            source,
            instrument_outputs: None,
            mean,
            sigma,
        };
        let accumulate_voxel_count = |total: &mut usize, frame: &TrainingFrame| {
            *total += frame.grid.voxel_count();
            Some(*total)
        };
        let cumulative_voxel_counts =
            dataset.frames.iter().scan(0, accumulate_voxel_count).collect();
        Ok((
            Self::Crops {
                dataset,
                cumulative_voxel_counts,
                inputs,
                mean_and_sigma,
                uses_random_flips,
            },
            images,
        ))
    }

    /// Draws a batch from `rng` and writes it to `program`.
    ///
    /// Frames of exactly the sample size are visited cyclically from `first_sample_index`.
    /// Otherwise each crop comes from a random frame, with probability proportional to its voxel
    /// count.
    pub fn upload_batch(
        &mut self,
        program: &mut Program,
        first_sample_index: u64,
        rng: &mut SeededRng,
    ) -> Result<()> {
        match self {
            Self::Segmentation(loader) => loader.upload_batch(program, rng),
            Self::Scenes {
                renderer,
                scenario,
                sigma_range: [min_sigma, max_sigma],
                activation_tables,
            } => {
                let Shape { batch_size, grid, .. } = renderer.clean.shape();
                let sample_spec = |_| {
                    SampleSpec::new(
                        scenario.sample_scene(grid, rng),
                        rng.sample_log_uniform(*min_sigma, *max_sigma),
                        rng,
                    )
                };
                let specs: Vec<SampleSpec> = (0..batch_size).map(sample_spec).collect();
                if let Some(tables) = *activation_tables {
                    let extract_activations = |spec: &SampleSpec| {
                        Scene::new(
                            spec.scene
                                .layers
                                .iter()
                                .filter(|layer| layer.is_activation())
                                .cloned()
                                .collect(),
                        )
                    };
                    upload_layer_tables(
                        program,
                        tables,
                        grid,
                        &specs.iter().map(extract_activations).collect::<Vec<_>>(),
                    )?;
                }
                renderer.upload_samples(program, &specs)
            }
            Self::Crops {
                dataset: TrainingDataset { frames, .. },
                cumulative_voxel_counts,
                inputs,
                mean_and_sigma,
                uses_random_flips,
            } => {
                let Shape { batch_size, grid, .. } = inputs[0].1.shape();
                let sample_crop = |sample_index: u64| {
                    let total_voxel_count =
                        cumulative_voxel_counts[cumulative_voxel_counts.len() - 1];
                    let frame_index = if total_voxel_count == frames.len() * grid.voxel_count() {
                        (sample_index % frames.len() as u64) as usize
                    } else {
                        let voxel_index = rng.sample_index(total_voxel_count);
                        cumulative_voxel_counts.partition_point(|&end| end <= voxel_index)
                    };
                    RandomCrop::sample_from_frame(
                        &frames[frame_index],
                        grid,
                        *uses_random_flips,
                        rng,
                    )
                };
                let crops: Vec<RandomCrop> =
                    (first_sample_index..).take(batch_size).map(sample_crop).collect();
                for &(role, input) in &*inputs {
                    let mut values = Vec::with_capacity(input.shape().element_count());
                    crops.iter().for_each(|crop| crop.append_values(role, &mut values));
                    program.write(input, &values)?;
                }
                let (means, sigmas): (Vec<f32>, Vec<f32>) = crops
                    .iter()
                    .map(|crop| (crop.frame.mean as f32, crop.frame.sigma as f32))
                    .unzip();
                program.write(mean_and_sigma[0], &means)?;
                Ok(program.write(mean_and_sigma[1], &sigmas)?)
            }
        }
    }
}

/// A region of a frame, optionally flipped along each axis.
struct RandomCrop<'a> {
    frame: &'a TrainingFrame,
    origin: [usize; 3],
    size: Grid,
    is_flipped: [bool; 3],
}

impl<'a> RandomCrop<'a> {
    fn sample_from_frame(
        frame: &'a TrainingFrame,
        size: Grid,
        uses_random_flips: bool,
        rng: &mut SeededRng,
    ) -> Self {
        let (crop_sizes, valid_mask) =
            (size.sizes(), frame.get_image(ImageRole::ValidMask).unwrap_or_default());
        let mut origin = [0; 3];
        for _ in 0..MAX_CROP_ATTEMPTS {
            origin = [0, 1, 2]
                .map(|axis| rng.sample_index(frame.grid.sizes()[axis] - crop_sizes[axis] + 1));
            if valid_mask
                [frame.grid.linear_index([0, 1, 2].map(|axis| origin[axis] + crop_sizes[axis] / 2))]
                > 0.0
            {
                break;
            }
        }
        Self {
            frame,
            origin,
            size,
            is_flipped: [(); 3].map(|()| uses_random_flips && rng.sample_bernoulli(0.5)),
        }
    }

    /// Appends the cropped and flipped image with this `role` to `output`.
    fn append_values(&self, role: ImageRole, output: &mut Vec<f32>) {
        let (values, crop_sizes) =
            (self.frame.get_image(role).unwrap_or_default(), self.size.sizes());
        let to_frame_coordinate = |axis: usize, index: usize| {
            self.origin[axis]
                + if self.is_flipped[axis] { crop_sizes[axis] - 1 - index } else { index }
        };
        for row_index in 0..crop_sizes[1] * crop_sizes[2] {
            let start = [
                self.origin[0],
                to_frame_coordinate(1, row_index % crop_sizes[1]),
                to_frame_coordinate(2, row_index / crop_sizes[1]),
            ];
            let row = &values[self.frame.grid.linear_index(start)..][..crop_sizes[0]];
            if self.is_flipped[0] { output.extend(row.iter().rev()) } else { output.extend(row) }
        }
    }
}
